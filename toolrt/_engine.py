"""Joins the scheduler, the runner and the delivery of results. A valid call passes through:

enter      The scheduler takes it in, and it is started if nothing is in its way.
carry_out  Otherwise the scheduler orders its start later, as it does each stop.
end        Its body is over, so the scheduler frees what it held.
conclude   Its final result is published. A refused call comes straight here.
answer     That result, like each update before it, reaches a caller or the mailbox.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING

from toolrt import _log
from toolrt._call import READY, Call
from toolrt._catalog.mount import Mounts
from toolrt._delivery.events import Events
from toolrt._delivery.stats import Tally
from toolrt._results.result import Status, ToolResult
from toolrt._run.outcomes import Outcomes, about
from toolrt._run.runner import Runner
from toolrt._schedule.memory import Memory
from toolrt._schedule.scheduler import START, STOP, WITHDRAWN, Refusal, Scheduler

if TYPE_CHECKING:
    from toolrt._delivery.conversation import Conversation
    from toolrt._remote.remote import Remote
    from toolrt._schedule.turn import Turn
    from toolrt._session.opener import Opener
    from toolrt._settings import Settings


class Engine:
    """The state that all of a runtime's sessions share."""

    def __init__(self, settings: Settings) -> None:
        memory = Memory(self._now, settings.max_remembered, settings.max_remembered_size)
        self.settings = settings
        self.scheduler = Scheduler(settings.max_in_flight, settings.max_concurrency, memory)
        self.runner = Runner(self, settings.middleware, settings.timeout, settings.cancel_grace)
        self.outcomes = Outcomes(settings.messages, settings.max_content_chars)
        self.events = Events(self.runner)
        self.mounts = Mounts(self.runner)
        self.tally = Tally()
        self.remote: Remote | None = None
        self.accepting = False  # Started, and not closing.
        self.openers: dict[Opener, None] = {}  # From their opening until they have drained.
        self.conversations: dict[tuple[str | None, str | None], Conversation] = {}
        self._carrying_out = False

    def calls(self) -> list[Call]:
        return [call for conversation in self.conversations.values() for call in conversation.calls]

    def enter(self, call: Call, turn: Turn | None, may_be_eager: bool) -> bool:
        """Put a valid call in flight, or else refuse it and give False."""
        opener = call.opener
        room = len(opener.conversation.calls) < opener.max_in_flight
        if self.events.swamped and self.events.is_behind(opener):
            room = False
        if (refusal := self.scheduler.admit(call, turn, room)) is not None:
            self.refuse(call, refusal)
            return False
        opener.conversation.add(call)
        opener.busy += 1
        if call.state is READY and not self.scheduler.orders:
            self.runner.start(call, may_be_eager)
        return True

    def refuse(self, call: Call, refusal: Refusal) -> None:
        verdict, other = refusal
        # A message reveals no other conversation's ids.
        own = other is not None and other.opener.conversation is call.opener.conversation
        other_id = other.id if other is not None and own else None
        committed = other is not None and other.tool._plan.cancellable
        self.conclude(call, self.outcomes.refused(call, verdict, other_id, committed))

    def carry_out(self) -> None:
        """Do what the scheduler has decided. Follows every step that may have given orders."""
        if self._carrying_out:  # A listener has come back in. The loop below will get to it.
            return
        self._carrying_out = True
        orders = self.scheduler.orders
        try:
            while orders:
                order, call = orders.popleft()
                if order is STOP:
                    self.runner.stop(call)
                elif order is WITHDRAWN:
                    self.conclude(call, self.outcomes.stopped(call, started=False))
                elif order is START and call.state is READY:
                    # The call that it waited behind may have left the answer.
                    if (result := self.scheduler.recall(call)) is None:
                        self.runner.start(call, may_be_eager=False)
                    else:
                        self.scheduler.end(call)
                        self.conclude(call, result)
        finally:
            self._carrying_out = False

    def cancel(self, calls: Iterable[Call], force: bool = False) -> list[Call]:
        """Stop those of the calls that can be stopped, and give the others."""
        unstoppable = [
            c for c in list(calls) if not self.scheduler.stop(c, Status.CANCELLED, force)
        ]
        self.carry_out()
        return unstoppable

    def end(self, call: Call, result: ToolResult) -> None:
        """Take an admitted call's final result."""
        self.scheduler.end(call, result)
        if call.latest is not None and call.latest.final:
            _log.warning("abandoned call ended", None, status=result.status.value, **about(call))
            if call.remote is not None:
                call.remote.release(result)
        else:
            self.conclude(call, result)
        if self.scheduler.orders:
            self.carry_out()

    def conclude(self, call: Call, result: ToolResult) -> None:
        """Publish a call's final result, refusals included."""
        if (claim := call.remote) is not None and claim.release(result):
            return  # Other workers must hear first. The claim comes back here when they have.
        opener = call.opener
        was_in_flight = opener.conversation.remove(call)
        self.answer(call, result)
        self.tally.count(result)
        call.context = call.parent = None
        if call.finishers is not None:
            for finish in call.finishers:
                try:
                    finish(result)
                except BaseException as error:
                    _log.error("instrument failed", error, **about(call))
        if self.events.listeners or opener.listeners:
            self.events.finished(call, result)
        if was_in_flight:
            opener.release()

    def answer(self, call: Call, result: ToolResult) -> None:
        """Give the call a result: its reply if it has none, else an update."""
        if call.reply is None:
            call.reply = call.latest = result
            if call.stages:
                self.scheduler.replied(call)
            if call.remote is not None and not result.final:
                call.remote.replied(result)
        else:
            call.opener.conversation.mailbox.supersede(call, result)
        if not call.claims:
            call.opener.conversation.mailbox.post(call)
        if call.waiters is not None:
            waiters, call.waiters = call.waiters, None
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    @staticmethod
    def _now() -> float:
        return asyncio.get_running_loop().time()
