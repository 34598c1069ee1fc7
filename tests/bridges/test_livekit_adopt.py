"""The same tools, as LiveKit's own and adopted, in a real `AgentSession`."""

import asyncio
import json
from datetime import date
from typing import Annotated, Literal

import pytest
from livekit.agents import Agent, AgentTask, RunContext, function_tool, llm, mock_tools
from livekit.agents.beta.toolsets import ToolProxyToolset
from pydantic import BaseModel, Field

from tests.bridges.hosts import call
from tests.bridges.hosts.livekit import LiveKit
from tests.bridges.tools import Gate, settle
from toolrt import ToolCall, ToolFlag
from toolrt.bridges.livekit import adopt


@pytest.fixture
def host_type():
    return LiveKit


class Guest(BaseModel):
    name: str
    age: int = 30


@function_tool
async def book(
    ctx: RunContext,
    guest: Guest,
    day: date,
    room: Literal["single", "double"] = "single",
    nights: Annotated[int, Field(gt=0, description="How long.")] = 1,
):
    """Book a room.

    Args:
        guest: Who stays.
    """
    return {"seen": repr((guest, day, room, nights)), "for": [ctx.userdata, ctx.function_call.name]}


SCHEMA = {"type": "object", "properties": {"gate": {"type": "integer"}}, "required": ["gate"]}


@function_tool(raw_schema={"name": "open_gate", "description": "Open.", "parameters": SCHEMA})
async def open_gate(raw_arguments: dict[str, object], ctx: RunContext):
    return f"{raw_arguments} for {ctx.userdata}"


class Billing(Agent):
    def __init__(self):
        super().__init__(instructions="Bill.")


class Confirm(AgentTask):
    async def on_enter(self):
        await self.session.generate_reply(instructions="Ask.")
        self.complete("confirmed")


def raising(error):
    raise error


ENDINGS = {
    "nothing": lambda: None,
    "empty": lambda: "",
    "no reply": lambda: llm.ToolResult([1], reply_required=False),
    "stop": lambda: raising(llm.StopResponse()),
    "error": lambda: raising(llm.ToolError("Full.")),
    "returned error": lambda: llm.ToolError("Full."),
    "crash": lambda: raising(KeyError("password")),
    "invalid output": lambda: Guest(name="Ada"),
    "handoff": Billing,
    "handoff with text": lambda: (Billing(), "One moment."),
}


@function_tool
async def end(how: str):
    return ENDINGS[how]()


@function_tool(flags=llm.ToolFlag.CANCELLABLE)
async def search(ctx: RunContext, silent: bool):
    for update in ("looking", {"found": 1}):
        await ctx.update(update, silent=silent)
        await settle()
        await ctx.session.wait_for_idle()
    return "found"


@function_tool
async def ask(ctx: RunContext):
    return await Confirm(instructions="Confirm.")


@function_tool
async def speak(ctx: RunContext):
    await ctx.wait_for_playout()
    await ctx.session.generate_reply(instructions="Say hello.")
    async with ctx.with_filler("Hm.", delay=60):
        ctx.disallow_interruptions()
    return ctx.speech_handle.allow_interruptions


@function_tool
async def deadlock(ctx: RunContext):
    await ctx.speech_handle.wait_for_playout()


def listed(items):
    varying = {"id", "created_at", "metrics"}
    return [item.model_dump(exclude=varying) for item in items]


async def transcript(host, request):
    endings = []
    host.voice.on("tool_execution_updated", lambda event: endings.append(event.update))
    await host.begin(request)
    async with asyncio.timeout(10):
        while not any(type(each).__name__ == "ToolCallEnded" for each in endings):
            await settle()
    await settle()
    await host.idle()
    return {
        "declarations": host.declarations,
        "requests": [listed(request.raw) for request in host.requests],
        "history": listed(host.voice.history.items),
        "events": [(type(each), getattr(each, "status", None)) for each in endings],
        "agent": type(host.voice.current_agent),
    }


ADA = {"guest": {"name": "Ada", "age": None}, "day": "2027-01-02"}
CASES = [
    (book, ADA),
    (book, ADA | {"room": None, "nights": "2"}),
    (book, ADA | {"nights": 0}),
    (open_gate, {"gate": 4}),
    *((end, {"how": how}) for how in ENDINGS),
    (search, {"silent": False}),
    (search, {"silent": True}),
    (ask, {}),
    (speak, {}),
    (deadlock, {}),
]


@pytest.mark.parametrize(("original", "arguments"), CASES, ids=lambda x: getattr(x, "id", str(x)))
async def test_an_adopted_tool_behaves_as_it_did(serve, original, arguments):
    if original in (search, ask, speak, deadlock) and asyncio.get_running_loop().get_task_factory():
        pytest.skip("With eager tasks, LiveKit starts its own tools before it has set them up.")
    request = call(original.id, **arguments)
    before = await transcript(await serve(own_tools=[original]), request)
    host = await serve(adopt(original))
    if arguments == {"how": "invalid output"}:  # LiveKit tells the model so, but not its listeners.
        before["events"][-1] = (before["events"][-1][0], "error")
    assert await transcript(host, request) == before
    assert any(item["type"] == "function_call_output" for item in before["history"])
    assert host.session.take_updates() == []


@pytest.mark.parametrize(
    ("original", "arguments", "mock"),
    [(book, ADA, lambda _, guest: guest.name), (open_gate, {"gate": 4}, lambda raw: raw)],
)
async def test_a_mock_gets_what_it_did(serve, original, arguments, mock):
    request = call(original.id, **arguments)
    with mock_tools(Agent, {original.id: mock}):
        before = await (await serve(own_tools=[original])).ask(request)
        assert await (await serve(adopt(original))).ask(request) == before
    assert not before["c1"].is_error


def test_it_keeps_its_name_description_and_schema():
    declared = llm.utils.build_legacy_openai_schema(book, internally_tagged=True)
    adopted = adopt(book)
    assert (adopted.name, adopted.description) == (declared["name"], declared["description"])
    schema = declared["parameters"]
    for each in (schema, schema["$defs"]["Guest"]):  # toolrt refuses an unknown key, and says so.
        each["additionalProperties"] = False
    assert adopted.json_schema == schema
    assert adopt(open_gate).json_schema == SCHEMA


def test_it_keeps_its_options_unless_it_is_given_others():
    flags = llm.ToolFlag.CANCELLABLE | llm.ToolFlag.IGNORE_ON_ENTER
    options = {"flags": flags, "on_duplicate": "replace", "duplicate_scope": "name_and_args"}
    original = function_tool(end.__wrapped__, **options)
    adopted = adopt(original)
    assert adopted.flags == ToolFlag.CANCELLABLE | ToolFlag.IGNORE_ON_ENTER
    assert (adopted.on_duplicate, adopted.duplicate_key) == ("replace", "args")
    assert adopt(original, on_duplicate="queue").on_duplicate == "queue"


@pytest.mark.parametrize("original", [book, open_gate])
async def test_a_confirm_tool_has_one_parameter_for_that(serve, original):
    raw_schema = getattr(original.info, "raw_schema", None)
    confirming = function_tool(original.__wrapped__, raw_schema=raw_schema, on_duplicate="confirm")
    host = await serve(adopt(confirming))
    name, arguments = original.id, {"gate": 4} if raw_schema else ADA
    again = call(name, "c", **arguments, confirm_duplicate=True)
    outputs = await host.ask(call(name, "a", **arguments), call(name, "b", **arguments), again)
    assert [outputs[id].is_error for id in "abc"] == [False, True, False]
    assert [key for key in host.requests[0].tools[name]["properties"] if "confirm" in key] == [
        "confirm_duplicate"
    ]


async def test_a_cut_off_call_does_not_run(serve):
    paid = []

    async def pay(euros: int):
        paid.append(euros)

    host = await serve(adopt(pay))
    assert (await host.ask(ToolCall("pay", '{"euros": 10', "c1")))["c1"].is_error
    assert paid == []


async def test_a_failure_is_not_remembered_and_a_success_is(serve):
    outcomes = [llm.ToolError("Busy."), "paid"]

    async def pay():
        return outcomes.pop(0)

    host = await serve(adopt(pay, remember=60))
    outputs = [(await host.ask(call("pay", id)))[id] for id in "abc"]
    assert outputs == [("Busy.", True), ("paid", False), ("paid", False)]


async def test_a_handoff_survives_middleware_that_changes_its_text(start):
    async def redact(ctx, args, run):
        return (await run(args)).replace("moment", "second")

    host = LiveKit(await start(adopt(end), middleware=[redact]))
    await host.open()
    seen = await transcript(host, call("end", how="handoff with text"))
    await host.close()
    assert seen["agent"] is Billing
    assert [item["output"] for item in seen["history"] if "output" in item] == ["One second."]


async def test_a_method_is_adopted_in_its_class(serve):
    class Desk(Agent):
        booked = ()

        @function_tool
        async def book(self, ctx: RunContext, seat: int):
            self.booked += (seat,)
            return "booked"

        book = adopt(book, on_duplicate="reject")

    host = await serve(agent_type=Desk)
    await host.ask(call("book", "a", seat=1), call("book", "b", seat=2))
    assert host.agent.booked == (1,)


async def test_it_runs_behind_livekits_proxy(serve):
    plain = Gate("plain", is_open=True)
    host = await serve(
        adopt(book), plain.tool, voice_tools=lambda tools: [ToolProxyToolset(id="p", tools=tools)]
    )
    cut = json.dumps({"name": "plain", "parameters": {"seat": 1000}})[:-4]
    outputs = await host.ask(
        ToolCall("call_tool", {"name": "book", "parameters": ADA}, "a"),
        ToolCall("call_tool", {"name": "plain", "parameters": {"seat": 2}}, "b"),
        ToolCall("call_tool", cut, "c"),
    )
    assert [outputs[id].is_error for id in "abc"] == [False, False, True]
    assert plain.calls == ["b"]


async def test_one_that_needs_no_context_runs_anywhere(start):
    runtime = await start(adopt(end), adopt(book))
    results = await asyncio.gather(*(runtime.call("end", {"how": how}) for how in ENDINGS))
    failed = [how for how, result in zip(ENDINGS, results, strict=True) if result.is_error]
    assert failed == ["error", "returned error", "crash", "invalid output"]
    assert "needs the context of LiveKit" in str((await runtime.call("book", ADA)).exception)


@pytest.mark.parametrize("wrong", [Gate().tool, "book"])
def test_what_is_not_livekits_is_refused(wrong):
    with pytest.raises(TypeError, match="adopt takes a LiveKit function_tool"):
        adopt(wrong)
