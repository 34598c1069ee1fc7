"""The same tools of the OpenAI Agents SDK, run natively and adopted."""

import asyncio
import json
from dataclasses import replace

import pytest
from agents import (
    Agent,
    AgentsException,
    FunctionTool,
    RunContextWrapper,
    Runner,
    ToolGuardrailFunctionOutput,
    ToolOutputImage,
    ToolOutputText,
    function_tool,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext
from pydantic import BaseModel

import toolrt
from tests.bridges.hosts import call
from tests.bridges.hosts.openai_agents import CONFIG, OpenAIAgents
from toolrt.bridges.openai_agents import SessionAgent, adopt, function_tools, run_context


@pytest.fixture
def host_type():
    return OpenAIAgents


def forecast(city: str, days: int = 1) -> dict:
    """Forecast the weather."""
    return {"city": city, "days": days}


async def whoami(ctx: ToolContext[str]) -> str:
    return f"{ctx.context} {ctx.tool_name} {ctx.tool_call_id} {ctx.agent.name}"


async def draw():
    return [ToolOutputText(text="A map."), ToolOutputImage(image_url="data:image/png;base64,cG5n")]


async def crash():
    raise KeyError("password")


async def quiet():
    return ""


async def slow():
    await asyncio.Future()


async def pay(euros: int) -> str:
    return f"Paid {euros}."


class Receipt(BaseModel):
    number: int


async def receipt() -> Receipt:
    return Receipt(number=7)


async def is_large(ctx: RunContextWrapper, arguments, call_id):
    return arguments.get("euros", 0) > 100


@tool_input_guardrail
def no_13(data):
    if json.loads(data.context.tool_arguments)["euros"] == 13:
        return ToolGuardrailFunctionOutput.reject_content("Unlucky.")
    return ToolGuardrailFunctionOutput.allow()


@tool_output_guardrail
def redact(data):
    return ToolGuardrailFunctionOutput.reject_content("Redacted.")


async def echo(ctx, text):
    return text


def named(name, function, **options):
    return function_tool(function, name_override=name, **options)


def make_tools():
    script = [[function_call("refund", {"euros": 1}, call_id="i")], [assistant_message("Sent.")]]
    refund = named("refund", pay, needs_approval=True)
    clerk = Agent(name="clerk", model=ScriptedModel(script), tools=[refund])
    return [
        *map(function_tool, [forecast, whoami, draw, crash, quiet]),
        named("explained", crash, failure_error_function=lambda ctx, error: f"No: {error}"),
        named("fatal", crash, failure_error_function=None),
        named("slow", slow, timeout=0.001),
        named("too_slow", slow, timeout=0.001, timeout_behavior="raise_exception"),
        named("pay", pay, needs_approval=is_large),
        named("guarded", pay, tool_input_guardrails=[no_13]),
        named("secret", forecast, tool_output_guardrails=[redact]),
        named("hidden", pay, is_enabled=lambda ctx, agent: ctx.context != "alice"),
        named("off", pay, is_enabled=False),
        named("receipt", receipt, output_type=Receipt),
        FunctionTool("echo", "Echo.", {"type": "object", "properties": {}}, echo),
        refund,
        clerk.as_tool("clerk", "Ask the clerk."),
    ]


async def observe(request, agent):
    """Run an agent on one call and a handoff, and give all that its model and its host see."""
    first = function_call(request.name, request.arguments, call_id="c1")
    handoff = function_call("transfer_to_next", {}, call_id="c2")
    model = ScriptedModel([[first], [handoff], [assistant_message("ok")]])
    agent, seen = agent.clone(model=model, handoffs=[Agent(name="next", model=model)]), []
    try:
        result = await Runner.run(agent, "Hello", context="alice", run_config=CONFIG)
        if result.interruptions:
            seen.append([item.name for item in result.interruptions])
            state = result.to_state()
            state.approve(*result.interruptions)
            result = await Runner.run(agent, state, run_config=CONFIG)
        seen.append([getattr(item, "output", None) for item in result.new_items])
    except AgentsException as error:
        seen.append(repr(error))
    for sent in model.calls:
        shown = (
            "name",
            "description",
            "params_json_schema",
            "strict_json_schema",
            "output_json_schema",
        )
        seen += sent.input, [[getattr(each, field) for field in shown] for each in sent.tools]
    return seen


@pytest.mark.parametrize(
    "request_",
    [
        call("forecast", city="Tromsø", days=2),
        *map(call, ["whoami", "draw", "crash", "explained", "fatal", "slow", "too_slow"]),
        *map(call, ["receipt", "echo", "quiet"]),
        *(call("pay", euros=euros) for euros in (5, 500, "500")),
        *(call("guarded", euros=euros) for euros in (5, 13)),
        call("secret", city="Oslo", days=1),
        call("refund", euros=5),
        call("clerk", input="Refund."),
    ],
    ids=lambda request: request.name,
)
async def test_an_adopted_tool_behaves_as_it_did(start, request_):
    def tools():
        return [each for each in make_tools() if each.name in (request_.name, "hidden", "off")]

    native = await observe(request_, Agent(name="agent", tools=tools()))
    runtime = await start(*map(adopt, tools()))
    assert await observe(request_, SessionAgent(name="agent", tool_session=runtime)) == native
    runtime = await start(*map(adopt, tools()))
    assert await observe(request_, Agent(name="agent", tools=function_tools(runtime))) == native


async def test_a_repair_cannot_slip_past_a_guardrail(serve):
    host = await serve(*map(adopt, make_tools()))
    assert "did not run" in (await host.ask(call("guarded", euros="13")))["c1"].text


@pytest.mark.parametrize("is_adopted", [False, True])
async def test_a_failed_run_does_not_put_back_what_a_guardrail_hid(serve, is_adopted):
    async def fail():
        raise ConnectionError

    guarded = adopt(function_tool(pay, tool_output_guardrails=[redact]))
    host = await serve(guarded if is_adopted else toolrt.tool(pay))
    if not is_adopted:
        [native] = function_tools(host.session)
        native = replace(native, tool_output_guardrails=[redact])
        host.agent = Agent(name="agent", model=host.model, tools=[native])
    host.script += [call("pay", euros=5)], fail
    with pytest.raises(ConnectionError):
        await host.run()
    [result] = host.session.take_updates()
    assert result.content == "The call succeeded, but its output is not available."


async def test_a_refusal_need_not_fit_the_output_schema(serve):
    host = await serve(adopt(named("receipt", receipt, output_type=Receipt), on_duplicate="reject"))
    outputs = await host.ask(call("receipt", "a"), call("receipt", "b"))
    assert outputs["a"].text == '{"number":7}'
    assert "(id a)" in outputs["b"].text


@pytest.mark.parametrize("failure", [crash, slow])
async def test_a_success_is_remembered_and_a_failure_is_not(serve, failure):
    bodies = [receipt, failure]

    async def charge():
        return await bodies.pop()()

    host = await serve(adopt(function_tool(charge, timeout=0.05), remember=60))
    outputs = [(await host.ask(call("charge", id)))[id].text for id in "abc"]
    assert outputs[0] != outputs[1] == outputs[2] == "number=7"


async def test_it_runs_anywhere_unless_it_needs_the_run(start):
    runtime = await start(*map(adopt, make_tools()))
    arguments = {"city": "Oslo", "days": 2}
    assert (await runtime.call("forecast", arguments)).output == arguments
    assert (await runtime.call("draw")).parts == (toolrt.Image(b"png", "image/png"),)
    failed = await runtime.call("explained")
    assert (failed.status, failed.content) == ("error", "No: 'password'")
    assert (await runtime.call("refund", {"euros": 1})).status == "needs_approval"
    for name in "pay", "guarded", "hidden", "whoami":
        result = await runtime.call(name, {} if name == "whoami" else {"euros": 1})
        assert "only when OpenAI Agents calls it" in str(result.exception)


async def test_any_body_can_reach_the_context(serve):
    @toolrt.tool
    def user() -> str:
        return run_context().context

    host = await serve(user)
    host.context = "alice"
    assert await host.ask(call("user")) == {"c1": ("alice", False)}


async def test_a_sub_agent_that_waits_for_approval_is_not_remembered_as_done(serve):
    @function_tool(needs_approval=True)
    def pay() -> str:
        return "Paid."

    steps = [[function_call("pay", {}, call_id="p")], [assistant_message("All done.")]]
    clerk = Agent(name="clerk", model=ScriptedModel(steps), tools=[pay])
    host = await serve(adopt(clerk.as_tool("clerk", "Ask the clerk."), remember=60))
    await host.begin(call("clerk", input="Pay."))
    state = (await host.idle()).to_state()
    state.approve(*state.get_interruptions())
    result = await Runner.run(host.agent, state, run_config=CONFIG)
    assert (result.interruptions, host.requests[-1].outputs["c1"].text) == ([], "All done.")
    assert host.session.take_updates() == []
