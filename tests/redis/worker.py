"""A worker process. Orders come as JSON lines on stdin, and answers go to stdout.

Each body appends its start and its end to one file that all workers share. Appends are atomic,
so the order of the lines is the order of the events, whatever toolrt believes.
"""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack

from tests.redis.servers import CLUSTER, connect
from toolrt import CancelUnknownError, RunContext, Runtime, ToolFlag, tool
from toolrt.redis import RedisCoordinator

url, prefix, lease, timeout, log_path = sys.argv[1:]
log = os.open(log_path, os.O_WRONLY | os.O_APPEND)


def note(*event):
    os.write(log, f"{json.dumps(event)}\n".encode())


async def body(key: str, ctx: RunContext, seconds: float = 0, commit: bool = False):
    place = f"{ctx.name} {key}"
    note("start", place, ctx.call_id, ctx.fence)
    try:
        await asyncio.sleep(seconds / 2)
        if commit:
            ctx.commit()
        await asyncio.sleep(seconds / 2)
        return ctx.fence
    except asyncio.CancelledError:
        await asyncio.sleep(0.002)  # A replacement has to wait for the cleanup too.
        raise
    finally:
        note("end", place, ctx.call_id, ctx.fence)


def keyed(name, policy, flags=ToolFlag.CANCELLABLE, **options):
    options |= {"duplicate_key": lambda args: args["key"], "duplicate_within": "global"}
    return tool(body, name=name, on_duplicate=policy, flags=flags, **options)


TOOLS = [
    *(keyed(policy, policy) for policy in ("reject", "replace", "confirm", "queue")),
    keyed("firm", "reject", ToolFlag.NONE),
    keyed("once", "queue", remember=600),
]


async def obey(rt, number, verb, *words):
    if verb == "cancel":
        try:
            answer = await rt.cancel(*words)
        except CancelUnknownError:
            answer = "unknown"
    elif verb == "call":
        name, arguments, call_id = words
        reply = await rt.call(name, arguments, call_id=call_id)
        answer = [reply.status, reply.content]
    else:
        answer = await race(rt, *words)
    print(json.dumps([number, answer]), flush=True)


async def race(rt, calls):
    replies, pending = [], iter(calls)

    async def client(number):
        async with rt.session(str(number)) as session:
            for name, arguments, call_id in pending:
                reply = await session.call(name, arguments, call_id=call_id)
                replies.append([reply.call_id, reply.status, reply.reused_from])
            replies.extend([update.call_id, "extra", None] for update in session.take_updates())

    await asyncio.gather(*map(client, range(12)))
    return replies


async def main():
    async with AsyncExitStack() as stack:
        target = await stack.enter_async_context(connect(url)) if CLUSTER else url
        options = {"prefix": prefix, "lease": float(lease), "timeout": float(timeout)}
        rt = Runtime(TOOLS, coordinator=RedisCoordinator(target, **options))
        await stack.enter_async_context(rt)
        orders = await stack.enter_async_context(asyncio.TaskGroup())
        while line := await asyncio.to_thread(sys.stdin.readline):
            orders.create_task(obey(rt, *json.loads(line)))


asyncio.run(main())
