"""The tools that the tests serve. `gate` lets a client see and steer the bodies in flight."""

import asyncio
import os
import subprocess
import sys
import time
from collections import defaultdict
from decimal import Decimal

from toolrt import Audio, File, Image, RunContext, Runtime, ToolError, ToolFlag, tool

PAYMENTS = [
    '{"to": "a", "to": "b", "amount": 1}',
    '{"to": "a", "amount": 0.1234567890123456789}',
    '{ "to" : "\\"}", "amount": 1.10 }',
]


def payment(arguments, meta="{}"):
    """A request that no client would write, as each of them parses its arguments first."""
    params = (
        f'{{"_meta":{meta},"a":{{"arguments":{{}}}},"arguments": {arguments},"name":"transfer"}}'
    )
    return f'{{"jsonrpc": "2.0", "params": {params}, "id": 2, "method": "tools/call"}}'.encode()


class Gate:
    def __init__(self):
        self.events = defaultdict(asyncio.Event)
        self.runs = defaultdict(int)

    async def hold(self, key):
        self.runs[key] += 1
        self.events[f"started {key}"].set()
        try:
            await self.events[f"open {key}"].wait()
        except asyncio.CancelledError:
            self.events[f"cancelled {key}"].set()
            raise
        self.events[f"finished {key}"].set()
        return f"finished {key}"


def build():
    gate = Gate()

    @tool
    async def until(event: str) -> None:
        await gate.events[event].wait()

    @tool
    async def release(key: str) -> None:
        gate.events[f"open {key}"].set()

    @tool
    async def runs(key: str) -> int:
        return gate.runs[key]

    @tool
    async def add(a: int, b: int = 1) -> int:
        """Add two numbers."""
        return a + b

    @tool
    async def transfer(to: str, amount: Decimal) -> str:
        return f"{amount} to {to}"

    @tool
    async def bulk(key: str) -> str:
        return f"{time.time()} {key * 100_000}"

    @tool(on_duplicate="reject", duplicate_key="args")
    async def book(key: str) -> str:
        return await gate.hold(key)

    @tool(flags=ToolFlag.CANCELLABLE)
    async def search(key: str) -> str:
        return await gate.hold(key)

    @tool(timeout=0.01)
    async def overrun(key: str) -> str:
        return await gate.hold(key)

    @tool(needs_approval=True)
    async def refund(key: str) -> str:
        gate.runs[key] += 1
        return "refunded"

    @tool
    async def give(kind: str) -> object:
        if kind == "complaint":
            raise ToolError("Sold out.")
        return {
            "object": {"city": "Tromsø", "gate": None},
            "list": [1, 2],
            "json text": '{"a": 1}',
            "image": Image(b"png", "image/png"),
            "mixed": [
                "Here:",
                Audio(b"wav", "audio/wav"),
                File(b"%", "application/pdf", "a b.pdf"),
            ],
            "note": File("blå".encode(), "text/plain", "note.txt"),
            "surrogate": "caf\udce9",
            "large": Image(bytes(3 << 20), "image/png"),
        }[kind]

    @tool
    async def export(ctx: RunContext) -> str:
        ctx.progress("starting")
        ctx.progress(done=5, total=10)
        ctx.progress("again", done=5)
        await ctx.update("nearly")
        ctx.progress(done=10, total=10)
        return "exported"

    @tool
    async def whoami(ctx: RunContext) -> dict:
        return {"tenant": ctx.tenant, "session": ctx.session_id, "userdata": ctx.userdata}

    @tool
    async def grow(name: str) -> None:
        runtime.set_tools([*runtime.tools, add.replace(name=name)])

    @tool
    def chatter() -> str:
        print("from print", end="", flush=True)
        os.write(1, b"from the descriptor")
        subprocess.run([sys.executable, "-S", "-c", "print('from a child')"], check=True)
        return f"read {sys.stdin.read()!r}"

    runtime = Runtime([t for t in locals().values() if hasattr(t, "json_schema")])
    return runtime


runtime = build()
