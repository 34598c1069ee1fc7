"""The same handlers, as Pipecat's own and adopted, in a real pipeline."""

import asyncio
import json

import pytest
from pipecat.adapters.llm.schemas.direct_function import tool_options
from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.frames.frames import FunctionCallResultProperties
from pipecat.services.llm_service import FunctionCallParams

from tests.bridges.hosts import call
from tests.bridges.hosts.pipecat import Pipecat
from tests.bridges.tools import Gate, settle
from toolrt import ToolFlag, tool
from toolrt.bridges.pipecat import adopt, run_context


@pytest.fixture
def host_type():
    return Pipecat


async def weather(params: FunctionCallParams, city: str, days: int | None = None):
    """Forecast the weather.

    Args:
        city: Where.
    """
    seen = [params.tool_call_id, params.app_resources, params.context, dict(params.arguments)]
    await params.result_callback({"city": city, "days": days, "seen": seen})


async def by_schema(params):
    await params.result_callback(f"Sunny in {params.arguments['city']}")


async def declined(params, city: str):
    await params.result_callback({"error": "No such city.", "code": 4})


async def crash(params, city: str):
    raise KeyError("password")


async def quiet(params, city: str):
    await params.result_callback("noted", properties=FunctionCallResultProperties(run_llm=False))


async def nothing(params, city: str):
    await params.result_callback(None)


async def later(params, city: str):
    async def report():
        await asyncio.sleep(0)
        await params.result_callback("late")

    params.llm.create_task(report())


async def farewell(params, city: str):
    recorded = asyncio.Event()

    async def on_context_updated():
        recorded.set()

    properties = FunctionCallResultProperties(run_llm=False, on_context_updated=on_context_updated)
    await params.result_callback("bye", properties=properties)
    await recorded.wait()
    params.app_resources["hung up"] = True


@tool_options(cancel_on_interruption=False, cancellable_by_llm=True)
async def search(params, city: str):
    silent = FunctionCallResultProperties(is_final=False, run_llm=False)
    await params.result_callback({"found": 1}, properties=silent)
    await params.result_callback({"found": 2})


SCHEMA = FunctionSchema("sky", "Look up.", {"city": {"type": "string"}}, ["city"], by_schema)


async def quiesce(host):
    for _ in range(2):
        await settle()
        await host.idle()


def transcript(host):
    return {
        "tools": host.llm.get_llm_adapter().from_standard_tools(host.context.tools),
        "instruction": host.llm._settings.system_instruction,
        "requests": [request.raw for request in host.requests],
        "history": host.context.get_messages(),
        "resources": host.worker.app_resources,
    }


@pytest.mark.parametrize(
    "original",
    [weather, SCHEMA, declined, crash, quiet, nothing, later, farewell, search],
    ids=lambda original: adopt(original).name,
)
async def test_an_adopted_handler_behaves_as_it_did(serve, original):
    adopted = adopt(original)
    seen = []
    for host in (await serve(own_tools=[original], attached=False), await serve(adopted)):
        errors = []
        host.worker.add_event_handler("on_pipeline_error", lambda _, e, to=errors: to.append(e))
        await host.begin(call(adopted.name, city="Oslo"))
        await quiesce(host)
        seen.append((transcript(host), [error.error for error in errors]))
    assert seen[0][0]["history"][2]["role"] == "tool"
    assert seen[1] == seen[0]
    assert host.session.take_updates() == []


@pytest.mark.parametrize("how", ["interruption", "timeout", "model"])
async def test_an_adopted_handler_is_cancelled_as_it_was(serve, how):
    @tool_options(cancel_on_interruption=how != "model", cancellable_by_llm=how == "model")
    async def wait(params):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    options = {"llm_options": {"function_call_timeout_secs": 0.02}} if how == "timeout" else {}
    seen = []
    for host in (
        await serve(own_tools=[wait], attached=False, **options),
        await serve(adopt(wait), **options),
    ):
        started, stopped = asyncio.Event(), asyncio.Event()
        await host.begin(call("wait"))
        await started.wait()
        if how != "timeout":
            await host.interrupt()
        if how == "model":
            await quiesce(host)
            assert not stopped.is_set()
            await host.begin(call("cancel_wait", "c2"))
        await stopped.wait()
        await quiesce(host)
        seen.append(transcript(host))
    assert seen[1] == seen[0]
    assert host.session.take_updates() == []


async def test_without_the_flag_an_interruption_spares_it(serve):
    started, release = asyncio.Event(), asyncio.Event()

    async def pay(params):
        started.set()
        await release.wait()
        await params.result_callback("paid")

    host = await serve(adopt(pay, flags=ToolFlag.NONE))
    await host.begin(call("pay"))
    await started.wait()
    await host.interrupt()
    release.set()
    await host.hears("paid")


async def test_a_failure_is_not_remembered_and_a_success_is(serve):
    outcomes = [{"error": "Busy."}, {"output": "paid"}]

    async def pay(params):
        await params.result_callback(outcomes.pop(0))

    host = await serve(adopt(pay, remember=60))
    outputs = [(await host.ask(call("pay", id)))[id] for id in "abc"]
    assert outputs == [("Busy.", True), ("paid", False), ("paid", False)]


async def test_one_that_needs_no_pipeline_runs_anywhere(start):
    @tool
    async def outer():
        return (await runtime.call("sky", {"city": "Bergen"})).content

    runtime = await start(*map(adopt, [SCHEMA, declined, later]), outer)
    assert (await runtime.call("outer")).content == "Sunny in Bergen"
    result = await runtime.call("declined", {"city": "Oslo"})
    assert (result.status, json.loads(result.content)["code"]) == ("error", 4)
    assert "needs the context of Pipecat" in str(
        (await runtime.call("later", {"city": "x"})).exception
    )


async def test_a_nested_call_reports_to_its_caller(serve):
    @tool
    async def outer():
        inner = await host.session.call("sky", {"city": "Bergen"})
        return f"{run_context().app_resources['user']}: {inner.content}"

    host = await serve(adopt(SCHEMA), outer, only=[outer])
    assert await host.ask(call("outer")) == {"c1": ("ada: Sunny in Bergen", False)}
    assert list(host.requests[0].tools) == ["outer"]


async def test_a_handler_that_never_reports_does_not_hold_up_the_close(serve):
    returned = asyncio.Event()

    async def forget(params):
        returned.set()

    host = await serve(adopt(forget, flags=ToolFlag.NONE))
    await host.begin(call("forget"))
    await returned.wait()
    await host.close()
    await host.session.aclose()
    assert [result.status for result in host.session.take_updates()] == ["unknown"]


@pytest.mark.parametrize("wrong", [Gate().tool, FunctionSchema("a", "", {}, []), len, "name"])
def test_what_is_no_handler_is_refused(wrong):
    with pytest.raises(TypeError, match=r"adopt takes|Pipecat cannot use"):
        adopt(wrong)
