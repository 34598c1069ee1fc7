"""The model adapters: a whole turn, declaring many tools, and reading a long stream."""

import json
from functools import partial

from benchmarks.harness import LINEAR, Bench, expect, load, medians
from benchmarks.results import Baseline, Row
from benchmarks.wire import RESPONSES, STREAMS
from benchmarks.work import ANSWER, NAME, Work
from toolrt import Runtime, tool


async def measure(bench: Bench):
    apis = {name: load(f"toolrt.providers.{name}") for name in RESPONSES}
    work = Work()
    async with Runtime([tool(work.body)]) as runtime:
        cases = {"a plain call": work.calls(runtime)}
        for name, api in apis.items():
            cases[f"{name}: parse, call_all, render"] = _turn(work, runtime, api, RESPONSES[name])
        for row in await bench.against_first(cases):
            yield row

    async def growth(name, unit, few, many, trial):
        trials = {size: partial(trial, size) for size in (few, many)}
        await trial(few)
        times = await medians(trials, rounds=bench.size(1, 3, 9))
        baseline = Baseline(f"{few:,} {unit}s", times[few], LINEAR)
        return Row(f"{name}, {many:,} {unit}s", f"µs a {unit}", times[many], baseline=baseline)

    sizes = bench.size((2, 4), (10, 1000), (10, 1000))
    for name, api in apis.items():
        for label, cached in ("first declare", False), ("declare again", True):
            if bench.effort == "full" or name == "openai_chat":
                trial = partial(_declare, bench, api, tool(work.body), cached)
                yield await growth(f"{name}: {label}", "tool", *sizes, trial)
    sizes = bench.size((2, 4), (1000, 10_000), (1000, 10_000))
    for name, events in STREAMS.items():
        trial = partial(_stream, bench, apis[name], events)
        yield await growth(f"{name}: stream", "fragment", *sizes, trial)


def _turn(work, runtime, api, response):
    async def run(count):
        for _ in range(count):
            results = await runtime.call_all(api.parse(response))
            messages = api.render(results)
            expect("content", results[0].content, ANSWER)
        expect("the answer was rendered", ANSWER in str(messages), True)

    return work.checked(run)


async def _declare(bench, api, template, cached, count):
    # New tools each time, because a schema is converted only once for each.
    tools = [template.replace(name=f"{NAME}_{i}") for i in range(count)]
    if cached:
        api.declare(tools)
    start = bench.clock()
    declared = api.declare(tools)
    seconds = bench.clock() - start
    expect("tools declared", str(declared).count(f"'{NAME}_"), count)
    return seconds / count * 1e6


async def _stream(bench, api, events_for, count):
    pieces = ["Oslo"] * count
    events, stream = list(events_for(pieces)), api.Stream()
    start = bench.clock()
    calls = [call for event in events for call in stream.feed(event)] + stream.close()
    seconds = bench.clock() - start
    [call] = calls
    arguments = json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
    expect("call", (call.incomplete, arguments), (False, {"city": "".join(pieces)}))
    return seconds / count * 1e6
