"""A short scripted conversation with a travel agent, played through the real runtime."""

import argparse
import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryDirectory

from toolrt import CallFinished, CallStarted, Event, Runtime, ToolCall, ToolFlag, ToolResult, tool
from toolrt.cli.terminal import Failure, unlogged
from toolrt.sqlite import SQLiteCoordinator

_WORK = 0.2  # Seconds that each tool takes.
_LEASE = 0.5  # Seconds until a killed worker is taken for dead.
_PAYMENT_ID = "call_11"
_PAYMENT = ToolCall("pay_hotel", '{"euros": 480}', _PAYMENT_ID)


@tool(flags=ToolFlag.CANCELLABLE, on_duplicate="replace")
async def search_flights(city: str) -> str:
    """Find flights to a city."""
    await asyncio.sleep(_WORK)
    return f"3 flights to {city}"


@tool(on_duplicate="reject")
async def book_flight(flight: str) -> str:
    """Book a seat."""
    await asyncio.sleep(_WORK)
    return f"Booked {flight}"


@tool(on_duplicate="confirm")
async def add_bag() -> str:
    """Add one checked bag."""
    await asyncio.sleep(_WORK)
    return "Bag added"


@tool
async def charge_card(euros: int) -> str:
    """Take the payment."""
    await asyncio.sleep(_WORK)
    return f"Charged {euros} euros"


_BARGE_IN = ("", "")
# Each scene's steps come a moment apart, while the earlier calls are still running.
_SCENES = {
    'The user changes their mind: "Oslo... no, Bergen."': [
        ("search_flights", '{"city": "Oslo"}'),
        ("search_flights", '{"city": "Bergen"}'),
    ],
    "The model books twice.": [
        ("book_flight", '{"flight": "SK263"}'),
        ("book_flight", '{"flight": "SK263"}'),
    ],
    "The user really does want a second bag.": [
        ("add_bag", "{}"),
        ("add_bag", "{}"),
        ("add_bag", '{"confirm_duplicate": true}'),
    ],
    "The user talks over a search and a payment.": [
        ("search_flights", '{"city": "Paris"}'),
        ("charge_card", '{"euros": 120}'),
        _BARGE_IN,
    ],
    "The model's output is cut off.": [("charge_card", '{"euros": 12')],
}


def run(options: argparse.Namespace) -> int:
    async def both() -> None:
        timeline = Timeline()
        await play(timeline)
        await crash(timeline)

    asyncio.run(both())
    return 0


class Timeline:
    """Prints what happens, and when."""

    def __init__(self) -> None:
        self._clock = asyncio.get_running_loop().time
        self._begun = self._clock()

    def line(self, who: str, what: str, detail: str = "") -> None:
        first, *rest = detail.replace(". ", ".\n").split("\n")
        print(f"  {self._clock() - self._begun:4.2f}s  {who:<8} {what:<19} {first}".rstrip())
        for sentence in rest:
            print(f"{'':38}{sentence}")

    def result(self, result: ToolResult) -> None:
        self.line(result.call_id, result.status, result.content)

    def event(self, event: Event) -> None:
        # The runtime would log it. The script's next line fails too, and ends the command.
        with suppress(BrokenPipeError):
            if isinstance(event, CallStarted):
                self.line(event.call_id, "started")
            elif isinstance(event, CallFinished):
                self.result(event.result)


async def play(timeline: Timeline) -> None:
    """Play the scenes that need only one process."""
    async with Runtime([search_flights, book_flight, add_bag, charge_card]) as runtime:
        runtime.subscribe(timeline.event)
        count = 0
        for title, steps in _SCENES.items():
            print(f"\n{title}")
            handles = []
            for name, arguments in steps:
                if (name, arguments) == _BARGE_IN:
                    timeline.line("user", "barges in")
                    runtime.interrupt()
                    continue
                count += 1
                timeline.line(f"call_{count}", "requested", f"{name} {arguments}")
                handles.append(runtime.submit(name, arguments, call_id=f"call_{count}"))
                await asyncio.sleep(_WORK / 8)
            for handle in handles:
                await handle.result()


async def crash(timeline: Timeline) -> None:
    """Kill a real worker in the middle of a payment, and send the call to another."""
    print("\nThe worker is killed in the middle of a payment.")
    request = f"{_PAYMENT.name} {_PAYMENT.arguments!s}"
    with TemporaryDirectory(prefix="toolrt-demo-") as name, unlogged("call cut short"):
        folder = Path(name)
        timeline.line(_PAYMENT_ID, "requested", request)
        await _kill_a_worker(folder, timeline)
        async with _worker(folder) as runtime, runtime.session("trip") as session:
            timeline.line(_PAYMENT_ID, "retried", "on a new worker")
            timeline.result(await session.call(_PAYMENT))
            [entry] = await runtime.unknown_calls()
            timeline.line("operator", "resolves it", f"The bank has {_charges(folder)}.")
            await runtime.resolve(entry, took_effect=True, output="Paid 480 euros")
            timeline.line(_PAYMENT_ID, "retried", "once more")
            timeline.result(await session.call(_PAYMENT))
        timeline.line("bank", "still has", _charges(folder))


def _worker(folder: Path, *, hangs: bool = False) -> Runtime:
    @tool(remember=3600)
    def pay_hotel(euros: int) -> str:
        """Pay for the room."""
        with (folder / "bank").open("a") as bank:
            print(euros, file=bank)
        if hangs:
            print(f"{euros} euros", flush=True)
            sys.stdin.read()  # It ends only if the demo has itself been killed.
        return f"Paid {euros} euros"

    store = SQLiteCoordinator(folder / "calls.db", lease=_LEASE, timeout=30)
    return Runtime([pay_hotel], coordinator=store)


def _charges(folder: Path) -> str:
    count = len((folder / "bank").read_text().split())
    return f"{count} charge{'s' * (count != 1)}"


async def _kill_a_worker(folder: Path, timeline: Timeline) -> None:
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, folder),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=PIPE,
        stdout=PIPE,
        start_new_session=True,  # Ctrl-C is for this process, which then ends that one.
    )
    try:
        assert worker.stdout is not None
        if not (amount := (await worker.stdout.readline()).decode().strip()):
            raise Failure("the demo's worker ended before it had paid")
        timeline.line("bank", "charged", amount)
    finally:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.communicate()
    timeline.line("worker", "killed", f"kill -9 {worker.pid}")


async def _pay_and_hang(folder: Path) -> None:
    async with _worker(folder, hangs=True) as runtime, runtime.session("trip") as session:
        await session.call(_PAYMENT)


if __name__ == "__main__":
    asyncio.run(_pay_and_hang(Path(sys.argv[1])))
