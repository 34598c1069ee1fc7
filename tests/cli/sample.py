"""Targets for the command."""

import asyncio
import uuid

from toolrt import Image, OutcomeUnknown, RunContext, Runtime, ToolError, ToolFlag, Toolset, tool


@tool(flags=ToolFlag.CANCELLABLE, on_duplicate="replace", timeout=10)
async def route(city: str, ctx: RunContext, tolls: bool = False) -> dict:
    """Plan a route.

    The table leaves this out.
    """
    print("a stray print")
    ctx.progress("roads\n\x1b[2J", done=1, total=2)
    await ctx.update("nearly")
    return {"city": city}


@tool(needs_approval=True)
async def refund() -> str:
    return "line\n\x1b[31mred"


@tool
async def fail() -> None:
    raise ToolError("Sold out.")


@tool(flags=ToolFlag.CANCELLABLE, timeout=0.01)
async def hang() -> None:
    await asyncio.Event().wait()


@tool(timeout=0.01)
async def overrun() -> str:
    await asyncio.sleep(0.02)
    return "late"


@tool
async def photo() -> Image:
    return Image(b"png", "image/png")


@tool
async def tag(labels: dict[str, str]) -> None: ...


@tool
async def lose() -> None:
    raise OutcomeUnknown


@tool(remember=60)
async def ticket() -> str:
    return uuid.uuid4().hex


class Late(Toolset):
    async def setup(self):
        self.set_tools([fail])


class Broken(Toolset):
    async def setup(self):
        raise ConnectionError("No database.")


class Lazy:
    @property
    def tools(self):
        raise KeyError("API_KEY")


lazy = Lazy()
tools = [route, refund, fail, hang, overrun, photo, tag]
pair = [route, refund]
mapping = {"fail": fail}
runtime = Runtime([fail])
late = Late()
broken = Broken()
wordy = [route.replace(description="Plan a route. " * 30)]
twins = [fail, hang.replace(name="fail")]
