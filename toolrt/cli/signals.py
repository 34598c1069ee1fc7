"""Runs a command's event loop under SIGINT and SIGTERM."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_until_done(work: Callable[[], Awaitable[int]], on_signal: Callable[[bool], None]) -> int:
    """Run on a new event loop, and give the exit code.

    SIGINT and SIGTERM call `on_signal(force)`: the first asks, the second forces. The third kills.
    """
    received = 0

    async def main() -> int:
        loop = asyncio.get_running_loop()

        def handle(*_: object) -> None:
            nonlocal received
            received += 1
            loop.call_soon_threadsafe(on_signal, received > 1)
            if received > 1:
                for number in _SIGNALS:
                    signal.signal(number, signal.SIG_DFL)

        previous = {number: signal.signal(number, handle) for number in _SIGNALS}
        try:
            code = await work()
            if received and (others := asyncio.all_tasks() - {asyncio.current_task()}):
                for task in others:
                    task.cancel()
                if (await asyncio.wait(others, timeout=1))[1]:
                    os._exit(code)  # An abandoned body would hold the loop open for ever.
            return code
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    return asyncio.run(main())
