"""Each framework's real run loop behind one interface, with a scripted model."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from toolrt import ToolCall


def call(name, call_id="c1", /, **arguments):
    return ToolCall(name, arguments, call_id)


class Output(NamedTuple):
    text: str
    is_error: bool


@dataclass
class Request:
    """What the model was sent."""

    tools: dict[str, dict]
    outputs: dict[str, Output]
    text: str
    raw: object


class Host:
    def __init__(self, session, is_serial=False):
        self.session = session
        # For each coming turn, its calls or an async function. After those, the model just talks.
        self.script = deque()
        self.requests = []
        self.is_serial = is_serial  # Hand over a call only when the one before it has ended.
        self._requested = asyncio.Event()
        self._run = None

    async def respond(self, request):
        self.requests.append(request)
        self._requested.set()
        step = self.script.popleft() if self.script else ()
        return await step() if callable(step) else step

    async def until(self, holds):
        """Wait until the model's latest request is as described, and give it."""
        async with asyncio.timeout(60):
            while not (self.requests and holds(self.requests[-1])):
                if self._run is not None and self._run.done():
                    self._run.result()
                self._requested.clear()
                await self._requested.wait()
        return self.requests[-1]

    async def begin(self, *calls):
        """The user speaks, and the model answers with these calls."""
        await self.idle()
        self.requests.clear()
        self.script.append(calls)
        await self.speak()

    async def outputs(self, *ids):
        return (await self.until(lambda request: request.outputs.keys() >= {*ids})).outputs

    async def ask(self, *calls):
        """Give the outputs that the model gets for these calls."""
        await self.begin(*calls)
        return await self.outputs(*(call.call_id for call in calls))

    async def chat(self):
        """Give the request for a turn without calls."""
        await self.begin()
        return await self.until(bool)

    async def hears(self, text):
        """Check that a late result reaches the model, as the docs say it does for this host."""
        assert text in (await self.chat()).text

    async def open(self):
        pass

    async def speak(self):
        self._run = asyncio.create_task(self.run())
        self._run.add_done_callback(lambda _: self._requested.set())

    async def idle(self):
        run, self._run = self._run, None
        return run and await run

    async def interrupt(self):
        if self._run is not None:
            self._run.cancel()
        with suppress(asyncio.CancelledError):
            await self.idle()

    async def close(self):
        await self.idle()
