"""Real schemas and calls, from the Berkeley Function Calling Leaderboard."""

import json
import os
from pathlib import Path

from benchmarks.harness import Bench, expect, medians
from benchmarks.results import Baseline, Row
from benchmarks.work import Work
from toolrt import Runtime, Status, tool

_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


async def measure(bench: Bench):
    if not (corpus := os.environ.get("TOOLRT_CORPUS")):
        bench.note("Skipped: TOOLRT_CORPUS does not name a folder that holds `bfcl`.")
        return
    schemas, calls = _read(Path(corpus) / "bfcl", bench.size(2, 30, None))
    work, tools = Work(), {}

    async def define():
        for name, schema in schemas.items():
            tools[name] = tool(description="A function.", parameters=schema, execute=work.execute)

    async def time_define():
        return await bench.time(define()) / len(schemas) * 1e6

    times = await medians({"define": time_define}, rounds=bench.size(1, 3, 5))
    yield Row(f"Define each of {len(schemas):,} schemas", "µs", times["define"])

    async with Runtime([tool(work.body)]) as plain, Runtime(tools) as runtime:
        valid = [call for call in calls if not (await runtime.call(*call)).is_error]
        bench.note(f"Left out: {len(calls) - len(valid)} ground-truth calls that are `invalid`.")

        async def call_each(count):
            for name, arguments in valid * count:
                if (result := await runtime.call(name, arguments)).status is not Status.OK:
                    expect(result.content, result.status, Status.OK)

        times = await bench.race(
            {"plain": work.calls(plain), "real": work.checked(call_each, len(valid))}
        )
    name, baseline = f"Make each of {len(valid):,} calls", Baseline("a plain call", times["plain"])
    yield Row(name, "µs", times["real"] / len(valid), baseline=baseline)


def _read(folder, cases_a_file):
    """Give the schemas by name, and the calls. Cases reuse names, so each gets a number."""
    schemas, calls = {}, []
    for answers in sorted((folder / "possible_answer").iterdir()):
        files = (path.read_bytes().splitlines() for path in (folder / answers.name, answers))
        for case, answer in list(zip(*files, strict=True))[:cases_a_file]:
            names = {}
            for function in json.loads(case, object_hook=_with_json_type)["function"]:
                names[function["name"]] = name = f"function_{len(schemas)}"
                schemas[name] = function["parameters"]
            for call in json.loads(answer)["ground_truth"]:
                calls += [(names[own], json.dumps(_pick(choices))) for own, choices in call.items()]
    return schemas, calls


def _with_json_type(node):
    if node.get("type") == "any":
        del node["type"]
    elif isinstance(node.get("type"), str):
        node["type"] = _JSON_TYPES.get(node["type"], node["type"])
    return node


def _pick(truth):
    """Take the first of the acceptable values that each key lists. An empty string omits it."""
    match truth:
        case dict():
            first = {k: v[0] if isinstance(v, list) else v for k, v in truth.items() if v != []}
            return {key: _pick(value) for key, value in first.items() if value != ""}
        case list():
            return [_pick(item) for item in truth]
    return truth
