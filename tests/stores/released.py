"""Calls whose results toolrt 0.2.0 remembered in Redis. released.json has what it wrote.

To write that again, with 0.2.0 first on the path: `python released.py redis://... [cluster]`.
"""

import asyncio
import json
import sys

from redis.asyncio import Redis, RedisCluster

from toolrt import Image, Runtime, tool
from toolrt.redis import RedisCoordinator

CALLS = [
    (("t", "s"), "book", {"seat": "1A"}),
    ((None, "s\u00e9"), "book", {"seat": "\u00e9 \U0001f600"}),
    (None, "book", {"seat": "2B"}),
    (("t", "s"), "refund", {"order": 7, "amount": 1.5}),
    (("t", "s"), "draw", {"size": [1, 2]}),
]


def tools(mark):
    options = {"remember": 86400}

    @tool(on_duplicate="reject", duplicate_key="args", **options)
    async def book(seat: str):
        return {"seat": seat, "by": mark}

    @tool(
        on_duplicate="queue",
        duplicate_key=lambda args: str(args["order"]),
        duplicate_within="tenant",
        **options,
    )
    async def refund(order: int, amount: float):
        return f"refunded by {mark}"

    @tool(duplicate_within="global", **options)
    async def draw(size: list[int]):
        return [f"drawn by {mark}", Image(b"\x00\xff", "image/png")]

    return book, refund, draw


async def make_calls(rt, id_prefix):
    replies = []
    for number, (conversation, name, arguments) in enumerate(CALLS):
        call = {"name": name, "arguments": arguments, "call_id": f"{id_prefix}{number}"}
        if conversation is None:
            replies.append(await rt.call(**call))
            continue
        async with rt.session(conversation[1], tenant=conversation[0]) as session:
            replies.append(await session.call(**call))
    return replies


async def main(url, is_cluster=False):
    async with (RedisCluster if is_cluster else Redis).from_url(url, decode_responses=True) as db:
        async with Runtime(tools("0.2.0"), coordinator=RedisCoordinator(db, timeout=30)) as rt:
            await make_calls(rt, "old")
        print(json.dumps({key: await db.get(key) async for key in db.scan_iter()}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
