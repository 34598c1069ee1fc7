"""Concurrency limits, and fair turns when slots are short.

A call takes a slot of each of its limits at once, or none. So a saturated tool holds up no other,
and a waiting call holds nothing that a nested call might need. Tenants take turns, and each
tenant's oldest call that can run goes first.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import count
from typing import TypeAlias

from toolrt._call import Call, Limit, Scope

_Limits: TypeAlias = tuple[Limit, ...]


class _Queue:
    """One tenant's waiting calls that have the same limits, with their tickets."""

    __slots__ = ("calls", "limits", "party", "shared")

    def __init__(self, party: Scope, limits: _Limits) -> None:
        self.party = party
        self.limits = limits
        self.shared = tuple(limit for limit in limits if not limit[0][0])  # With other tenants.
        self.calls: OrderedDict[Call, int] = OrderedDict()


class Slots:
    """After every step, no queued call could run."""

    def __init__(self) -> None:
        self._holders: dict[Hashable, dict[Call, None]] = {}  # By what a limit counts.
        self._queues: dict[Scope, dict[_Limits, _Queue]] = {}
        # The queues that compete for the same shared limits, next first, each with the ticket of
        # its last turn. One that its tenant's own limit holds up drops out, until that frees.
        self._rounds: dict[_Limits, OrderedDict[_Queue, int]] = {}
        self._wanted: dict[Limit, dict[Call, None]] = {}  # By calls that wait, here or elsewhere.
        self._tickets = count()

    def expect(self, call: Call, limits: _Limits) -> None:
        """Note that a call which cannot start yet is going to need these slots."""
        for limit in limits:
            self._wanted.setdefault(limit, {})[call] = None

    def acquire(self, call: Call, limits: _Limits) -> bool:
        """Give the call its slots, or else queue it and return False."""
        if self._has_room(limits):
            self._take(call, limits)
            return True
        self.expect(call, limits)
        party = call.session.conversation.party
        queues = self._queues.setdefault(party, {})
        if (queue := queues.get(limits)) is None:
            queue = queues[limits] = _Queue(party, limits)
        queue.calls[call] = next(self._tickets)
        self._enter_round(queue)
        return False

    def release(self, call: Call, limits: _Limits) -> list[Call]:
        """Remove a call, whatever it has or wants, and give the calls that now have their slots."""
        self._forget_wish(call, limits)
        for pool, _ in limits:
            if (holders := self._holders.get(pool)) is not None:
                holders.pop(call, None)
                if not holders:
                    del self._holders[pool]
        if queues := self._queues.get(call.session.conversation.party):
            if limits in queues:
                self._dequeue(queues[limits], call)
            for queue in queues.values():
                self._enter_round(queue)
        granted = []
        while self._rounds and (party := self._whose_turn()) is not None:
            granted.append(self._serve(party))
        return granted

    def full(self, limits: _Limits) -> Iterator[tuple[Limit, dict[Call, None]]]:
        """Give those of the limits that have no slot left, with their holders."""
        for limit in limits:
            if len(holders := self._holders.get(limit[0], {})) >= limit[1]:
                yield limit, holders

    def ahead(self, limits: _Limits, seen: dict[Hashable, object]) -> Iterator[Call]:
        """Give the holders of the full limits, except of those that a search has `seen`."""
        for (pool, _), holders in self.full(limits):
            if pool not in seen:
                seen[pool] = None
                yield from holders

    def behind(self, limits: _Limits, seen: dict[Hashable, object]) -> Iterator[Call]:
        """Give the calls that want a slot that a holder of these limits has, likewise."""
        pools = {pool for pool, _ in limits if pool not in seen}
        seen.update(dict.fromkeys(pools))
        for limit, calls in self._wanted.items() if pools else ():
            if limit[0] in pools and not self._has_room((limit,)):
                yield from calls

    def is_sure(self, limits: _Limits) -> bool:
        """Whether there are slots for all the calls that want them."""
        return all(
            len(self._holders.get(limit[0], ())) + len(self._wanted.get(limit, ())) <= limit[1]
            for limit in limits
        )

    def _has_room(self, limits: _Limits) -> bool:
        for pool, size in limits:  # noqa: SIM110
            if len(self._holders.get(pool, ())) >= size:
                return False
        return True

    def _whose_turn(self) -> Scope | None:
        """Give the tenant that has waited longest for a turn, of those with a call that can run."""
        best: tuple[int, Scope] | None = None
        for shared, queues in list(self._rounds.items()):
            if self._has_room(shared):
                while queues and not self._has_room(next(iter(queues)).limits):
                    queues.popitem(last=False)
                if not queues:
                    del self._rounds[shared]
                    continue
                queue, ticket = next(iter(queues.items()))
                if best is None or ticket < best[0]:
                    best = ticket, queue.party
        return None if best is None else best[1]

    def _serve(self, party: Scope) -> Call:
        able = [queue for queue in self._queues[party].values() if self._has_room(queue.limits)]
        oldest = min(able, key=lambda queue: next(iter(queue.calls.values())))
        # A queue that could not have run keeps its place, or a busy tenant would starve it.
        for queue in able:
            self._leave_round(queue)
            self._enter_round(queue)
        call = next(iter(oldest.calls))
        self._dequeue(oldest, call)
        self._take(call, oldest.limits)
        return call

    def _take(self, call: Call, limits: _Limits) -> None:
        if self._wanted:
            self._forget_wish(call, limits)
        for pool, _ in limits:
            self._holders.setdefault(pool, {})[call] = None

    def _forget_wish(self, call: Call, limits: _Limits) -> None:
        for limit in limits if self._wanted else ():
            if (calls := self._wanted.get(limit)) is not None:
                calls.pop(call, None)
                if not calls:
                    del self._wanted[limit]

    def _dequeue(self, queue: _Queue, call: Call) -> None:
        queue.calls.pop(call, None)
        if not queue.calls:
            self._leave_round(queue)
            del self._queues[queue.party][queue.limits]
            if not self._queues[queue.party]:
                del self._queues[queue.party]

    def _enter_round(self, queue: _Queue) -> None:
        if queue.shared not in self._rounds:
            self._rounds[queue.shared] = OrderedDict()
        self._rounds[queue.shared].setdefault(queue, next(self._tickets))

    def _leave_round(self, queue: _Queue) -> None:
        if (queues := self._rounds.get(queue.shared)) is not None:
            queues.pop(queue, None)
            if not queues:
                del self._rounds[queue.shared]
