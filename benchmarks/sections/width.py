"""Each interface and kind of tool, the refusal and repair paths, logging, and many tools."""

import json
import logging
from contextlib import AsyncExitStack, contextmanager

import structlog
from pydantic import BaseModel

from benchmarks.harness import Bench, expect
from benchmarks.work import ANSWER, ARGUMENTS, NAME, Holding, Work, numbered
from toolrt import Runtime, Status, ToolCall, ToolError, tool


class Forecast(BaseModel):
    city: str
    days: int
    metric: bool


_REPAIRS = {
    "a Markdown fence": f"```json\n{ARGUMENTS}\n```",
    "encoded twice": json.dumps(ARGUMENTS),
    "a number as a string": ARGUMENTS.replace("3", '"3"'),
}
_INVALID = {
    "a wrong type": ARGUMENTS.replace("3", '"soon"'),
    "a missing field": '{"city":"Oslo"}',
    "cut-off JSON": ARGUMENTS[:-9],
    "over the size limit": json.dumps({"city": "x" * 2_000_000}),
}


async def measure(bench: Bench):
    work = Work()
    async with AsyncExitStack() as stack:

        async def start(*tools):
            return await stack.enter_async_context(Runtime(tools or [tool(work.body)]))

        plain = await start()
        cases = {"a plain call": work.calls(plain)}
        cases |= _interfaces(work, plain)
        cases |= await _kinds(work, start)
        cases |= await _mistakes(work, start, stack)
        cases |= await _many_tools(work, start, bench.size(10, 1000, 1000))
        for name, logging_to in ("logging", _standard_log), ("structlog", _structured_log):
            cases[f"Debug log, through {name}"] = _logged(work, logging_to)
        for row in await bench.against_first(cases):
            yield row


def _interfaces(work, runtime):
    async def submit(arguments, call_id):
        return (await runtime.submit(NAME, arguments, call_id=call_id).result()).content

    async def turn():
        return [result.content for result in await runtime.call_all([ToolCall(NAME, ARGUMENTS)])]

    async def in_a_session(arguments, call_id):
        async with runtime.session(call_id) as session:
            return (await session.call(NAME, arguments)).content

    return {
        "call, with bytes": work.calls(runtime, ARGUMENTS.encode()),
        "call, with a mapping": work.calls(runtime, json.loads(ARGUMENTS)),
        "call, in a session of its own": work.one_by_one(in_a_session),
        "submit, then result": work.one_by_one(submit),
        "call_all of one": work.in_turns(turn, 1),
    }


async def _kinds(work, start):
    def on_a_thread(city: str, days: int, metric: bool) -> str:
        work.runs += 1
        return ANSWER

    async def structured(city: str, days: int, metric: bool) -> Forecast:
        await work.execute()
        return Forecast(city=city, days=days, metric=metric)

    def taking(parameters):
        return tool(name=NAME, description="Forecast.", parameters=parameters, execute=work.execute)

    kinds = {
        "Tool: a pydantic model": taking(Forecast),
        "Tool: a raw JSON Schema": taking(Forecast.model_json_schema()),
        "Tool: a plain def, on a thread": tool(on_a_thread, name=NAME),
        "Tool: returns a model": tool(structured, name=NAME),
    }
    return {name: work.calls(await start(definition)) for name, definition in kinds.items()}


async def _mistakes(work, start, stack):
    async def failing(city: str, days: int, metric: bool) -> str:
        raise ToolError(await work.execute())

    async def optional(city: str, days: int = 1, hours: list[int] = ()) -> str:
        return await work.execute()

    runtime = await start(tool(work.body), tool(failing), tool(optional))
    cases = {f"Repair: {how}": work.calls(runtime, sent) for how, sent in _REPAIRS.items()}
    for how, sent in ("null for a default", '"days":null'), ("a list as text", '"hours":"[1,2]"'):
        cases[f"Repair: {how}"] = work.calls(runtime, f'{{"city":"Oslo",{sent}}}', name="optional")
    for how, sent in _INVALID.items():
        cases[f"Refusal: {how}"] = work.calls(runtime, sent, status=Status.INVALID, runs=0)
    holding = Holding()
    busy = await start(tool(holding.body, on_duplicate="reject"))
    busy.submit(NAME, numbered(-1))
    await holding.until_held(1)
    stack.callback(holding.release)
    return cases | {
        "Refusal: a duplicate": holding.calls(busy, status=Status.REJECTED, runs=0),
        "Refusal: an unknown tool": _misspelt(work, runtime),
        "The body raises ToolError": work.calls(runtime, name="failing", status=Status.ERROR),
    }


def _misspelt(work, runtime):
    return work.calls(runtime, name="forcast", status=Status.UNKNOWN_TOOL, runs=0)


async def _many_tools(work, start, count):
    first = tool(work.body)
    runtime = await start(first, *(first.replace(name=f"{NAME}_{i}") for i in range(1, count)))
    return {
        f"{count:,} tools: call": work.calls(runtime),
        f"{count:,} tools: an unknown tool": _misspelt(work, runtime),
    }


class _Lines:
    """A stream that only counts."""

    count = 0

    def write(self, text):
        self.count += 1

    def flush(self):
        pass


@contextmanager
def _standard_log(stream):
    logger, handler = logging.getLogger("toolrt"), logging.StreamHandler(stream)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


@contextmanager
def _structured_log(stream):
    structlog.configure(
        processors=[structlog.processors.JSONRenderer()],
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
    try:
        yield
    finally:
        structlog.reset_defaults()


def _logged(work, logging_to):
    definition, lines = tool(work.body), _Lines()

    async def run(count):
        lines.count = 0
        with logging_to(lines):  # The setting is the whole process's, so it lasts one batch.
            async with Runtime([definition]) as runtime:
                await work.calls(runtime)(count)
        expect("every call was logged", lines.count >= count, True)

    return run
