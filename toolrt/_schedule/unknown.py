"""Calls that may or may not have taken effect, and what becomes of their repeats."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice

from toolrt import _log
from toolrt._call import Key, Scope
from toolrt._shedding import to_shed

# For this long, the same id, name and arguments are taken to be a replay of the same call.
REPLAY_SECONDS = 600.0
# A tool that is down can leave thousands of equal unknown calls. The newest speak for the rest.
MAX_ALIKE = 16


@dataclass(slots=True)
class CallRecord:
    """What may be stored about a call. Its arguments appear only as digests.

    Attributes:
        conversation: `(tenant, session_id)`. A private one has a third item, of its own.
        request: A digest of the name and the arguments as sent.
        arguments: A digest of the validated arguments.
        equal: Calls with the same one are equal, and share a remembered result.
        policy: The tool's `on_duplicate`.
        confirmed: It came with `confirm_duplicate: true`.
        parent: The id of the call in this conversation whose body made it.
    """

    conversation: Scope
    call_id: str
    name: str
    request: str
    arguments: str
    equal: Key
    policy: str
    confirmed: bool
    read_only: bool
    idempotent: bool
    remember: float
    idempotency_key: str
    parent: str | None

    @property
    def id(self) -> str:
        return self.call_id


@dataclass(frozen=True, slots=True)
class UnknownCall:
    """A call that may or may not have taken effect. Find out, and tell `Runtime.resolve`."""

    tenant: str | None
    session_id: str | None
    call_id: str
    name: str
    started_at: datetime
    idempotency_key: str


@dataclass(slots=True)
class Unresolved:
    """An unknown call.

    Attributes:
        started_at: Seconds since the epoch.
        since: When it became unknown, by the clock that `meet_unknown` is given.
        told: When each conversation first received that outcome, by the clock of `turn_began`.
    """

    record: CallRecord
    started_at: float
    since: float
    told: dict[Scope, float] = field(default_factory=dict)

    def expiry(self, retention: float) -> float:
        return self.since + max(retention, self.record.remember)

    def entry(self) -> UnknownCall:
        record = self.record
        tenant, session_id = record.conversation[:2]
        started_at = datetime.fromtimestamp(self.started_at, UTC)
        return UnknownCall(
            tenant, session_id, record.call_id, record.name, started_at, record.idempotency_key
        )


def meet_unknown(
    new: CallRecord, unknown: Collection[Unresolved], now: float, turn_began: float
) -> tuple[Unresolved, bool] | None:
    """Find the unknown call that a new one repeats, in one process or across many.

    With True, the new call runs under the old one's idempotency key, and an `ok` settles both.
    With False, it is answered `unknown`. None means that it is a call like any other.
    """
    equal = [old for old in unknown if old.record.equal == new.equal]
    if equal and new.idempotent:
        return equal[0], True
    sent = new.conversation, new.call_id, new.request
    for old in unknown:
        is_replay = sent == (old.record.conversation, old.record.call_id, old.record.request)
        if is_replay and now < old.since + REPLAY_SECONDS:
            return old, False
    for old in equal:
        if now < old.since + new.remember:
            return old, False
        # Once the model has been told, a repeat is its own decision.
        was_told = new.conversation in old.told and old.told[new.conversation] <= turn_began
        if new.policy != "allow" and not was_told and not new.confirmed:
            return old, False
    return None


class UnknownCalls:
    """The unresolved calls of a runtime that has no coordinator.

    `on_drop` hears of each that is resolved, expires or is dropped. Past `max_calls`, those of the
    largest tenant are dropped, but never one with `remember`, whose number is bounded already.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        retention: float,
        max_calls: int,
        on_drop: Callable[[CallRecord], None],
    ) -> None:
        self.names: Counter[str] = Counter()  # Calls to other tools need not look here.
        self._clock = clock
        self._retention = retention
        self._max_calls = max_calls
        self._on_drop = on_drop
        self._calls: dict[str, Unresolved] = {}  # By idempotency key, oldest first.
        self._index: dict[Hashable, dict[str, Unresolved]] = {}
        # The call that each `unknown` result is about, by conversation and call id.
        self._notices: dict[tuple[Scope, str], Unresolved] = {}
        self._until_sweep = 1

    def add(self, record: CallRecord, started_at: float) -> None:
        self.remove(record.idempotency_key)  # A rerun that was cut short again takes its place.
        call = self._calls[record.idempotency_key] = Unresolved(record, started_at, self._clock())
        self.names[record.name] += 1
        for key in _index_keys(record):
            self._index.setdefault(key, {})[record.idempotency_key] = call
        self._notice(record, call)

    def meet(self, new: CallRecord, turn_began: float) -> tuple[Unresolved, bool] | None:
        """As `meet_unknown`."""
        alike: dict[str, Unresolved] = {}
        for key in _index_keys(new):
            newest = islice(reversed(self._index.get(key, {}).items()), MAX_ALIKE)
            alike.update(reversed([*newest]))
        met = meet_unknown(new, self._unexpired(alike), self._clock(), turn_began)
        if met is not None and not met[1]:
            self._notice(new, met[0])
        return met

    def tell(self, conversation: Scope, call_id: str, when: float | None) -> None:
        """Note when a conversation received an `unknown` result. None says that it has lost it."""
        if (call := self._notices.get((conversation, call_id))) is not None:
            if when is None:
                call.told.pop(conversation, None)
            else:
                call.told.setdefault(conversation, when)

    def get(self, idempotency_key: str) -> Unresolved | None:
        call = self._calls.get(idempotency_key)
        return call if call is not None and self._unexpired({idempotency_key: call}) else None

    def all(self) -> list[Unresolved]:
        return self._unexpired(self._calls)

    def remove(self, idempotency_key: str) -> None:
        if (call := self._calls.pop(idempotency_key, None)) is not None:
            self.names[call.record.name] -= 1
            if not self.names[call.record.name]:
                del self.names[call.record.name]
            for key in _index_keys(call.record):
                del self._index[key][idempotency_key]
                if not self._index[key]:
                    del self._index[key]
            self._on_drop(call.record)

    def _unexpired(self, calls: dict[str, Unresolved]) -> list[Unresolved]:
        now = self._clock()
        for key in [key for key, call in calls.items() if call.expiry(self._retention) <= now]:
            self.remove(key)
        return [call for key, call in calls.items() if key in self._calls]

    def _notice(self, record: CallRecord, about: Unresolved) -> None:
        self._notices[record.conversation, record.call_id] = about
        self._until_sweep -= 1
        if not self._until_sweep:
            self._sweep()

    def _sweep(self) -> None:
        records = [call.record for call in self.all() if not call.record.remember]
        sized = ((record.conversation[0] or record.conversation, 1, record) for record in records)
        for record in to_shed(sized, self._max_calls):
            fields = _log.naming(record.name, record.call_id, *record.conversation[:2])
            _log.error("unknown call dropped", **fields)
            self.remove(record.idempotency_key)
        notices = [n for n in self._notices.items() if n[1].record.idempotency_key in self._calls]
        self._notices = dict(notices[-2 * self._max_calls :])
        self._until_sweep = 1 + (len(self._calls) + len(self._notices)) // 16


def _index_keys(record: CallRecord) -> tuple[Hashable, Hashable]:
    return ("equal", record.equal), (record.conversation, record.call_id, record.request)
