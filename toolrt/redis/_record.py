"""This worker's view of one record in Redis, and of its own entries there.

Nothing here awaits. A shard takes each record that was touched through the same three steps:

    plan ─▶ (sync.lua) ─▶ absorb ─▶ react

`absorb` only takes note. `react` calls the engine, which may come back in with new calls.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from toolrt.redis._batch import Batch, Change, Reading
from toolrt.redis._format import Entry

if TYPE_CHECKING:
    from toolrt.coordination import Claim
    from toolrt.redis._shard import Shard

# As shares of the lease. A worker gives up early, so that its bodies stop before others start.
RENEW_AT = 0.25
HURRY_AT = 0.4
GIVE_UP_AT = 0.8
CHECK_EVERY = 0.1


class Member(Protocol):
    """The owner of an entry."""

    serial: int

    def stall(self) -> None:
        """Redis has kept it waiting for one more step."""

    def lose(self) -> None:
        """Its entry can no longer be relied on."""


@dataclass
class Errand:
    """Other keys, for a record to write and to read with its next request."""

    posts: dict[str, str] = field(default_factory=dict)  # They live for one lease.
    reads: dict[str, str | None] = field(default_factory=dict)  # The answer fills these in.


M = TypeVar("M", bound=Member)


class Record(ABC, Generic[M]):
    def __init__(self, shard: Shard, key: str) -> None:
        self.shard = shard
        self.key = key
        self.entries: list[Entry] = []  # As last read, oldest first.
        self.seats: dict[M, Entry] = {}  # Ours that Redis has confirmed, oldest first.
        self.proposed: dict[M, Entry] = {}  # Ours that the request in flight may add.
        self.values: dict[str, str | None] = {}  # The other keys that were read with it.
        self._serials: dict[int, M] = {}  # Of the seats.
        self._stale: set[str] = set()  # To remove, until Redis confirms that.
        self._unsaved: set[M] = set()  # Seats to write again, likewise.
        self._saving: dict[M, Entry] = {}
        self.shared = False  # Another worker had a lease here at the last reading.
        self._errand: Errand | None = None  # Until Redis has answered it.
        self._errand_sent: Errand | None = None  # With the last request.
        self.renewed = shard.loop.time()  # When the last request that succeeded was sent.
        self._due = self.renewed + shard.lease * RENEW_AT

    @property
    def idle(self) -> bool:
        return not (self.seats or self.proposed or self._stale or self._busy())

    @property
    def weight(self) -> int:
        """The bytes of results that its next request may carry."""
        return 0

    def touch(self) -> None:
        self.shard.schedule(self)

    def send(self, errand: Errand) -> None:
        self._errand = errand
        self.touch()

    def plan(self, batch: Batch) -> Change:
        change = Change(key=batch.slot(self.key))
        self.values = {}
        self._plan(batch, change)
        errand = self._errand_sent = self._errand
        if errand is not None:
            self.values |= errand.reads
            for key, value in errand.posts.items():
                batch.store(change, key, value, self.shard.lease)
        leave = set(change.get("leave", ()))  # A request whose answer was lost may have done so.
        change["keep"] = len(self.seats) > len(leave)
        for member, entry in reversed(self.seats.items()):
            if member not in self._unsaved and entry.text not in leave:
                change["anchor"] = str(entry.ticket)
                break
        if self._stale:
            change["remove"] = list(self._stale)
        if self._unsaved:
            self._saving = {member: self.seats[member] for member in self._unsaved}
            change["put"] = [(str(entry.ticket), entry.text) for entry in self._saving.values()]
        if self.proposed:
            change["add"] = [entry.text for entry in self.proposed.values()]
        if self.values:
            change["get"] = list(map(batch.slot, self.values))
        return change

    def failed(self) -> None:
        """The request had no answer, so it may or may not have been applied."""
        self.proposed = {}
        self.touch()

    def absorb(self, change: Change, reading: Reading, sent: float) -> None:
        if "remove" in change:
            self._stale.difference_update(change["remove"])
        if "values" in reading:
            for key, value in zip(self.values, reading["values"], strict=True):
                self.values[key] = value if isinstance(value, str) else None
        if (errand := self._errand_sent) is not None:
            errand.reads = {key: self.values[key] for key in errand.reads}
            if self._errand is errand:
                self._errand = None
        if not reading.get("lost"):
            self.renewed = sent
            if self._saving:
                self._unsaved -= {m for m, e in self._saving.items() if self.seats.get(m) is e}
        self._saving = {}
        self._due = sent + self.shard.lease * RENEW_AT
        self.shared = "expiry" in reading
        if self.shared:  # No message says that a worker has died.
            self._due = min(self._due, sent + reading["expiry"] / 1000)

        added = self._seat(reading["tickets"]) if "tickets" in reading else {}
        self.proposed = {}
        if "entries" in reading:  # After a retry, what was added may have been read too.
            entries = chain(self._read(reading["entries"]), added.values())
            self.entries = sorted({entry.text: entry for entry in entries}.values())
        else:
            self.entries = list(added.values())
        self._absorb(reading, added)

    def react(self, reading: Reading) -> None:
        if reading.get("lost"):
            self._lose()
        elif not self._lapsed(self.shard.loop.time()):  # The worker may have been paused.
            self._react()
        if self._stale or self._unsaved:
            self.touch()

    def check(self, now: float) -> None:
        """Renew the lease if that is due, or give it up."""
        if not self._lapsed(now) and now >= self._due:
            self.touch()

    def unseat(self, member: M) -> Entry | None:
        self._unsaved.discard(member)
        self._serials.pop(member.serial, None)
        return self.seats.pop(member, None)

    def withdraw(self, entry: Entry | None) -> None:
        """Have an entry removed, whether or not Redis has it."""
        if entry is not None:
            self._stale.add(entry.text)

    def refuse_stop(self, member: M, claim: Claim) -> None:
        """Tell the other workers that a call has to be left to finish."""
        entry = self.seats.get(member)
        if entry is not None and entry.cancellable:
            self.withdraw(entry)
            firm = entry._replace(cancellable=False, committed=claim.committed)
            self.seats[member] = firm.stored()
            self._unsaved.add(member)

    def _seat(self, tickets: list[str]) -> dict[M, Entry]:
        added = {}
        for (member, entry), ticket in zip(self.proposed.items(), tickets, strict=True):
            added[member] = self.seats[member] = Entry(int(float(ticket)), *entry[1:])
            self._serials[member.serial] = member
        return added

    def _read(self, flat: list[str]) -> Iterable[Entry]:
        ours = self.shard.worker
        known = {(entry.text, entry.ticket): entry for entry in self.entries}
        for text, score in zip(flat[::2], flat[1::2], strict=True):
            ticket = int(float(score))
            entry = known.get((text, ticket)) or Entry.read(text, ticket)
            if entry.worker == ours:
                member = self._serials.get(entry.serial)
                # A failover can bring back what was removed, and our lease would keep it alive.
                if member is None or self.seats[member].text != text:
                    self.withdraw(entry)
                    if member is None:
                        continue
            yield entry

    def _lapsed(self, now: float) -> bool:
        if now - self.renewed < self.shard.lease * GIVE_UP_AT:
            return False
        self.renewed = now
        self._forget()
        self._lose()
        return True

    def _forget(self) -> None:
        """Drop what would pile up in an outage. Entries that we gave up on go with the lease."""
        self._stale.clear()

    def _lose(self) -> None:
        # What has to run on is written again, so that it holds its key once Redis is back.
        self._unsaved.update(self.seats)
        for member in list(self.seats):
            member.lose()
        self.touch()

    @abstractmethod
    def unanswered(self) -> Iterable[Member]:
        """The members that wait for Redis, and not for another call."""

    @abstractmethod
    def waiting(self) -> Iterable[tuple[Claim, Entry]]:
        """Our calls that wait for another call here, each with that call's entry."""

    @abstractmethod
    def awaited(self) -> Iterable[tuple[Claim, Entry]]:
        """Our calls that another call may be waiting for here, each with its own entry."""

    @abstractmethod
    def _busy(self) -> bool: ...

    @abstractmethod
    def _plan(self, batch: Batch, change: Change) -> None:
        """Fill in `proposed`, the keys of `values`, and what is particular in the change."""

    @abstractmethod
    def _absorb(self, reading: Reading, added: Mapping[M, Entry]) -> None: ...

    @abstractmethod
    def _react(self) -> None: ...
