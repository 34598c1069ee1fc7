"""Concurrency limits: one for each tool, and one for the runtime.

A call takes both slots at once or neither, so a saturated tool holds up no other, and a waiting
call holds nothing that a nested call might need. The oldest call that can run goes first.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator

from toolrt._call import Call


class Gate:
    """One tool's slots and queues. It exists only while some call is in it."""

    __slots__ = ("exempt", "holders", "offered", "waiting")

    def __init__(self) -> None:
        self.holders: set[Call] = set()
        # Calls with their tickets. Ordered, because a plain dict is slow to drain from the front.
        self.waiting: OrderedDict[Call, int] = OrderedDict()
        self.exempt: OrderedDict[Call, int] = OrderedDict()  # These need no runtime-wide slot.
        self.offered = False  # It has an entry in `Slots._offers`.

    def fits(self, call: Call) -> bool:
        return len(self.holders) < call.limit

    def head(self, queue: OrderedDict[Call, int]) -> tuple[int, Call] | None:
        """Give the first in a queue, with its ticket, if the tool has room for it."""
        for call, ticket in queue.items():
            return (ticket, call) if self.fits(call) else None
        return None


class Slots:
    """After every step, no call at the head of a queue could run."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._holders: set[Call] = set()  # Of runtime-wide slots.
        self._gates: dict[str, Gate] = {}
        self._tickets = itertools.count()
        # A heap of the gates whose head lacks only a runtime-wide slot. An entry may be stale,
        # but then its ticket is too low, so the gate is looked at no later than it should be.
        self._offers: list[tuple[int, Gate]] = []

    @property
    def full(self) -> bool:
        return self._limit is not None and len(self._holders) >= self._limit

    def acquire(self, call: Call) -> bool:
        """Give the call its slots, or else queue it and return False."""
        gate = self._gates.get(name := _gate_name(call))
        if gate is None:
            gate = self._gates[name] = Gate()
        call.gate = gate
        queue = gate.exempt if call.exempt else gate.waiting
        if not queue and gate.fits(call) and (call.exempt or not self.full):
            self._take(gate, call)
            return True
        queue[call] = next(self._tickets)
        self._offer(gate)
        return False

    def release(self, call: Call, gate: Gate) -> list[Call]:
        """Remove a call, holding or waiting, and give the calls that now have their slots."""
        call.gate = None
        gate.holders.discard(call)
        self._holders.discard(call)
        gate.waiting.pop(call, None)
        gate.exempt.pop(call, None)
        granted = []
        while (successor := self._next(gate)) is not None:
            granted.append(successor)
        if not (gate.holders or gate.waiting or gate.exempt):
            del self._gates[_gate_name(call)]
            if gate.offered:
                self._offers = [offer for offer in self._offers if offer[1] is not gate]
                heapq.heapify(self._offers)
        return granted

    def blockers(self, call: Call) -> Iterator[Call]:
        """The calls whose slots this one has to wait for."""
        gate = self._gates.get(_gate_name(call)) if call.limit else None
        if gate is not None and not gate.fits(call):
            yield from gate.holders
        if not call.exempt and self.full:
            yield from self._holders

    def _next(self, changed: Gate) -> Call | None:
        """Grant slots to the oldest call that can run, after a change to one gate."""
        self._offer(changed)
        exempt = changed.head(changed.exempt) if changed.exempt else None
        while self._offers and not self.full:
            ticket, gate = self._offers[0]
            if exempt is not None and exempt[0] < ticket:
                break
            heapq.heappop(self._offers)
            gate.offered = False
            head = gate.head(gate.waiting)
            if head is not None and head[0] == ticket:
                del gate.waiting[head[1]]
                self._take(gate, head[1])
                self._offer(gate)
                return head[1]
            self._offer(gate)
        if exempt is None:
            return None
        del changed.exempt[exempt[1]]
        self._take(changed, exempt[1])
        return exempt[1]

    def _offer(self, gate: Gate) -> None:
        if gate.waiting and not gate.offered and (head := gate.head(gate.waiting)) is not None:
            gate.offered = True
            heapq.heappush(self._offers, (head[0], gate))

    def _take(self, gate: Gate, call: Call) -> None:
        gate.holders.add(call)
        if not call.exempt:
            self._holders.add(call)


def _gate_name(call: Call) -> str:
    """Calls with no limit of their own share a gate, so they never count against a namesake's."""
    return "" if call.limit == math.inf else call.name
