"""Finds nested calls that wait for their own ancestors by way of other workers.

In a record, a call waits for one other: the oldest in its lane, or the original of a redelivery.
That one's worker follows the wait through its own nested calls, limits and sequential calls, to
the calls that wait in records in turn. It posts the names of all that those wait for beside its
entry, where the first call reads them. So the names travel round a cycle until a call meets its
own, and the nested calls that brought it are refused.

The search runs on a timer, and only over what has stood still. Following every change would cost
a write for each waiter each time, and a deadlock is not going anywhere.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple

from toolrt.coordination import Claim, Verdict
from toolrt.redis._format import Entry, read_waits, store_waits
from toolrt.redis._record import Errand, Record

# Searches that a wait must outlast. By then, what was posted before it began has been taken back.
_STILL_AFTER = 2
# Seconds for one search. The oldest calls go first, and in time those in a deadlock are oldest.
_MAX_SEARCH = 0.02
_NO_WAITS = store_waits(set())


class Holder(NamedTuple):
    """A call of ours that others wait for, and that waits for others."""

    record: Record[Any]
    entry: Entry
    held_up_by: Mapping[Claim, bool]


class Cycles:
    """One worker's part in the search."""

    def __init__(self) -> None:
        self._ages: Counter[tuple[Claim, str]] = Counter()  # Searches that each wait has been in.
        self._errands: Mapping[Record[Any], Errand] = {}  # Those of the last search.

    def search(self, records: Collection[Record[Any]]) -> None:
        errands: defaultdict[Record[Any], Errand] = defaultdict(Errand)
        for record, last in self._errands.items():
            for key in (key for key, waits in last.posts.items() if waits != _NO_WAITS):
                errands[record].posts[key] = _NO_WAITS  # Unless it is posted again below.

        holders = list(_holders(records))
        awaited = self._look_up({c for each in holders for c in each.held_up_by}, records, errands)
        victims: set[Claim] = set()
        for record, entry, held_up_by in holders:
            stuck = held_up_by.keys() & awaited.keys()
            victims.update(c for c in stuck if held_up_by[c] and entry.name in awaited[c])
            if names := {name for claim in stuck - victims for name in awaited[claim]}:
                errands[record].posts[_key(record, entry)] = store_waits(names)

        self._errands = errands
        for record, errand in errands.items():
            record.send(errand)
        for claim in victims:
            claim.refuse(Verdict.DEADLOCK)

    def _look_up(
        self,
        claims: set[Claim],
        records: Collection[Record[Any]],
        errands: Mapping[Record[Any], Errand],
    ) -> dict[Claim, set[str]]:
        """Name all that each of these calls waits for, if it has stood still, and ask again."""
        ages, self._ages = self._ages, Counter()
        awaited = {}
        for record in records if claims else ():
            last = self._errands.get(record) or Errand()
            for claim, other in record.waiting():
                if claim in claims:
                    age = self._ages[claim, other.name] = ages[claim, other.name] + 1
                    if age > _STILL_AFTER:
                        key = _key(record, other)
                        awaited[claim] = {other.name, *read_waits(last.reads.get(key))}
                        errands[record].reads[key] = None
        return awaited


def _holders(records: Collection[Record[Any]]) -> Iterator[Holder]:
    awaited = [(entry, claim, record) for record in records for claim, entry in record.awaited()]
    deadline = perf_counter() + _MAX_SEARCH
    for entry, claim, record in sorted(awaited, key=lambda each: each[0].serial):
        if held_up_by := claim.held_up_by():
            yield Holder(record, entry, held_up_by)
        if perf_counter() > deadline:
            return


def _key(record: Record[Any], entry: Entry) -> str:
    return f"{record.key}:waits:{entry.name}"
