import asyncio

from toolrt import Image, RunContext, tool


class Gate:
    """A tool that waits to be let through, and records what became of each call."""

    def __init__(self, name="book", *, updates=(), commit=False, is_open=False, **options):
        self.started, self.stopped, self.open = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.calls, self.finished = [], []
        if is_open:
            self.open.set()

        async def body(ctx: RunContext, seat: int = 1) -> str:
            """Book a seat."""
            self.calls.append(ctx.call_id)
            if commit:
                ctx.commit()
            self.started.set()
            try:
                for update in updates:
                    await ctx.update(update)
                await self.open.wait()
            except asyncio.CancelledError:
                self.stopped.set()
                raise
            self.finished.append(ctx.call_id)
            return f"{name} got seat {seat}"

        self.tool = tool(body, name=name, **options)


def finishing(session, call_id):
    """Give an event that is set when the call has its final result."""
    event = asyncio.Event()
    session.subscribe(lambda e: e.call_id == call_id and hasattr(e, "result") and event.set())
    return event


async def settle():
    """Let a framework do all that it can without waiting."""
    for _ in range(200):
        await asyncio.sleep(0)


@tool
async def snap() -> list:
    """Take a picture."""
    return ["the lobby", Image(b"png", "image/png")]


@tool
async def count(ctx: RunContext) -> str:
    """Count to two."""
    ctx.progress("one", done=1, total=2)
    ctx.progress("two", done=2, total=2)
    return "counted"


def costly(args):
    """An approval rule that works only on validated arguments."""
    return args["seat"] > 10
