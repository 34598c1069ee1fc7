"""`assert_promises` can fail: each runtime here is broken in one way, and schedules show it."""

import asyncio
import re
from dataclasses import replace

import pytest

from tests.proof.schedules import Schedule, World
from toolrt import Runtime, Session, ToolFlag
from toolrt._engine import Engine
from toolrt._run.outcomes import Outcomes
from toolrt._run.runner import Runner
from toolrt._run.waiting import wait_out
from toolrt._schedule.scheduler import Scheduler

BREAKS = []


def caught_as(promise, text, *, by=0):
    """`by` is the seed to try first, for a break that few schedules show."""

    def register(sabotage):
        complaint = rf"Promise {promise}: .*(?:{text})"
        BREAKS.append(pytest.param(sabotage, complaint, by, id=sabotage.__name__))

    return register


def around(patch, owner, name, wrapper):
    """Replace a method with `wrapper(original, ...)`."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def misread(patch, when=lambda tool: True, *, runtime=None, **changes):
    """Make the runtime act as if it had been given other options."""

    def build(tools, **options):
        tools = [tool.replace(**changes) if when(tool) else tool for tool in tools]
        return Runtime(tools, **options | (runtime or {}))

    patch.setattr("toolrt.testing._simulate.Runtime", build)


def policy(name):
    return lambda tool: tool.on_duplicate == name


def alter_requests(patch, **changes):
    around(
        patch, Session, "call", lambda call, self, request: call(self, replace(request, **changes))
    )


def alter_sessions(patch, **changes):
    around(patch, Runtime, "session", lambda open, self, **options: open(self, **options | changes))


@caught_as(1, "raised ToolError")
def lets_an_exception_through(patch):
    async def call(original, self, request):
        result = await original(self, request)
        if isinstance(result.exception, Exception):
            raise result.exception
        return result

    around(patch, Session, "call", call)


@caught_as(1, "is not its reply")
def shuffles_a_turn(patch):
    async def call_all(original, self, calls):
        return (await original(self, calls))[::-1]

    around(patch, Session, "call_all", call_all)


@caught_as(1, "is a redelivery")
def runs_a_redelivery(patch):
    patch.setattr("toolrt._delivery.conversation.Conversation.original", lambda *args: None)


@caught_as(1, "repeats no call")
def takes_any_reused_id_for_a_redelivery(patch):
    patch.setattr("toolrt._delivery.conversation.identity", lambda text: "")


@caught_as(1, "ran 2 times")
def retries_by_itself(patch):
    async def twice(ctx, args, run):
        await run(args)
        return await run(args)

    def build(tools, middleware, **options):
        return Runtime(tools, middleware=[twice, *middleware], **options)

    patch.setattr("toolrt.testing._simulate.Runtime", build)


@caught_as(1, "received already")
def repeats_updates(patch):
    around(patch, Session, "take_updates", lambda take, self: take(self) * 2)


@caught_as(1, "0 CallFinished")
def announces_no_end(patch):
    patch.setattr("toolrt._delivery.events.Events.finished", lambda *args: None)


@caught_as(1, "had no reply until")
def keeps_a_caller_past_the_timeout(patch):
    patch.setattr(Runner, "_overdue", lambda self, call: None)


@caught_as(2, "cancelled, but its body returned")
def calls_a_finished_body_cancelled(patch):
    def returned(original, self, call, output):
        return self.stopped(call, started=True) if call.stop else original(self, call, output)

    around(patch, Outcomes, "returned", returned)


@caught_as(2, "ok, but its body raised")
def calls_a_crash_ok(patch):
    patch.setattr(Outcomes, "raised", lambda self, call, error: self.returned(call, None))


@caught_as(2, "never started, and it did")
def denies_that_a_body_started(patch):
    around(
        patch, Outcomes, "stopped", lambda stopped, self, call, started: stopped(self, call, False)
    )


@caught_as(2, "Nobody received")
def drops_missed_results(patch):
    patch.setattr(Session, "take_updates", lambda self: [])


@caught_as(2, "ahead of its reply")
def reverses_updates(patch):
    around(patch, Session, "take_updates", lambda take, self: take(self)[::-1])


@caught_as(2, "not what happened")
def claims_every_cancel(patch):
    async def cancel(original, self, call_id):
        await original(self, call_id)
        return True

    around(patch, Session, "cancel", cancel)


@caught_as(3, "nothing had the right")
def cancels_any_tool(patch):
    misread(patch, flags=ToolFlag.CANCELLABLE)


@caught_as(3, "nothing had the right")
def ignores_commit(patch):
    patch.setattr(Scheduler, "commit", lambda self, call: call.stop is None)


@caught_as(3, "nothing had the right", by=1780)
def interrupts_the_background(patch):
    around(patch, Session, "interrupt", lambda interrupt, self, background: interrupt(self, True))


@caught_as(3, "was cancelled, but nothing")
def cancels_a_task_behind_its_own_back(patch):
    def cancel(original, self, calls, force=False):
        for call in (unstoppable := original(self, calls, force)):
            call.task.cancel()
        return unstoppable

    around(patch, Engine, "cancel", cancel)


@caught_as(3, "ignored an interrupt")
def ignores_interrupts(patch):
    patch.setattr(Session, "interrupt", lambda self, background: None)


@caught_as(3, "ignored its timeout")
def ignores_timeouts(patch):
    misread(patch, timeout=None)


@caught_as(3, "during its cleanup")
def cancels_the_cleanup_too(patch):
    def stop(original, self, call):
        original(self, call)
        if call.scope is not None:
            self.loop.call_later(0.25, lambda: call.scope and call.scope.cancel())

    around(patch, Runner, "stop", stop)


@caught_as(4, "'reject'.*admitted beside")
def ignores_reject(patch):
    misread(patch, policy("reject"), on_duplicate="allow")


@caught_as(4, "'queue'.*started before")
def ignores_queue(patch):
    misread(patch, policy("queue"), on_duplicate="allow")


@caught_as(4, "ignored the newer")
def queues_in_place_of_replacing(patch):
    misread(patch, policy("replace"), on_duplicate="queue")


@caught_as(4, "'replace'.*started before")
def starts_a_replacement_during_the_cleanup(patch):
    def admit(original, self, call, *args):
        refusal = original(self, call, *args)
        if call.queued and not refusal and call.tool.on_duplicate == "replace":
            call.queued = False
            self.lift(call)
        return refusal

    around(patch, Scheduler, "admit", admit)


@caught_as(4, "'confirm'.*admitted beside")
def takes_false_for_a_confirmation(patch):
    def admit(original, self, call, *rest):
        call.confirmed = "confirm_duplicate" in call.text
        return original(self, call, *rest)

    around(patch, Scheduler, "admit", admit)


@caught_as(4, "Under")
def compares_arguments_whatever_the_key(patch):
    misread(patch, duplicate_key="args")


@caught_as(4, "was remembered")
def forgets(patch):
    misread(patch, remember=0)


@caught_as(4, "sequential")
def ignores_sequential(patch):
    misread(patch, sequential=False)


@caught_as(5, "incomplete")
def runs_incomplete_calls(patch):
    alter_requests(patch, incomplete=False)


@caught_as(5, "approved|denied")
def approves_by_itself(patch):
    alter_requests(patch, approved=True)


@caught_as(5, "not one whole object")
def completes_cut_off_json(patch):
    def call(original, self, request):
        if isinstance(text := request.arguments, str) and text.count("{") > text.count("}"):
            request = replace(request, arguments=text + "}")
        return original(self, request)

    around(patch, Session, "call", call)


@caught_as(5, "break the schema")
def does_not_validate(patch):
    misread(patch, parameters={"type": "object"})


@caught_as(6, "no duplicate within its reach")
def sees_duplicates_in_other_sessions(patch):
    misread(patch, duplicate_within="global")


@caught_as(6, "kept waiting")
def blocks_without_cause(patch):
    misread(patch, runtime={"max_concurrency": 1})


@caught_as(6, "stale")
def remembers_for_ever(patch):
    misread(patch, lambda tool: tool.remember, remember=10_000)


@caught_as(6, "another session's context")
def mixes_up_userdata(patch):
    alter_sessions(patch, userdata=World([]))


@caught_as(6, "is shown|another conversation")
def has_only_one_conversation(patch):
    alter_sessions(patch, id="s1", tenant=None)


@caught_as(6, "names .* from another conversation")
def names_a_foreign_call(patch):
    def refused(original, self, call, verdict, other_id, committed):
        lane = call.opener.engine.scheduler._lanes.get(call.lane, ())
        return original(self, call, verdict, next((c.id for c in lane), None), committed)

    around(patch, Outcomes, "refused", refused)


@caught_as(6, "there was room")
def is_overloaded_early(patch):
    alter_sessions(patch, max_in_flight=1)


@caught_as(7, "tool's max_concurrency")
def ignores_a_tools_limit(patch):
    misread(patch, max_concurrency=None)


@caught_as(7, "runtime's max_concurrency")
def ignores_its_own_limit(patch):
    misread(patch, runtime={"max_concurrency": None})


@caught_as(7, "past max_in_flight")
def admits_without_bound(patch):
    alter_sessions(patch, max_in_flight=1000)


@caught_as(7, "A close returned")
def closes_without_waiting(patch):
    async def return_at_once(*args):
        pass

    patch.setattr("toolrt._session.session.await_close", return_at_once)


@caught_as(7, "none is going to finish")
def never_finishes_closing(patch):
    async def aclose(original, self, timeout):
        await original(self, timeout)
        while True:
            await asyncio.sleep(60)

    around(patch, Runtime, "aclose", aclose)


@caught_as(7, "outlive")
def leaves_a_task(patch):
    async def start(original, self):
        await original(self)
        self.leak = asyncio.create_task(wait_out(asyncio.Future(), timeout=10**6))

    around(patch, Runtime, "start", start)


@caught_as(7, "spins")
def polls_for_the_end(patch):
    async def cancel(original, self, call_id):
        while self.in_flight():
            await asyncio.sleep(0)

    around(patch, Session, "cancel", cancel)
    patch.setattr("toolrt.testing._virtual._MAX_TICKS", 1000)


@pytest.mark.parametrize(("sabotage", "complaint", "first"), BREAKS)
def test_a_broken_runtime_is_caught(sabotage, complaint, first, monkeypatch):
    sabotage(monkeypatch)
    for seed in [first, *range(2000)]:
        if re.search(complaint, str(Schedule.numbered(seed).failure())):
            break
    else:
        pytest.fail("No schedule noticed.")
    monkeypatch.undo()
    Schedule.numbered(seed).check()
