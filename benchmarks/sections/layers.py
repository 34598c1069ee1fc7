"""Where a dispatch's time goes: its unavoidable layers, added one by one with no toolrt in them."""

import asyncio
import sys
from functools import partial

import anyio
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from benchmarks.harness import Bench
from benchmarks.peers import TOOLRT, opened
from benchmarks.results import Row
from benchmarks.work import Work

_EAGER = {"eager_start": True} if sys.version_info >= (3, 14) else {}


class _Arguments(TypedDict):
    city: str
    days: int
    metric: bool


async def measure(bench: Bench):
    work, validate = Work(), TypeAdapter(_Arguments).validator.validate_json
    scope = type(anyio.CancelScope())

    async def inline(arguments, call_id):
        return await work.body(**validate(arguments))

    async def scoped(arguments, call_id):
        with scope(), scope():
            return await work.body(**validate(arguments))

    def spawned(spawn, run):
        async def dispatch(arguments, call_id):
            task = spawn(run(arguments, call_id))
            while not task.done():
                await asyncio.sleep(0)
            return task.result()

        return dispatch

    async with (
        asyncio.TaskGroup() as group,
        opened([TOOLRT], work.body) as plain,
        opened([TOOLRT], work.body, policy="replace") as replacing,
    ):
        alone = partial(asyncio.get_running_loop().create_task, **_EAGER)
        layers = {
            "Validate, and await the body": inline,
            "... in a task of its own": spawned(alone, inline),
            "... in a task group": spawned(partial(group.create_task, **_EAGER), inline),
            "toolrt, default tool": plain[TOOLRT].dispatch,
            "In a task group, not eagerly, as under a policy": spawned(group.create_task, inline),
            "... inside two anyio cancel scopes": spawned(group.create_task, scoped),
            "toolrt, CANCELLABLE with replace": replacing[TOOLRT].dispatch,
        }
        times = await bench.race({name: work.one_by_one(each) for name, each in layers.items()})
    for name, time in times.items():
        yield Row(name, "µs", time)
