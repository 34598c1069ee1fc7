"""A call as its coordinator sees it.

A coordinated call is admitted as WAITING with one hold and no lane. The coordinator applies the
policy, and lifts the hold.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from toolrt import _log
from toolrt._arguments import identity
from toolrt._call import ENDED, RUNNING, WAITING, Call, Key
from toolrt._names import portable_name
from toolrt._results.result import Status, ToolResult
from toolrt._run.outcomes import about
from toolrt.coordination import Claim, Verdict, decide

_WAITS = (Verdict.WAIT, Verdict.REPLACE)


class CallClaim:
    """A `toolrt.coordination.Claim`, which says what each public member means."""

    changed: Callable[[], None]

    def __init__(
        self,
        call: Call,
        key: Key | None,
        memo: Key | None,
        newest: dict[Key, CallClaim],
    ) -> None:
        self.tenant, self.session_id = call.opener.conversation.key
        self.call_id = call.id
        self.request = f"{portable_name(call.name)} {identity(call.text)}"
        self.policy: str = call.tool.on_duplicate
        self.confirmed = call.confirmed
        self.key = key
        self.memo = memo
        self.remember = call.tool.remember
        self.reply: ToolResult | None = None
        self.result: ToolResult | None = None
        self.fence: int | None = None
        self.following = False
        self._call = call
        self._engine = call.opener.engine
        self._granted = False  # The coordinator has let it run.
        self._released = False  # Its result has been let through to its caller.
        self._shared = False  # A redelivery on another worker waits for it.
        self._spared = False  # It would have been cancelled, had it not been shared.
        # This worker's claims on one key are chained, oldest first, to find deadlocks.
        self._newest = newest
        self._before: CallClaim | None = None
        self._after: CallClaim | None = None
        if key is not None:
            self._before = newest.get(key)
            newest[key] = self
            if self._before is not None:
                self._before._after = self

    # For the coordinator

    @property
    def cancellable(self) -> bool:
        return self._call.cancellable

    @property
    def committed(self) -> bool:
        return self._call.tool._plan.cancellable and not self._call.cancellable

    @property
    def barred(self) -> bool:
        return self._call.barrier is not None

    def ancestors(self) -> list[CallClaim]:
        parent = self._call.parent
        return [call.remote for call in parent.lineage() if call.remote] if parent else []

    def held_up_by(self) -> dict[Claim, bool]:
        calls = set(self._engine.scheduler.held_up_by(self._call))
        return {
            call.remote: call.parent in calls
            for call in calls
            if call.state is WAITING and call.remote is not None and not call.remote._granted
        }

    def run(self, fence: int | None) -> None:
        if self._call.state is WAITING and not self._granted:
            self._granted = True
            self.fence = fence
            # It may yet wait for a limit or a barrier, behind a call that leaves the answer.
            self._call.memo = self.memo
            self._engine.scheduler.lift(self._call)
            self._engine.carry_out()

    def refuse(
        self, verdict: Verdict, other_id: str | None = None, committed: bool = False
    ) -> None:
        self._end(self._engine.outcomes.refused(self._call, verdict, other_id, committed))

    def reuse(self, remembered: ToolResult) -> None:
        self._call.memo = self.memo
        own = self._engine.scheduler.recall(self._call)  # Its output has not been through JSON.
        if own is None or (own.reused_from, own.content) != (
            remembered.call_id,
            remembered.content,
        ):
            own = replace(
                remembered, call_id=self.call_id, reused_from=remembered.call_id, first=True
            )
        self._end(own)

    def follow(self) -> None:
        self.following = True
        if self.result is not None and self._call.stop is not None:
            self.result = self._unknown()
        self.unlink()

    def relay(self, result: ToolResult) -> None:
        if result.final:
            self._end(replace(result, first=True, parent=None))
        elif self._call.state is WAITING and self._call.reply is None:
            self._engine.answer(self._call, replace(result, parent=None))
            self._engine.carry_out()

    def share(self, shared: bool) -> None:
        self._shared = shared
        if self._spared and not shared:
            self._spared = False
            call = self._call
            is_open = any(opener.accepting for opener in (call.opener, *(call.sharers or ())))
            if call.cancellable and not (call.wanted and is_open):
                self.stop(Status.CANCELLED)

    def stop(self, reason: Status) -> bool:
        stopping = self._engine.scheduler.stop(self._call, reason)
        self._engine.carry_out()
        return stopping

    def lose(self) -> None:
        if self._call.state is RUNNING:
            stopping = self.stop(Status.CANCELLED)
            _log.error("call lost its lease", None, cancelled=stopping, **about(self._call))
        elif self.following:
            self._end(self._unknown())
        else:
            self.refuse(Verdict.OVERLOADED)

    def released(self) -> None:
        if self.result is not None and not self._released:
            self._released = True
            if not self._call.concluded:
                self._engine.conclude(self._call, self.result)
                self._engine.carry_out()

    # For the engine

    def spare(self) -> bool:
        """Nobody here wants the call any more. True if it is to run on for another worker."""
        self._spared = self._shared and self._engine.accepting
        return self._spared

    def unbarred(self) -> None:
        if self.result is None:
            self.changed()

    def replied(self, result: ToolResult) -> None:
        """Note a reply that is not final."""
        self.reply = result
        self.changed()

    def release(self, result: ToolResult) -> bool:
        """Note the call's final result. True holds it back, until `released` concludes again."""
        call = self._call
        if self._released or call.state is not ENDED:  # An abandoned body keeps its key.
            return False
        if self.result is not None:  # A forced close will wait no longer, and the truth is here.
            self.released()
            return True
        self.result = self._unknown() if self.following and call.stop is not None else result
        self.unlink()
        self.changed()
        return True

    def blockers(self) -> Iterator[Call]:
        """The call on this worker that this one waits for. That one names the next."""
        if not self._granted and self._before is not None and self._verdict() in _WAITS:
            yield self._before._call

    def would_deadlock(self) -> bool:
        call = self._call
        if call.parent is None or self._before is None:
            return False
        return self._engine.scheduler.waits_for(call, call.parent.lineage())

    def unlink(self) -> None:
        before, after = self._before, self._after
        self._before = self._after = None
        if before is not None:
            before._after = after
        if after is not None:
            after._before = before
        elif self.key is not None and self._newest.get(self.key) is self:
            if before is None:
                del self._newest[self.key]
            else:
                self._newest[self.key] = before

    def _verdict(self) -> Verdict:
        assert self._before is not None
        return decide(self.policy, [self._before], self.confirmed)[0]

    def _unknown(self) -> ToolResult:
        """For a redelivery that has lost sight of its original, which may well have run."""
        return self._engine.outcomes.say(self._call, Status.CANCELLED, "outcome_unknown")

    def _end(self, result: ToolResult) -> None:
        if self._call.state not in (RUNNING, ENDED):
            self._engine.end(self._call, result)
