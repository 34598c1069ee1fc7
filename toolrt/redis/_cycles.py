"""Finds nested `queue` calls that wait for their own ancestors by way of other workers.

A nested call waits for its lane's holder, and for all that the holder waits for. Its ancestors
store that beside their own entries, where the calls queued behind them read it in turn. So the
names travel round a cycle, a step for each renewal, until a call meets its own ancestor's.

Only a lane that has stood still is searched. Following every change of holder would cost a write
for each waiter each time, and a deadlock is not going anywhere.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from toolrt.coordination import Verdict
from toolrt.redis._format import Entry, read_waits, store_waits
from toolrt.redis._members import Party
from toolrt.redis._record import RENEW_AT, Batch, Change

if TYPE_CHECKING:
    from toolrt.redis._lane import Lane

_SEARCH_EVERY = 0.8 * RENEW_AT  # Of the lease, so that each renewal finds a search due.


class Cycles:
    """One lane's part in the search."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._nested: dict[Party, None] = {}
        self._stuck: set[Party] = set()  # Those of them whose ancestors have been told of a wait.
        # This lane's holder, and the names of the calls that each of its descendants waits for.
        self._holders: dict[Party, dict[Party, set[str]]] = {}
        self._head = 0  # The ticket of the oldest entry.
        self._due = 0.0

    def arrive(self, party: Party) -> None:
        self._nested[party] = None

    def depart(self, party: Party) -> None:
        self._holders.pop(party, None)
        self._nested.pop(party, None)
        if party in self._stuck:
            self._stuck.remove(party)
            self._pass_up(party, set())

    def plan(self, batch: Batch, change: Change) -> None:
        lane = self._lane
        for holder, descendants in self._holders.items():
            key = batch.slot(self._key(lane.seats[holder]))
            waits = store_waits(set().union(*descendants.values()))
            change.setdefault("set", []).append((key, waits, round(lane.shard.lease * 1000)))
        if self._nested and lane.entries:
            lane.values[self._key(lane.entries[0])] = None

    def react(self, head: Entry) -> None:
        shard = self._lane.shard
        now = shard.loop.time()
        if head.ticket != self._head:
            self._head = head.ticket
            while self._stuck:
                self._pass_up(self._stuck.pop(), set())
        elif now >= self._due:
            self._search(head)
        else:
            return
        self._due = now + shard.lease * _SEARCH_EVERY

    def _search(self, head: Entry) -> None:
        lane = self._lane
        waits = {head.name, *read_waits(lane.values.get(self._key(head)))}
        for party in list(self._nested):
            seat = lane.seats.get(party)
            if party not in self._nested or seat is None or seat.ticket <= head.ticket:
                continue
            if any(held.seats[ancestor].name in waits for ancestor, held in _holding(party)):
                party.claim.refuse(Verdict.DEADLOCK)
            else:
                self._stuck.add(party)
                self._pass_up(party, waits)

    @staticmethod
    def _pass_up(party: Party, waits: set[str]) -> None:
        for ancestor, held in _holding(party):
            descendants = held.watch_cycles()._holders.setdefault(ancestor, {})
            if descendants.pop(party, None) != waits:
                held.touch()
            if waits:
                descendants[party] = waits

    def _key(self, holder: Entry) -> str:
        return f"{self._lane.key}:waits:{holder.name}"


def _holding(party: Party) -> list[tuple[Party, Lane]]:
    """The call's ancestors that still hold a queue, each with its lane."""
    return [(each, each.lane) for each in party.ancestors if each.lane and not each.claim.result]
