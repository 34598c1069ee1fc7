"""Arrivals and endings in, orders out.

Nothing here awaits or calls user code, so each step is atomic without a lock. Decisions go to
`orders` rather than to callbacks: a callback could reach a listener, and a listener could come
back in halfway through a step.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from enum import Enum

from toolrt._call import ENDED, NEW, READY, RUNNING, WAITING, Call, Key
from toolrt._results.result import Status, ToolResult
from toolrt._schedule.memory import Memory
from toolrt._schedule.policy import Verdict, decide
from toolrt._schedule.slots import Slots
from toolrt._schedule.turn import Turn
from toolrt._schedule.waits import held_up_by


class Order(Enum):
    START = "start"  # It has become READY: spawn its task, unless it has been withdrawn since.
    STOP = "stop"  # It is RUNNING: cancel its body.
    WITHDRAWN = "withdrawn"  # It ENDED without starting: say so.


START, STOP, WITHDRAWN = Order
Refusal = tuple[Verdict, Call | None]  # With the call in the way, if there is one.


class Scheduler:
    """Tracks the calls in flight per tool name and key."""

    def __init__(self, max_in_flight: int, max_concurrency: int | None, memory: Memory) -> None:
        self.orders: deque[tuple[Order, Call]] = deque()
        self.size = 0  # Calls admitted and not ENDED.
        self._max_in_flight = max_in_flight
        self._memory = memory
        self._slots = Slots(max_concurrency)
        self._barred = 0  # Calls with a `barrier`.
        # No lane is empty, and its first call is never `queued`.
        self._lanes: dict[Key, OrderedDict[Call, None]] = {}

    def admit(self, call: Call, turn: Turn | None, room: bool) -> Refusal | None:
        """Take in a NEW call, or refuse it and change nothing.

        If it is READY on return and there are no orders, it is for the caller to start.
        `room` is false if the call's session is at its own limit.
        """
        if call.lane is not None and (holders := self._lanes.get(call.lane)) is not None:
            verdict, holder = decide(call.tool.on_duplicate, holders, call.confirmed)
            if not verdict.admits:
                return verdict, holder
            call.queued = verdict is not Verdict.RUN
        if not room or self.size >= self._max_in_flight:
            return Verdict.OVERLOADED, None
        if call.parent is not None and not self._nest(call, call.parent):
            return Verdict.DEADLOCK, None

        self.size += 1
        call.state = WAITING
        if turn is not None and (stage := turn.join(call)) is not None:
            stage.held.append(call)
            call.barrier = stage
            self._barred += 1
            call.holds += 1
        if call.lane is not None:
            if (lane := self._lanes.get(call.lane)) is None:
                lane = self._lanes[call.lane] = OrderedDict()
            if call.queued:
                self._queue(call, lane)
                return None
            lane[call] = None
        if not call.holds and (not call.limit or self._slots.acquire(call)):
            call.state = READY
            if self.orders:  # Older calls go first.
                self.orders.append((START, call))
        return None

    def recall(self, call: Call) -> ToolResult | None:
        """Give the remembered result that answers a NEW or READY call, if there is one."""
        if call.memo is None:
            return None
        if call.state is not READY and call.tool.on_duplicate == "replace":  # noqa: SIM102
            if call.lane in self._lanes:  # The last call wins, so first it stops the older one.
                return None
        result = self._memory.recall(call.memo)
        return result and replace(result, call_id=call.id, reused_from=result.call_id)

    def lift(self, call: Call) -> None:
        """Remove one of the call's holds."""
        call.holds -= 1
        if call.holds or call.state is not WAITING:
            return
        if not call.limit or self._slots.acquire(call):
            self._grant(call)

    def commit(self, call: Call) -> bool:
        """Make the call not cancellable, unless it has been asked to stop."""
        if call.stop is None:
            call.cancellable = False
        return call.stop is None

    def stop(self, call: Call, reason: Status, force: bool = False) -> bool:
        """Withdraw a call or ask its body to stop. False if it has to be left to finish."""
        if call.state is NEW or call.state is ENDED:
            return True
        if force and call.returned and not call.forced:  # Only force interrupts its middleware.
            call.stop, call.cancellable = None, False
        if call.stop is not None:
            return True
        if call.state is not RUNNING:
            call.stop = reason
            self.orders.append((WITHDRAWN, call))
            self.end(call)
        elif call.cancellable or force:
            call.stop = reason
            call.forced = not call.cancellable
            self.orders.append((STOP, call))
        return call.stop is not None

    def replied(self, call: Call) -> None:
        """Open the barriers that waited for the call's reply."""
        stages, call.stages = call.stages, ()
        for stage in stages:
            for held in stage.turn.replied(call, stage):
                held.barrier = None
                self._barred -= 1
                self.lift(held)
                if held.remote is not None:
                    held.remote.unbarred()

    def end(self, call: Call, result: ToolResult | None = None) -> None:
        """Free all that an admitted call holds. Call it once, when its body has really ended."""
        assert call.state is not ENDED, "a call ends once"
        call.state = ENDED
        self.size -= 1
        if call.memo is not None and result and result.status is Status.OK:  # noqa: SIM102
            if result.reused_from is None:  # Or repeats would keep a result alive for ever.
                self._memory.store(call.memo, replace(result), call.tool.remember, call.size)
        if call.parent is not None and call.parent.awaited:
            call.parent.awaited.discard(call)
        if call.gate is not None:
            for successor in self._slots.release(call, call.gate):
                self._grant(successor)
        if call.lane is not None:
            lane = self._lanes[call.lane]
            del lane[call]
            if not lane:
                del self._lanes[call.lane]
            elif (first := next(iter(lane))).queued:
                first.queued = False
                self.lift(first)

    def waits_for(self, call: Call, others: Collection[Call]) -> bool:
        """Whether the call might be unable to end until one of `others` has."""
        return any(each in others for each in self.held_up_by(call))

    def held_up_by(self, call: Call) -> Iterator[Call]:
        """Give the call, and every call that might have to end before it can."""
        return held_up_by(call, self._lanes, self._slots, bool(self._barred))

    def _nest(self, call: Call, parent: Call) -> bool:
        """Note that a body waits for its nested call, unless that would be a deadlock."""
        if self.waits_for(call, parent.lineage()):
            return False
        if parent.awaited is None:
            parent.awaited = set()
        parent.awaited.add(call)
        return True

    def _queue(self, call: Call, lane: OrderedDict[Call, None]) -> None:
        """Put a call behind its duplicates, and stop them if it replaces them."""
        victims = list(lane) if call.tool.on_duplicate == "replace" else []
        lane[call] = None
        call.holds += 1
        for victim in reversed(victims):  # Newest first, or withdrawing one would promote the next.
            self.stop(victim, Status.REPLACED)

    def _grant(self, call: Call) -> None:
        call.state = READY
        self.orders.append((START, call))
