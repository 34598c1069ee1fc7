"""What has been done, for tools with `remember`.

Only a `read_only` tool's result may be forgotten early. Any other call reserves its place before
it runs, and a lack of room later drops its content but keeps the fact.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from toolrt._call import Key, Scope
from toolrt._results.result import ToolResult
from toolrt._shedding import to_shed

CEILING = 10  # All tenants together have this many times `max_remembered` places.


@dataclass(slots=True)
class Remembered:
    """A call that ended `ok`.

    Attributes:
        arguments: A digest of its arguments, if that is known.
        result: None if only the fact is kept.
    """

    call_id: str
    arguments: str | None
    result: ToolResult | None


@dataclass(slots=True, eq=False)
class _Place:
    key: Key
    party: Scope  # Whose share it counts towards.
    reservations: int = 0
    done: Remembered | None = None
    seconds: float = 0
    expiry: float = 0


class Memory:
    def __init__(self, clock: Callable[[], float], max_places: int, max_size: int) -> None:
        self._clock = clock
        self._max_places = max_places
        self._max_size = max_size
        self._places: dict[Key, _Place] = {}
        self._shares: dict[Scope, set[_Place]] = {}  # By party.
        # Places with the same `remember` expire in their order.
        self._by_seconds: dict[float, OrderedDict[_Place, None]] = {}
        self._cached: dict[Scope, OrderedDict[_Place, None]] = {}  # Those that may go early.
        self._sizes: dict[_Place, int] = {}  # Of those that have their content, oldest first.
        self._size = 0

    def recall(self, key: Key) -> Remembered | None:
        place = self._places.get(key)
        return place.done if place is not None and self._clock() < place.expiry else None

    def reserve(self, key: Key, party: Scope) -> bool:
        """Make sure that a call which is about to be admitted can be remembered."""
        place = self._place(key, party)
        if place is not None:
            place.reservations += 1
        return place is not None

    def release(self, key: Key) -> None:
        """End a reservation."""
        place = self._places[key]
        place.reservations -= 1
        self._drop_if_unused(place)

    def store(
        self, key: Key, party: Scope, done: Remembered, seconds: float, size: int, is_cache: bool
    ) -> None:
        """Remember a call. Unless it is only for a cache, its place has been reserved."""
        place = self._place(key, party)
        if place is None:
            return
        if place.done is not None:
            self._clear(place)
        place.done, place.seconds, place.expiry = done, seconds, self._clock() + seconds
        self._by_seconds.setdefault(seconds, OrderedDict())[place] = None
        if is_cache:
            self._cached.setdefault(place.party, OrderedDict())[place] = None
        self._sizes[place] = size
        self._size += size
        if self._size > self._max_size:
            self._expire()
        if self._size > self._max_size:
            self._shed(place)

    def forget(self, scope: Scope, party: Scope) -> None:
        """Erase what is remembered for one conversation alone."""
        for place in [p for p in self._shares.get(party, ()) if p.key[0] == scope and p.done]:
            self._forget(place)

    def _place(self, key: Key, party: Scope) -> _Place | None:
        if (place := self._places.get(key)) is None:
            self._expire()
            if len(self._shares.get(party, ())) >= self._max_places and not self._evict(party):
                return None
            is_full = len(self._places) >= CEILING * self._max_places
            if is_full and not self._evict(next(iter(self._cached), party)):
                return None
            place = self._places[key] = _Place(key, party)
            self._shares.setdefault(party, set()).add(place)
        return place

    def _evict(self, party: Scope) -> bool:
        """Free a place by forgetting the oldest of a tenant's cached results, if it has one."""
        if party not in self._cached:
            return False
        self._forget(next(iter(self._cached[party])))
        return True

    def _expire(self) -> None:
        now = self._clock()
        for places in [*self._by_seconds.values()]:
            while places and (oldest := next(iter(places))).expiry <= now:
                self._forget(oldest)

    def _shed(self, newest: _Place) -> None:
        sized = ((place.party, size, place) for place, size in self._sizes.items())
        for place in to_shed(sized, self._max_size):
            assert place.done is not None
            if place is newest:  # Even a huge result answers its immediate repeat.
                continue
            if place in self._cached.get(place.party, ()):
                self._forget(place)
            else:
                place.done.result = None
                self._size -= self._sizes.pop(place)

    def _forget(self, place: _Place) -> None:
        self._clear(place)
        self._drop_if_unused(place)

    def _clear(self, place: _Place) -> None:
        place.done = None
        self._size -= self._sizes.pop(place, 0)
        del self._by_seconds[place.seconds][place]
        if not self._by_seconds[place.seconds]:
            del self._by_seconds[place.seconds]
        if (cached := self._cached.get(place.party)) is not None:
            cached.pop(place, None)
            if not cached:
                del self._cached[place.party]

    def _drop_if_unused(self, place: _Place) -> None:
        if place.done is None and not place.reservations:
            del self._places[place.key]
            share = self._shares[place.party]
            share.remove(place)
            if not share:
                del self._shares[place.party]
