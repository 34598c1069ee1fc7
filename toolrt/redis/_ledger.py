"""The calls in flight under one id of one conversation, and the requests to cancel them.

Every arrival is added, and the order of tickets decides: a call behind another worker's with the
same request is its redelivery, and a cancel is for the calls ahead of it. A call may leave only
once its worker has seen everyone behind it, so none of them misses its note.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import TYPE_CHECKING

from toolrt import NotCancellableError, Status, ToolResult
from toolrt.coordination import Claim, Verdict
from toolrt.redis._batch import Batch, Change, Reading
from toolrt.redis._format import Entry, Note
from toolrt.redis._members import Canceller, Party
from toolrt.redis._record import Record

if TYPE_CHECKING:
    from toolrt.redis._shard import Shard

_STOPPED = (Status.CANCELLED, Status.REPLACED, Status.TIMED_OUT)


class Ledger(Record[Party | Canceller]):
    def __init__(self, shard: Shard, key: str) -> None:
        super().__init__(shard, key)
        self._arriving: dict[Party | Canceller, Entry] = {}  # Until they are seated and judged.
        self._unsure: dict[Party, Entry] = {}  # Unseated, but a failed request may have added them.
        self._originals: dict[Party, Entry] = {}  # What each redelivery follows.
        self._cancellers: dict[Canceller, None] = {}
        self._ended: dict[Party, None] = {}
        self._leaving: list[Party] = []  # Those of them that the last request takes out.
        self._telling: dict[Party, int] = {}  # The `told` that the last request makes true.
        self._sharing: set[Party] = set()  # Our originals that know of a redelivery elsewhere.
        self._others: list[Entry] = []  # The other workers' entries.
        self._firsts: dict[str, Entry] = {}  # Those of them that are the first of their request.

    def arrive(self, member: Party | Canceller) -> None:
        about = ("call", member.request) if isinstance(member, Party) else ("cancel",)
        self._arriving[member] = Entry(0, "", self.shard.worker, member.serial, *about).stored()
        self.touch()

    def replied(self) -> None:
        if self._others:
            self.touch()

    def depart(self, party: Party) -> None:
        self._arriving.pop(party, None)
        self._originals.pop(party, None)
        self._ended[party] = None
        if party.lane is None or party.lane.shard is self.shard:  # Else once it has left that.
            self.touch()

    def dismiss(self, canceller: Canceller) -> None:
        self._cancellers.pop(canceller, None)
        self.withdraw(self._arriving.pop(canceller, None))
        self.withdraw(self.unseat(canceller))
        self.touch()

    def is_ours_alone(self) -> bool:
        """Whether we have a call here that Redis vouches for, and know of no other worker's."""
        held = any(isinstance(m, Party) and m.original and not m.lost for m in self.seats)
        return held and not self._firsts

    def waiting(self) -> Iterable[tuple[Claim, Entry]]:
        return [(party.claim, original) for party, original in self._originals.items()]

    def awaited(self) -> Iterable[tuple[Claim, Entry]]:
        return [(party.claim, self.seats[party]) for party in self._sharing if party in self.seats]

    def unanswered(self) -> Iterable[Party | Canceller]:
        return chain(self._arriving, (party for party in self._ended if party.lane is None))

    def failed(self) -> None:
        for member, entry in self.proposed.items():
            if isinstance(member, Party):
                self._unsure[member] = entry
            elif member not in self._arriving:
                self.withdraw(entry)
        super().failed()

    def _busy(self) -> bool:
        return bool(self._arriving or self._ended)

    def _plan(self, batch: Batch, change: Change) -> None:
        change["shared"] = True
        self.proposed = {m: entry for m, entry in self._arriving.items() if m not in self.seats}
        # Never before the lane, or a redelivery would find neither the call nor its result.
        self._leaving = [
            party
            for party in self._ended
            if party.lane is None or (party.lane in batch.positions and party.lane.frees(party))
        ]
        if leave := [self.seats[party].text for party in self._leaving if party in self.seats]:
            change["leave"] = leave
            change["leave_if"] = str(self.entries[-1].ticket if self.entries else 0)
        self._telling = self._untold()
        if self._others:
            for party in {*self._leaving, *self._telling} & self.seats.keys():
                key = self._note_key(self.seats[party])
                batch.store(change, key, self._note(party), self.shard.lease)
        for party in self._unsure.keys() & self._leaving:  # A cancel may have seen it.
            entry, result = self._unsure[party], party.claim.result
            self.withdraw(entry)
            note = Note(None if result is None else result.status).stored()
            batch.store(change, self._note_key(entry), note, self.shard.lease)
        for entry in chain(self._originals.values(), *(c.targets for c in self._cancellers)):
            self.values[self._note_key(entry)] = None

    def _absorb(self, reading: Reading, added: Mapping[Party | Canceller, Entry]) -> None:
        self._others = [entry for entry in self.entries if entry.worker != self.shard.worker]
        self._firsts = self._find_firsts() if self._others else {}
        for party, ticket in self._telling.items():
            party.told = ticket
        if reading.get("left", True):
            for party in self._leaving:
                self._ended.pop(party, None)
                self._unsure.pop(party, None)
                seat = self.unseat(party)
                # If it was withdrawn before it was judged, it may yet have been a redelivery.
                if not party.original and self._ahead(party.request, seat):
                    party.claim.follow()
        else:
            self._leaving = []
        for member in added:
            if isinstance(member, Party):
                self._unsure.pop(member, None)
            elif member.lost:
                self.dismiss(member)

    def react(self, reading: Reading) -> None:
        left, self._leaving = self._leaving, []
        for party in left:
            party.claim.released()
        super().react(reading)

    def _react(self) -> None:
        if self._originals or self._cancellers:
            self._listen()
        for member in [member for member in self._arriving if member in self.seats]:
            if self._arriving.pop(member, None) is not None:
                self._judge(member)
        if self._others:
            self._obey()
        if self._others or self._sharing:
            self._share()
        if self._arriving or self._untold() or any(party.lane is None for party in self._ended):
            self.touch()

    def _find_firsts(self) -> dict[str, Entry]:
        firsts = {
            entry.subject: entry for entry in reversed(self.entries) if entry.kind != "cancel"
        }
        return {s: entry for s, entry in firsts.items() if entry.worker != self.shard.worker}

    def _ahead(self, request: str, seat: Entry | None) -> Entry | None:
        """The other worker's call that made a request first, if that was before the seat."""
        first = self._firsts.get(request)
        return first if first and (seat is None or first.ticket < seat.ticket) else None

    def _judge(self, member: Party | Canceller) -> None:
        seat = self.seats[member]
        unreadable = self._ahead("", seat) is not None  # Only such an entry has no subject.
        if isinstance(member, Canceller):
            member.targets = [e for s in self._firsts if s and (e := self._ahead(s, seat))]
            member.certain = False
            self._cancellers[member] = None
            if unreadable:
                member.doubt()
            self._report(member)
        elif unreadable:
            member.claim.refuse(Verdict.OVERLOADED)
        elif original := self._ahead(member.request, seat):
            self._originals[member] = original
            member.claim.follow()
            if member.lane is not None:
                member.lane.depart(member)
        else:
            member.original = True
            if member.lane is None:
                member.claim.run(None)
            else:
                member.lane.consider(member)

    def _obey(self) -> None:
        """Stop our calls that another worker has asked to cancel."""
        newest = max((entry.ticket for entry in self._others if entry.kind == "cancel"), default=0)
        asked = [m for m, entry in self.seats.items() if entry.ticket < newest]
        for party in asked:
            if (
                isinstance(party, Party)
                and party.original
                and not party.claim.stop(Status.CANCELLED)
            ):
                self.refuse_stop(party, party.claim)

    def _share(self) -> None:
        """Tell our originals when their first redelivery comes, and when their last one goes."""
        sharing = {party for party in self._followed() if party.original}
        changed, self._sharing = sharing ^ self._sharing, sharing
        for party in changed:
            party.claim.share(party in sharing)

    def _listen(self) -> None:
        """Pass on what the calls that we wait for have left."""
        for party, original in list(self._originals.items()):
            for result in self._note_of(original).results:
                party.claim.relay(result)
            if party.claim.result is None and self._current(original) is None:
                party.claim.lose()
        for canceller in list(self._cancellers):
            self._report(canceller)

    def _report(self, canceller: Canceller) -> None:
        targets, canceller.targets = canceller.targets, []
        for target in targets:
            entry = self._current(target)
            if entry is None:
                status = self._note_of(target).status
                canceller.stopped |= status in _STOPPED
                if status is None:
                    canceller.doubt()
            elif entry.cancellable:
                canceller.targets.append(target)
            else:
                why = "has committed" if entry.committed else "is not CANCELLABLE"
                canceller.error = NotCancellableError(
                    f"Call {canceller.call_id!r} has started on another worker and {why}."
                )
        if not canceller.targets:
            canceller.finish()

    def _followed(self) -> dict[Party, int]:
        """Our calls that another worker has redelivered, each with the newest such ticket."""
        newest = {entry.subject: entry.ticket for entry in self._others}
        return {
            party: newest[entry.subject]
            for party, entry in self.seats.items()
            if isinstance(party, Party) and newest.get(entry.subject, 0) > entry.ticket
        }

    def _untold(self) -> dict[Party, int]:
        """Those of them in the background whose newest redelivery has not been left the reply."""
        if not self._others:
            return {}
        followed = self._followed().items()
        return {
            p: ticket for p, ticket in followed if p.claim.reply is not None and ticket > p.told
        }

    def _note(self, party: Party) -> str:
        claim = party.claim
        final = claim.result if party in self._leaving else None
        results: tuple[ToolResult, ...] = ()
        if any(entry.subject == self.seats[party].subject for entry in self._others):
            results = tuple(result for result in (claim.reply, final) if result is not None)
        return Note(None if final is None else final.status, results).stored()

    def _note_key(self, entry: Entry) -> str:
        return f"{self.key}:{entry.name}"

    def _note_of(self, entry: Entry) -> Note:
        return Note.read(self.values.get(self._note_key(entry)))

    def _current(self, entry: Entry) -> Entry | None:
        return next((other for other in self._others if other.ticket == entry.ticket), None)

    def _forget(self) -> None:
        super()._forget()
        for party in [p for p in self._ended if p not in self.seats and p not in self.proposed]:
            del self._ended[party]
            self._unsure.pop(party, None)
            party.claim.released()
