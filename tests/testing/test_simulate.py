import asyncio
import time
from functools import partial

import anyio
import pytest
from hypothesis import given, settings
from pydantic import BaseModel, field_validator

from tests.effort import cases
from toolrt import RunContext, ToolError, ToolFlag, control_tools, tool
from toolrt.testing import (
    Call,
    Cancel,
    GiveUp,
    Interrupt,
    Scenario,
    Tick,
    Wait,
    scenarios,
    simulate,
)


@tool(flags=ToolFlag.CANCELLABLE)
async def nap(seconds: float = 600) -> str:
    """Sleep."""
    await asyncio.sleep(seconds)
    return "rested"


def play(tools, *steps, **options):
    trace = simulate(Scenario(tools, steps), **options)
    trace.assert_promises()
    return trace


def made_of(execute, **options):
    return tool(name="work", description="Work.", execute=execute, **options)


def test_the_trace_has_the_runs_and_the_results():
    trace = play(
        [nap],
        Call("nap", id="a"),
        Wait(100),
        Call("nap", {"seconds": 1000}, id="b"),
        Call("nap", "{", id="c"),
        Wait(),
        Tick(3),
        GiveUp("b"),
    )
    assert [(r.call_id, r.start, r.end, r.output, r.cancel_requested) for r in trace.runs()] == [
        ("a", 0, 600, "rested", False),
        ("b", 100, 600, None, True),
    ]
    assert [result.status for result in trace.results("nap")] == ["ok", "cancelled", "invalid"]
    assert [result.call_id for result in trace.updates()] == ["b"]
    assert trace.max_overlap("nap") == 2
    assert trace.max_overlap("nap", key=lambda run: run.call_id) == 1
    with pytest.raises(ValueError, match="no tool named 'nop'"):
        trace.max_overlap("nop")


def test_bodies_that_follow_each_other_in_one_instant_do_not_overlap():
    queued = nap.replace(on_duplicate="queue")
    assert play([queued], *[Call("nap", {"seconds": 0})] * 3).max_overlap() == 1
    assert play([nap], *[Call("nap", {"seconds": 0})] * 3).max_overlap() == 3
    assert play([nap]).max_overlap() == 0


@pytest.mark.parametrize(("policy", "most"), [("allow", 3), ("queue", 1)])
def test_plain_bodies_that_never_sleep_can_overlap(policy, most):
    work = made_of(lambda args, ctx: None, on_duplicate=policy)
    assert play([work], *[Call("work")] * 3).max_overlap() == most


def test_generated_ids_do_not_change_the_timeline():
    steps = Call("nap"), Wait(601), Call("nap")
    first, second = (play([nap.replace(remember=60)], *steps).timeline for _ in range(2))
    assert first == second
    assert "call 2 is ok, reused from call 1" in first


def test_a_plain_body_may_raise_stop_iteration():
    trace = play([made_of(lambda args, ctx: next(iter([])))], Call("work"))
    assert trace.results()[0].status == "error"


def test_a_key_function_may_crash():
    keyed = nap.replace(
        on_duplicate="queue", duplicate_key=lambda args: str(1 / args["seconds"]), remember=60
    )
    trace = play([keyed], Call("nap", {"seconds": 1}), Wait(2), Call("nap", {"seconds": 0}))
    assert [result.status for result in trace.results()] == ["ok", "error"]


def raising(error):
    async def work(args, ctx):
        raise error

    return play([made_of(work)], Call("work", id="a"))


def test_a_crash_can_fail_the_test_but_a_tool_error_cannot():
    raising(ToolError("Taken.")).assert_no_crashes()
    raising(ExceptionGroup("", [ToolError("Taken.")])).assert_no_crashes()
    crash = AssertionError("sold twice")
    with pytest.raises(AssertionError, match=r"'a' \('work'\) crashed: .*sold twice") as failure:
        raising(crash).assert_no_crashes()
    assert failure.value.__cause__ is crash


def test_the_timeline_puts_each_event_between_its_steps():
    assert play([nap], Call("nap", id="a"), Wait(5), Cancel("a")).timeline.splitlines() == [
        "Scenario([nap], [",
        "    Call('nap', id='a'),",
        "    #       0 s  a starts",
        "    Wait(5),",
        "    Cancel('a'),",
        "    #       5 s  a raises CancelledError",
        "    #       5 s  a is cancelled",
        "])",
    ]


def test_an_id_cannot_break_out_of_a_comment():
    timeline = play([nap], Call("nap", id="a\nboom()\x1b")).timeline
    assert len(timeline.splitlines()) == 5
    assert "\x1b" not in timeline


async def test_it_works_inside_a_running_loop():
    assert play([nap], Call("nap")).runs()[0].end == 600


class Worker:
    async def __call__(self, args, ctx):
        await asyncio.sleep(60)


@pytest.mark.parametrize(
    "execute",
    [
        lambda args, ctx: time.sleep(60),
        lambda args, ctx: asyncio.sleep(60),
        lambda args, ctx: asyncio.to_thread(time.sleep, 60),
        lambda args, ctx: anyio.to_thread.run_sync(time.sleep, 60),
        Worker(),
        partial(Worker()),
    ],
)
def test_every_form_of_body_runs_in_virtual_time(execute):
    trace = play([made_of(execute)], Call("work"), Wait(1), Call("work"))
    assert [(run.start, run.end, run.returned) for run in trace.runs()] == [
        (0, 60, True),
        (1, 61, True),
    ]


@tool(flags=ToolFlag.CANCELLABLE, on_duplicate="replace")
def pay(ctx: RunContext) -> None:
    """Pay."""
    time.sleep(1)
    ctx.progress("checked")
    ctx.commit()
    time.sleep(1)


@settings(max_examples=cases(20, full=100))
@given(scenarios([pay], sessions=2, forced_closes=True))
def test_plain_tools_are_deterministic(scenario):
    first, second = simulate(scenario), simulate(scenario)
    first.assert_promises()
    assert first.timeline == second.timeline


@settings(max_examples=cases(25, full=100))
@given(scenarios([nap.replace(timeout=5), *control_tools]))
def test_the_control_tools_keep_the_promises(scenario):
    simulate(scenario).assert_promises()


def test_a_cancel_by_the_model_is_a_known_cause():
    steps = Call("nap", id="a"), Wait(1), Call("cancel_call", {"call_id": "a"})
    trace = play([nap, *control_tools], *steps, max_concurrency=1)
    assert trace.results("nap")[0].status == "cancelled"


def test_a_body_gets_a_context_and_the_options_reach_the_runtime():
    async def shout(ctx, args, run):
        return (await run(args)).upper()

    events = []
    work = made_of(lambda args, ctx: f"{isinstance(ctx, RunContext)} {ctx.userdata}")
    trace = play([work], Call("work"), userdata="x", middleware=[shout], listeners=[events.append])
    assert (trace.runs()[0].output, trace.results()[0].output) == ("True x", "TRUE X")
    assert [type(event).__name__ for event in events] == ["CallStarted", "CallFinished"]


def test_a_validator_may_change_what_the_schema_forbids():
    class Count(BaseModel):
        n: int

        @field_validator("n", mode="before")
        @classmethod
        def spelt(cls, value):
            return 1 if value == "one" else value

    work = made_of(lambda args, ctx: args.n, parameters=Count)
    assert play([work], Call("work", {"n": "one"})).results()[0].output == 1


async def for_ever(args, ctx):
    await asyncio.Event().wait()


def test_an_endless_body_is_a_fault_unless_it_can_be_cancelled():
    watch = made_of(for_ever, flags=ToolFlag.CANCELLABLE)
    assert play([watch], Call("work")).results()[0].status == "cancelled"
    with pytest.raises(AssertionError, match=r"Promise 1: .* never ends"):
        play([made_of(for_ever)], Call("work"))


def test_patience_counts_from_the_last_ending():
    queued = nap.replace(on_duplicate="queue", flags=ToolFlag.NONE)
    assert play([queued], *[Call("nap")] * 10, patience=601).runs()[-1].end == 6000


def test_a_spinning_body_is_a_fault(monkeypatch):
    async def spin(args, ctx):
        while True:
            await asyncio.sleep(0)

    monkeypatch.setattr("toolrt.testing._virtual._MAX_TICKS", 1000)
    with pytest.raises(AssertionError, match=r"Promise 7: .* spins"):
        play([made_of(spin)], Call("work"))


def test_a_task_that_a_body_leaves_is_not_blamed_on_the_runtime():
    async def work(args, ctx):
        ctx.userdata.append(asyncio.create_task(asyncio.sleep(10**6)))

    tasks = []
    play([made_of(work)], Call("work"), Interrupt(), userdata=tasks)
    assert tasks[0].cancelled()
