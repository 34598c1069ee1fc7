"""A voice loop for OpenAI Realtime, in which the user can barge in.

It reads 24 kHz 16-bit mono PCM from stdin, and writes the same to stdout. With headphones on:

    arecord -t raw -f S16_LE -r 24000 | python realtime_voice_loop.py MODEL \
        | aplay -t raw -f S16_LE -r 24000
"""

import asyncio
import base64
import sys
from collections.abc import Callable

from openai import AsyncOpenAI
from openai.resources.realtime.realtime import AsyncRealtimeConnection

from toolrt import Runtime, Session, ToolFlag, tool
from toolrt.providers import openai_realtime


@tool(flags=ToolFlag.CANCELLABLE, on_duplicate="replace")
async def plan_route(city: str) -> str:
    """Plan the route to a city."""
    if city != "home":
        await asyncio.sleep(5)  # A slow map service, so that there is time to interrupt.
    return f"The route to {city} is ready."


class Call:
    """One voice call. Only this class starts responses, so two never collide."""

    def __init__(self, connection: AsyncRealtimeConnection, session: Session) -> None:
        self.connection = connection
        self.session = session
        self.user_speaks = False
        self.model_speaks = False
        self.has_news = False

    async def run(self, play: Callable[[bytes], object]) -> None:
        turns = {"type": "server_vad", "create_response": False, "interrupt_response": True}
        await self.connection.session.update(
            session={
                "type": "realtime",
                "tools": openai_realtime.declare(self.session.tools),
                "audio": {"input": {"turn_detection": turns}},
            }
        )
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self.answer())
            await self.listen(play)
            answering.cancel()

    async def listen(self, play: Callable[[bytes], object]) -> None:
        stream = openai_realtime.Stream()
        async for event in self.connection:
            calls = stream.feed(event)
            match event.type:
                case "response.output_audio.delta" if not self.user_speaks:
                    play(base64.b64decode(event.delta))
                case "input_audio_buffer.speech_started":  # The user barges in.
                    self.user_speaks = True
                    self.session.interrupt()
                case "input_audio_buffer.committed":
                    self.user_speaks, self.has_news = False, True
                case "response.done":
                    self.model_speaks = False
                    calls += stream.take_cut_off()  # These are answered, and never run.
                case "error":
                    raise RuntimeError(event.error.message)
            for call in calls:
                self.session.submit(call)
            if not calls:
                await self.respond()

    async def answer(self) -> None:
        """Send every result, whether it is a reply, a cancellation or a background update."""
        async for results in self.session.updates():
            for event in openai_realtime.render(results):
                await self.connection.send(event)
            self.has_news = True
            await self.respond()

    async def respond(self) -> None:
        if self.has_news and not (self.user_speaks or self.model_speaks):
            self.has_news, self.model_speaks = False, True
            await self.connection.response.create()


async def record(connection: AsyncRealtimeConnection) -> None:
    while audio := await asyncio.to_thread(sys.stdin.buffer.read, 4800):
        await connection.input_audio_buffer.append(audio=base64.b64encode(audio).decode())
    await connection.close()


def play(audio: bytes) -> None:
    sys.stdout.buffer.write(audio)
    sys.stdout.buffer.flush()


async def main(model: str) -> None:
    async with (
        AsyncOpenAI() as client,
        client.realtime.connect(model=model) as connection,
        Runtime([plan_route]) as rt,
    ):
        await asyncio.gather(Call(connection, rt).run(play), record(connection))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
