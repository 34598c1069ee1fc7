"""A LiveKit voice agent whose tools run in toolrt.

Call `converse` from a LiveKit entrypoint, with the job's `AgentSession` and `room=ctx.room`.
"""

import asyncio

from livekit.agents import Agent, AgentSession

from toolrt import Runtime, ToolResult, tool
from toolrt.bridges.livekit import SessionToolset


@tool(on_duplicate="reject")
async def book(flight: str) -> str:
    """Book a seat on a flight."""
    return f"Booked {flight}."


async def converse(
    runtime: Runtime, caller: str, voice: AgentSession, **start_options
) -> list[ToolResult]:
    """Serve one caller until they hang up. Gives the results that the model never got."""
    closed = asyncio.Event()
    voice.on("close", lambda _: closed.set())
    async with runtime.session(caller) as session:
        agent = Agent(instructions="You book flights.", tools=[SessionToolset(session)])
        await voice.start(agent, **start_options)
        voice.generate_reply(instructions="Greet the caller.")
        await closed.wait()
    return session.take_updates()
