"""The agent of docs/tutorial.md. Run a scene with `python tutorial.py SCENE`."""

import asyncio
import json
import os
import sys

from toolrt import RunContext, Runtime, ToolFlag, tool
from toolrt.providers import StreamedTurn, openai_chat
from toolrt.sqlite import SQLiteCoordinator


@tool(read_only=True)
async def fare(city: str) -> str:
    """Give the fare to a city."""
    return f"{city} is 90 euros."


async def respond(model, session, history):
    """Go on until the model has nothing new to read."""
    while True:
        async with StreamedTurn(openai_chat, session, history) as turn:
            async for chunk in await model(history, openai_chat.declare(session.tools)):
                turn.feed(chunk)
        if not turn.answers:
            return


def scripted(*calls):
    """A model that makes these calls, and then says nothing of interest."""
    pending = [{"name": name, "arguments": json.dumps(args)} for name, args in calls]

    async def chunks():
        made = [{"index": i, "id": f"call_{i}", "function": call} for i, call in enumerate(pending)]
        pending.clear()
        delta = {"tool_calls": made} if made else {"content": "Anything else?"}
        yield {"choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}]}

    async def model(history, tools):
        return chunks()

    return model


def show(history):
    for message in history:
        if message["role"] != "assistant":
            print(f"{message['role']}: {message['content']}")


async def loop():
    history = [{"role": "user", "content": "How much is Oslo?"}]
    async with Runtime([fare]) as rt:
        await respond(scripted(("fare", {"city": "Oslo"})), rt, history)
    show(history)


@tool(on_duplicate="queue", duplicate_key="args", remember=3600)
async def book(city: str) -> str:
    """Book a flight, and charge the card."""
    print("(the card is charged)", flush=True)
    if "crash" in sys.argv:
        os._exit(1)  # For the last scene.
    return f"Booked {city}."


async def duplicate():
    history = [{"role": "user", "content": "Book Oslo."}]
    async with Runtime([book]) as rt:
        await respond(scripted(*[("book", {"city": "Oslo"})] * 2), rt, history)
    show(history)


@tool(flags=ToolFlag.CANCELLABLE)
async def search(city: str) -> str:
    """Search every airline."""
    await asyncio.sleep(60)
    return "Found a flight."


async def barge_in():
    history = [{"role": "user", "content": "Find flights to Oslo."}]
    async with Runtime([search]) as rt:
        talking = asyncio.create_task(respond(scripted(("search", {"city": "Oslo"})), rt, history))
        await asyncio.sleep(0.1)
        talking.cancel()
        await asyncio.wait([talking])
        history.append({"role": "user", "content": "Never mind."})
        await respond(scripted(), rt, history)
    show(history)


@tool
async def plan(ctx: RunContext) -> str:
    """Plan the whole trip."""
    await ctx.update("Comparing hotels")
    await asyncio.sleep(0.2)
    return "Three nights by the fjord."


async def late():
    history = [{"role": "user", "content": "Plan my trip."}]
    async with Runtime([plan]) as rt:
        async with rt.session("chat-1", detach=True) as session:
            await respond(scripted(("plan", {})), session, history)
        await asyncio.sleep(0.5)  # The user comes back later.
        async with rt.session("chat-1", detach=True) as session:
            await respond(scripted(), session, history)
    show(history)


async def retry():
    history = [{"role": "user", "content": "Book Lima."}]
    runtime = Runtime([book], coordinator=SQLiteCoordinator("calls.db", lease=1))
    async with runtime as rt, rt.session("chat-2") as session:
        await respond(scripted(("book", {"city": "Lima"})), session, history)
    show(message for message in history if message["role"] == "tool")


if __name__ == "__main__":
    scenes = {scene.__name__: scene for scene in (loop, duplicate, barge_in, late, retry)}
    scenes["crash"] = retry
    for name in sys.argv[1:] or ["loop", "duplicate", "barge_in", "late"]:
        asyncio.run(scenes[name]())
