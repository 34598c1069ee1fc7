"""The same pydantic-ai tools, run natively and adopted."""

import asyncio
from dataclasses import replace
from datetime import date

import pytest
from pydantic import BaseModel, field_validator
from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, RunContext, Tool, ToolReturn
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ToolFailed
from pydantic_ai.messages import BinaryContent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_core import to_json, to_jsonable_python

import toolrt
from tests.bridges.hosts import call
from tests.bridges.hosts.pydantic_ai import PydanticAI
from toolrt.bridges.pydantic_ai import SessionToolset, adopt, run_context


@pytest.fixture
def host_type():
    return PydanticAI


def forecast(day: date, /, days: int = 1) -> dict:
    """Forecast the weather.

    Args:
        day: The first day.
    """
    return {"weekday": day.weekday(), "days": days}


async def whoami(ctx: RunContext[str]) -> list:
    return [ctx.deps, ctx.tool_name, ctx.tool_call_id, ctx.run_step, len(ctx.messages)]


async def picky(ctx: RunContext[str]):
    raise ModelRetry(f"Try {ctx.retry} of {ctx.max_retries}.")


async def draw():
    return ToolReturn("A map.", content=[BinaryContent(b"png", media_type="image/png")], metadata=5)


class Seat(BaseModel):
    row: int

    @field_validator("row")
    @classmethod
    def exists(cls, row):
        if row == 13:
            raise ValueError("No such row.")
        return row


async def book(seat: Seat):
    raise ToolFailed("Sold out.")


async def pay(ctx: RunContext[str], euros: int):
    if euros > 100 and not ctx.tool_call_approved:
        raise ApprovalRequired({"why": "large"})
    return f"Paid {euros}."


def positive(ctx, euros):
    if euros < 0:
        raise ModelRetry("Too little.")


async def later():
    raise CallDeferred({"job": 7})


async def slow():
    await asyncio.Future()


async def crash():
    raise KeyError("password")


async def quiet():
    pass


def rename(ctx, definition):
    return replace(definition, name=f"draw_for_{ctx.deps}")


TOOLS = [
    *map(Tool, [forecast, whoami, draw, book, pay, later, crash, quiet]),
    Tool(picky, max_retries=2, strict=True, metadata={"team": "a"}),
    Tool(pay, name="refund", requires_approval=True, args_validator=positive, sequential=True),
    Tool(slow, timeout=0.001),
    Tool(draw, name="personal", prepare=rename),
    Tool(draw, name="hidden", prepare=lambda ctx, definition: None),
]
PER_RUN = {"timestamp", "run_id", "conversation_id", "toolset_id", "kind", "id"}


def stable(value):
    if isinstance(value, dict):
        return {key: stable(item) for key, item in value.items() if key not in PER_RUN}
    return [stable(item) for item in value] if isinstance(value, list) else value


async def observe(calls, **options):
    """Run an agent on one call a turn, and give all that its model and its host see."""
    script, seen = list(calls), []

    async def respond(messages, info):
        seen.append([info.function_tools, messages[-1].parts])
        if not script:
            return ModelResponse([TextPart("ok")])
        name, arguments = script.pop(0)
        return ModelResponse([ToolCallPart(name, to_json(arguments).decode(), f"c{len(script)}")])

    agent = Agent(FunctionModel(respond), output_type=[str, DeferredToolRequests], **options)
    try:
        result = await agent.run("Hello", deps="alice")
        if isinstance(waiting := result.output, DeferredToolRequests):
            seen.append([waiting.approvals, waiting.calls, waiting.metadata])
            calls = {part.tool_call_id: "Done." for part in waiting.calls}
            answers = waiting.build_results(approve_all=True, calls=calls)
            history = result.all_messages()
            await agent.run(message_history=history, deferred_tool_results=answers, deps="alice")
    except Exception as error:
        seen.append(repr(error))
    return stable(to_jsonable_python(seen, bytes_mode="base64", fallback=repr))


@pytest.mark.parametrize(
    "calls",
    [
        [("forecast", {"day": "2030-01-01"})],
        [("whoami", {})],
        [("picky", {})] * 3,
        [("draw", {})],
        [("book", {"row": 1})],
        [("book", {"row": 13})],
        [("pay", {"euros": 500})],
        [("refund", {"euros": -5}), ("refund", {"euros": 5})],
        [("later", {})],
        [("quiet", {})],
        [("slow", {})],
        [("crash", {})],
        [("draw_for_alice", {}), ("hidden", {})],
    ],
    ids=lambda calls: calls[0][0],
)
async def test_an_adopted_tool_behaves_as_it_did(start, calls):
    toolset = SessionToolset(await start(*map(adopt, TOOLS)))
    assert await observe(calls, toolsets=[toolset]) == await observe(calls, tools=TOOLS)


async def test_a_success_is_remembered_and_a_failure_is_not(serve):
    outcomes = ["Paid.", ModelRetry("Declined.")]

    async def pay():
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    host = await serve(adopt(pay, remember=60, name="bank.charge"))
    outputs = [(await host.ask(call("bank_charge", id)))[id] for id in "abc"]
    assert outputs == [("Declined.", True), ("Paid.", False), ("Paid.", False)]


async def test_it_runs_anywhere_unless_it_needs_the_run(start):
    runtime = await start(*map(adopt, TOOLS))
    assert (await runtime.call("forecast", {"day": "2030-01-01"})).output == {
        "weekday": 1,
        "days": 1,
    }
    assert (await runtime.call("draw")).parts == (toolrt.Image(b"png", "image/png"),)
    failed = await runtime.call("book", {"row": 1})
    assert (failed.status, failed.content) == ("error", "Sold out.")
    assert (await runtime.call("refund", {"euros": 1})).status == "needs_approval"
    for name in "whoami", "hidden":
        assert "only when pydantic-ai calls it" in str((await runtime.call(name)).exception)


async def test_any_body_can_reach_the_context(serve):
    @toolrt.tool
    async def first(ctx: toolrt.RunContext) -> str:
        nested = await ctx.session.call("whoami")
        return f"{run_context().prompt} {nested.output[1]}"

    host = await serve(first, adopt(whoami))
    assert await host.ask(call("first")) == {"c1": ("Hello first", False)}


async def test_a_bodys_own_validation_error_is_not_blamed_on_the_arguments(start):
    class Receipt(BaseModel):
        secret: int

    async def pay():
        Receipt.model_validate({})

    result = await (await start(adopt(pay))).call("pay")
    assert result.status == "error"
    assert "secret" not in result.content
