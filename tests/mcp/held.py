"""Tools that a test can steer from outside their process."""

import asyncio
import os
from pathlib import Path

from toolrt import RunContext, ToolFlag, tool


@tool
def wait(fifo: str, ctx: RunContext) -> str:
    ctx.progress("waiting")
    return Path(fifo).read_text()


@tool(flags=ToolFlag.CANCELLABLE)
async def forever(ctx: RunContext) -> None:
    ctx.progress("waiting")
    await asyncio.Event().wait()


@tool
async def pid() -> int:
    return os.getpid()


@tool
async def die(log: str) -> None:
    with open(log, "a") as file:
        file.write("ran\n")
    os._exit(1)


tools = [wait, forever, pid, die]
