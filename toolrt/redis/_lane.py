"""The calls in flight under one tool and key, and the results that they remember.

An arrival is judged by `decide` against the entries last read, which at first are taken to be
none, and is added only if no newer one has come since. A refusal needs a fresh reading.

A `replace` is stored like any arrival. Each older call's worker sees it and either stops that
call, or marks it as not cancellable, and then the newcomer is judged again and refused.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import TYPE_CHECKING

from toolrt import Status
from toolrt.coordination import Claim, Verdict, decide
from toolrt.redis._batch import Batch, Change, Reading
from toolrt.redis._format import UNREADABLE, Entry, read_result, store_result
from toolrt.redis._members import Party
from toolrt.redis._record import Record

if TYPE_CHECKING:
    from toolrt.redis._shard import Shard

_WINDOW = 128  # Arrivals that one request may judge.
_MAX_REMEMBER = 10 * 365 * 86400  # Redis refuses an expiry that overflows.
_MAX_ID = 200  # As much of an id as a message quotes.
_WORST_HOLDER = [Entry(0, "", "", 0, UNREADABLE, cancellable=False)]


class Lane(Record[Party]):
    def __init__(self, shard: Shard, key: str) -> None:
        super().__init__(shard, key)
        # A party moves down through these, oldest first. A plain dict is slow to drain so.
        self._arriving: OrderedDict[Party, None] = OrderedDict()
        self._waiting: OrderedDict[Party, None] = OrderedDict()  # Seated, and not yet let run.
        self._ended: dict[Party, int] = {}  # With the last arrival that must still find it here.
        self._leaving: list[Party] = []
        self._window: list[Party] = []  # The arrivals that the last request read for.
        self._replacing = False  # Only `replace` needs more than the oldest entry.

    @property
    def weight(self) -> int:
        return sum(len(party.stored) for party in chain(self._ended, self._leaving))

    def arrive(self, party: Party) -> None:
        party.lane = self
        self._arriving[party] = None
        self._replacing |= party.claim.policy == "replace"
        if party.ledger.shard is self.shard:  # Else not before `consider`.
            self.touch()

    def consider(self, party: Party) -> None:
        """The party is known not to be a redelivery, so it can be judged."""
        if party in self._arriving:
            self.touch()

    def depart(self, party: Party) -> None:
        self._arriving.pop(party, None)
        self._waiting.pop(party, None)
        result = party.claim.result
        # Not a reused result, or repeats would keep one alive for ever.
        fresh = result and result.status is Status.OK and result.reused_from is None
        if result and fresh and party.memo and party in self.seats:
            party.stored = store_result(result)
        if party not in self.seats and party not in self.proposed:
            party.lane = None
        elif self._arriving and not decide(party.claim.policy, [party.claim], False)[0].admits:
            # Those that arrived while it ran are refused, however long Redis takes over them.
            self._ended[party] = next(reversed(self._arriving)).serial
        else:
            self._ended[party] = 0
        self.touch()

    def frees(self, party: Party) -> bool:
        """Whether this lane's next request takes out a party that has ended."""
        first = next(iter(self._arriving), None)
        return first is None or self._ended.get(party, 0) < first.serial

    def unanswered(self) -> Iterable[Party]:
        judged = (party for party in self._arriving if party.original)
        return chain(judged, self._ended, self._leaving)

    def waiting(self) -> Iterable[tuple[Claim, Entry]]:
        for head in self.entries[:1]:
            yield from (
                (p.claim, head) for p in self._waiting if self.seats[p].ticket > head.ticket
            )

    def awaited(self) -> Iterable[tuple[Claim, Entry]]:
        if self.entries and (self.shared or self._waiting):
            for party, entry in islice(self.seats.items(), 1):
                if entry.ticket == self.entries[0].ticket:
                    yield party.claim, entry

    def failed(self) -> None:
        for entry in self.proposed.values():
            self.withdraw(entry)
        super().failed()

    def _busy(self) -> bool:
        return bool(self._arriving or self._ended or self._leaving)

    def _plan(self, batch: Batch, change: Change) -> None:
        if not self._replacing:
            change["limit"] = 1
        for party in [party for party in self._ended if self.frees(party)]:
            del self._ended[party]
            self._leaving.append(party)
            self.withdraw(self.unseat(party))
        if self._leaving:
            self._remember(batch, change)

        self._window = []
        for party in islice(self._arriving, _WINDOW):
            if not self._may_join(party) or not (party.original or party.ledger in batch.positions):
                break
            self._window.append(party)
        for party in chain(self._window, islice(self._waiting, None if self._replacing else 1)):
            if party.memo is not None:
                self.values[party.memo] = None
        if self._window:
            self._propose(batch, change)

    def _remember(self, batch: Batch, change: Change) -> None:
        now = self.shard.loop.time()
        for memo, party in {p.memo: p for p in self._leaving if p.memo and p.stored}.items():
            life = min(party.claim.remember, _MAX_REMEMBER) - (now - party.ended)
            if life > 0:
                batch.store(change, memo, party.stored, life)

    def _propose(self, batch: Batch, change: Change) -> None:
        """Add the leading arrivals that would be admitted, on the conditions that this assumes."""
        holders = [entry for entry in self._holders() if entry.text not in self._stale]
        version = str(holders[-1].ticket if holders else 0)
        for party in self._window:
            claim = party.claim
            verdict, _ = decide(claim.policy, holders, claim.confirmed)
            if not verdict.admits:
                break
            if not decide(claim.policy, _WORST_HOLDER, claim.confirmed)[0].admits:
                change["add_if"] = version
            if party.memo is not None and verdict is not Verdict.REPLACE:
                change.setdefault("absent", []).append(list(self.values).index(party.memo) + 1)
            if not party.original:
                change.setdefault("alone", []).append(batch.positions[party.ledger])
            about = party.conversation, claim.call_id[:_MAX_ID], claim.cancellable
            entry = Entry(0, "", self.shard.worker, party.serial, claim.policy, *about).stored()
            self.proposed[party] = entry
            holders.append(entry)

    def _absorb(self, reading: Reading, added: Mapping[Party, Entry]) -> None:
        for party in self._leaving:
            party.lane, party.stored = None, ""
            party.ledger.touch()
        self._leaving = []
        for party in added:
            if party in self._arriving:
                del self._arriving[party]
                self._waiting[party] = None

    def _react(self) -> None:
        if self._stale:  # We read a leftover of our own, which may hide the holder behind it.
            return
        if self._replacing:
            self._make_way()
        if self._arriving:
            self._turn_away()
        if self._waiting:
            self._advance()
        first = next(iter(self._arriving), None)
        if first is not None and first.original and self._may_join(first):
            self.touch()
        if any(map(self.frees, self._ended)):
            self.touch()

    def _make_way(self) -> None:
        newest = max((entry.ticket for entry in self.entries if entry.kind == "replace"), default=0)
        for party, entry in list(self.seats.items()):
            if entry.ticket < newest and not party.claim.stop(Status.REPLACED):
                self.refuse_stop(party, party.claim)

    def _turn_away(self) -> None:
        """Answer the arrivals that this reading refuses, or has a remembered result for."""
        holders = self._holders()
        first = True  # Behind one that will be admitted, the holders are not known yet.
        for party in self._window:
            if party not in self._arriving:
                continue
            if not party.original:
                return
            claim = party.claim
            verdict, holder = decide(claim.policy, holders, claim.confirmed)
            # The last call wins, so a `replace` stops the older ones before it takes a result.
            contested = claim.policy == "replace" and (holders or not first)
            if not contested and self._reuse(party):
                continue
            if verdict.admits:
                first = False
            elif first:
                self._refuse(party, verdict, holder)

    def _advance(self) -> None:
        """Let run the seated calls that nothing is ahead of."""
        holders = self._holders()
        while party := next(iter(self._waiting), None):
            claim, ticket = party.claim, self.seats[party].ticket
            ahead = [entry for entry in holders if entry.ticket < ticket]
            verdict, holder = decide(claim.policy, ahead, claim.confirmed)
            if not verdict.admits:
                self._refuse(party, verdict, holder)
            elif verdict is not Verdict.RUN:
                return
            elif claim.policy == "replace" and claim.cancellable and self._arriving:
                return  # In a burst, those between never start.
            elif party.memo is not None and party.memo not in self.values:
                self.touch()
                return
            elif not self._reuse(party):
                claim.run(None if claim.key is None else ticket)
            self._waiting.pop(party, None)

    def _holders(self) -> list[Entry]:
        """The entries, with what only this worker knows: which of its calls have committed."""
        if not self._replacing:
            return self.entries
        firm = {e.ticket: p.claim for p, e in self.seats.items() if not p.claim.cancellable}
        return [
            entry._replace(cancellable=False, committed=firm[entry.ticket].committed)
            if entry.ticket in firm
            else entry
            for entry in self.entries
        ]

    def _reuse(self, party: Party) -> bool:
        stored = None if party.memo is None else self.values.get(party.memo)
        if stored is None:
            return False
        if (remembered := read_result(stored)) is None:  # It has run, so it must not run again.
            party.claim.refuse(Verdict.OVERLOADED)
        else:
            party.claim.reuse(remembered)
        return True

    @staticmethod
    def _may_join(party: Party) -> bool:
        # If a call kept its place in a queue while it waited for a sequential call, two workers'
        # turns could each wait for the other's.
        return not (party.claim.policy == "queue" and party.claim.barred)

    @staticmethod
    def _refuse(party: Party, verdict: Verdict, holder: Entry | None) -> None:
        assert holder is not None
        own = holder.subject == party.conversation
        party.claim.refuse(verdict, holder.call_id if own else None, holder.committed)
