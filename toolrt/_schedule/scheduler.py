"""Who runs, who waits and who stops: arrivals and endings in, orders out.

A call waits first in its lines (for its duplicates, its turn and its resources), and then for its
slots. Nothing here awaits or calls user code, so each step is atomic without a lock. Decisions go
to `orders` rather than to callbacks: a callback could reach a listener, and a listener could come
back in halfway through a step.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from enum import Enum
from typing import Any, TypeAlias

from toolrt._call import (
    BEGIN,
    END,
    ENDED,
    GRANT,
    NEW,
    RUNNING,
    WAIT,
    WAITING,
    Call,
    Limit,
    Rules,
    Turn,
)
from toolrt._results.result import Status
from toolrt._schedule.lines import READ, WRITE, Lines
from toolrt._schedule.policy import Verdict, decide
from toolrt._schedule.resources import Resources
from toolrt._schedule.slots import Slots


class Order(Enum):
    START = "start"  # It has become READY: spawn its task, unless it has been withdrawn since.
    STOP = "stop"  # It is RUNNING: cancel its body.
    WITHDRAWN = "withdrawn"  # It ENDED without starting: say so.
    OUT_OF_LINE = "out of line"  # It is held, and now waits for nothing else.


START, STOP, WITHDRAWN, OUT_OF_LINE = Order
Refusal: TypeAlias = tuple[Verdict, Call | None]  # With the call in the way, if there is one.
_RUN, _REPLACE = Verdict.RUN, Verdict.REPLACE  # Reading them off their class would show.
_Seen: TypeAlias = dict[Hashable, object]
_Neighbours: TypeAlias = Callable[[Call, _Seen], Iterable[Call]]


class Scheduler:
    """Tracks the calls in flight. One with no rules is only counted."""

    def __init__(self) -> None:
        self.orders: deque[tuple[Order, Call]] = deque()
        self.size = 0  # Calls admitted and not ENDED.
        self.turns = Lines()  # A call leaves these when it replies, and the others when it ends.
        self._keys = Lines()
        self._resources = Resources()
        self._slots = Slots()
        self._waits: dict[Call, int] = {}  # In how many lines a call is waiting.
        self._held: set[Call] = set()  # Those that wait to be let through.
        # What each body is taken to wait for: its nested calls, and those it closes or cancels.
        self._awaited: dict[Call, dict[Call, None]] = {}
        self._awaiting: dict[Call, dict[Call, None]] = {}  # The same, the other way round.

    # Arrivals

    def admit(self, call: Call, has_room: bool) -> Refusal | None:
        """Take in a NEW call, or refuse it and change nothing.

        If it is READY on return and there are no orders, it is for the caller to start.
        """
        rules, verdict = call.rules, _RUN
        if rules is not None and rules.key is not None:
            verdict, other = self._judge(call, rules)
            if verdict is not _RUN and not verdict.admits:
                return verdict, other
        if not has_room:
            return Verdict.OVERLOADED, None
        if rules is not None and not self._line_up(call, rules, verdict is not _RUN):
            return Verdict.DEADLOCK, None

        self.size += 1
        call.cancellable = call.tool._plan.cancellable
        if call.parent is not None:
            self.note_wait(call.parent, call)
        if rules is not None and self._must_wait(call, rules):
            call.state = WAIT[call.state]
            if verdict is _REPLACE:
                # Newest first, or withdrawing one would promote the next.
                for older in list(self._keys.members(rules.key, WRITE))[-2::-1]:
                    self.stop(older, Status.REPLACED)
        else:
            call.state = GRANT[call.state]
            if self.orders:  # Older calls go first.
                self.orders.append((START, call))
        return None

    def open_turn(self, turn: Turn, first: Call) -> None:
        turn._began = first.number, first.arrived

    def recall(self, call: Call, turn: Turn) -> None:
        """Make a NEW call stand for one that a turn has already run, to meet its duplicates."""
        if call.rules is not None and call.rules.key is not None:
            call.state = END[WAIT[call.state]]
            turn._latest[call.rules.key] = call

    def join_turn(self, original: Call, turn: Hashable) -> None:
        """Make the later calls of a turn wait for a call that the turn has redelivered."""
        self.turns.join(original, turn, WRITE if original.tool.sequential else READ, waits=False)

    def has_duplicate(self, call: Call) -> bool:
        return call.rules is not None and bool(self._keys.members(call.rules.key, WRITE))

    def _judge(self, call: Call, rules: Rules) -> tuple[Verdict, Call | None]:
        assert rules.key is not None
        policy = call.tool.on_duplicate
        # A duplicate of the same turn counts even if it has ended, as if all had come at once.
        earlier = None if call.turn is None else call.turn._latest.get(rules.key)
        if earlier is not None and earlier.state is ENDED:
            succeeded = earlier.latest is not None and earlier.latest.status is Status.OK
            is_retry = (earlier.id, earlier.text) == (call.id, call.text) and not succeeded
            verdict, _ = decide(policy, [earlier], rules.confirmed)
            if not verdict.admits and not is_retry:
                return verdict, earlier
        holders = () if rules.held else self._keys.members(rules.key, WRITE)
        return decide(policy, holders, rules.confirmed) if holders else (_RUN, None)

    def _line_up(self, call: Call, rules: Rules, is_queued: bool) -> bool:
        """Put a call in its lines. False, with nothing changed, if it would deadlock."""
        waits = 0
        if rules.key is not None:
            waits += self._keys.join(call, rules.key, WRITE, is_queued)
        if rules.turn is not None:
            mode = WRITE if call.tool.sequential else READ
            waits += self.turns.join(call, rules.turn, mode, waits=True)
        if rules.uses:
            waits += self._resources.join(call, rules.uses)
        if waits:
            self._waits[call] = waits
        if rules.held:
            self._held.add(call)
        if rules.limits and (waits or rules.held or call.parent is not None):
            self._slots.expect(call, rules.limits)
        if call.parent is not None and self.waits_for(call, call.parent.lineage()):
            self.turns.leave(call)
            self._free(call, rules)
            return False
        if call.turn is not None and rules.key is not None:
            call.turn._latest[rules.key] = call
        return True

    def _must_wait(self, call: Call, rules: Rules) -> bool:
        if call in self._waits or call in self._held:
            return True
        return bool(rules.limits) and not self._slots.acquire(call, rules.limits)

    # In flight

    def let_through(self, call: Call) -> None:
        """End the hold on a call."""
        if call in self._held:
            self._held.remove(call)
            self._advance(call)

    def begin(self, call: Call) -> None:
        call.state = BEGIN[call.state]

    def commit(self, call: Call) -> bool:
        """Make the call not cancellable, unless it has been asked to stop."""
        if call.stop is None:
            call.cancellable = False
        return call.stop is None

    def stop(self, call: Call, reason: Status, force: bool = False) -> bool:
        """Withdraw a call or ask its body to stop. False if it has to be left to finish."""
        if call.state is NEW or call.state is ENDED:
            return True
        if force and call.returned and call.cancellable:  # Only force interrupts its middleware.
            call.stop, call.cancellable = None, False
        if call.stop is not None:
            return True
        if call.state is not RUNNING:
            call.stop = reason
            self.orders.append((WITHDRAWN, call))
            self.end(call)
        elif call.cancellable or force:
            call.stop = reason
            self.orders.append((STOP, call))
        return call.stop is not None

    def replied(self, call: Call) -> None:
        """Let the calls through that waited for this one's reply."""
        self._count_down(self.turns.leave(call))

    def end(self, call: Call) -> None:
        """Free all that an admitted call holds. Call it once, when its body has really ended."""
        call.state = END[call.state]
        self.size -= 1
        if self._awaited:
            for waiter in list(self._awaiting.get(call, ())):
                self.end_wait(waiter, call)
            for other in list(self._awaited.get(call, ())):
                self.end_wait(call, other)
        if call.rules is not None:
            self._free(call, call.rules)

    def _free(self, call: Call, rules: Rules) -> None:
        if self._waits or self._held:
            self._waits.pop(call, None)
            self._held.discard(call)
        if rules.limits:
            for successor in self._slots.release(call, rules.limits):
                self._grant(successor)
        freed = self._keys.leave(call) if rules.key is not None else []
        if rules.uses:
            freed += self._resources.leave(call)
        if freed:
            self._count_down(freed)

    def _count_down(self, freed: list[Call]) -> None:
        for call in sorted(freed, key=lambda call: call.number) if len(freed) > 1 else freed:
            if call in self._waits:  # Else it has been withdrawn.
                self._waits[call] -= 1
                if not self._waits[call]:
                    del self._waits[call]
                    self._advance(call)

    def _advance(self, call: Call) -> None:
        assert call.rules is not None
        if not self._must_wait(call, call.rules):
            self._grant(call)
        elif call in self._held:
            self.orders.append((OUT_OF_LINE, call))

    def _grant(self, call: Call) -> None:
        call.state = GRANT[call.state]
        self.orders.append((START, call))

    # What a call waits for

    def is_in_line(self, call: Call) -> bool:
        return call in self._waits

    def is_sure_of_slots(self, call: Call) -> bool:
        return call.rules is None or self._slots.is_sure(call.rules.limits)

    def obstacle(self, call: Call) -> tuple[str, Any, Call | None] | None:
        """Say what kind of thing a call is waiting for, which one, and behind which call."""
        if call.state is not WAITING or call.rules is None:
            return None
        lines = {"duplicate": self._keys, "turn": self.turns, "resource": self._resources.lines}
        for kind, each in lines.items():
            if (wait := each.first_wait(call)) is not None:
                return kind, *wait
        if call in self._held:
            return "held", None, None
        limit: Limit
        limit, holders = next(self._slots.full(call.rules.limits))
        return "limit", limit, next(iter(holders))

    def note_wait(self, waiter: Call, call: Call) -> bool:
        """Count a body as waiting for a call. False if it was already, or there is no need."""
        if waiter.state is not RUNNING or call.state is ENDED:
            return False
        if call in self._awaited.setdefault(waiter, {}):
            return False
        self._awaited[waiter][call] = self._awaiting.setdefault(call, {})[waiter] = None
        return True

    def end_wait(self, waiter: Call, call: Call) -> None:
        for index, one, other in (self._awaited, waiter, call), (self._awaiting, call, waiter):
            if (others := index.get(one)) is not None:
                others.pop(other, None)
                if not others:
                    del index[one]

    def waits_for(self, call: Call, others: Collection[Call]) -> bool:
        """Whether the call might be unable to end until one of `others` has.

        It errs towards yes: a body is taken to await all its nested calls, and a call that needs
        one slot of a full limit is taken to wait for every holder.

        Either a long line ahead of the call or a long line behind the others would make one search
        slow. So it searches from both ends in step, and stops when either has run out.
        """
        targets = set(others)
        backwards: Iterator[Call] | None = _search(others, self._behind)
        for ahead in _search([call], self._ahead):
            if ahead in targets:
                return True
            if backwards is not None:
                if (behind := next(backwards, None)) is None:
                    return False
                if behind is call:  # This side may say too much, so the other has the last word.
                    backwards = None
        return False

    def _ahead(self, call: Call, seen: _Seen) -> Iterator[Call]:
        yield from self._awaited.get(call, ())
        yield from self._resources.borrowers(call)
        if call.rules is not None and (call.state is NEW or call.state is WAITING):
            if call.tool.on_duplicate in ("queue", "replace"):
                yield from self._keys.ahead(call, seen)
            yield from self.turns.ahead(call, seen)
            yield from self._resources.lines.ahead(call, seen)
            yield from self._slots.ahead(call.rules.limits, seen)

    def _behind(self, call: Call, seen: _Seen) -> Iterator[Call]:
        yield from self._awaiting.get(call, ())
        yield from self._resources.lenders(call)
        for lines in self._keys, self.turns, self._resources.lines:
            yield from lines.behind(call, seen)
        if call.rules is not None and call.state is not NEW and call.state is not WAITING:
            yield from self._slots.behind(call.rules.limits, seen)


def _search(start: Iterable[Call], neighbours: _Neighbours) -> Iterator[Call]:
    """Give these calls and all that can be reached from them, doing no work ahead of need."""
    found = dict.fromkeys(start)
    yield from found
    pending = deque(found)
    seen: _Seen = {}
    while pending:
        for call in neighbours(pending.popleft(), seen):
            if call not in found:
                found[call] = None
                pending.append(call)
                yield call
