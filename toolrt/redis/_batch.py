"""What is sent to sync.lua, and what comes back."""

from collections.abc import Iterable
from math import ceil
from typing import TypedDict


class Change(TypedDict, total=False):
    """What sync.lua does to one record. A version is the newest ticket that was seen."""

    key: int
    keep: bool  # Renew the lease, even if nothing is added.
    anchor: str  # If this ticket or the lease has gone, report a loss and add nothing.
    remove: list[str]
    put: list[tuple[str, str]]  # Entries that have their tickets already.
    set: list[tuple[int, str, int]]  # Other keys, with their values and milliseconds to live.
    limit: int  # Read no more entries than this.
    shared: bool  # Read entries only if another worker is in the record.
    leave: list[str]
    leave_if: str  # A version.
    get: list[int]
    add: list[str]
    add_if: str  # A version.
    absent: list[int]  # Add only if these, of `get`, do not exist.
    alone: list[int]  # Add only if no other worker is in these records of the batch.


class Reading(TypedDict, total=False):
    """What sync.lua found."""

    lost: bool
    left: bool
    entries: list[str]  # Text and ticket in turn, before `leave` and `add`.
    values: list[str | bool]
    tickets: list[str]  # Set if `add` was allowed.
    expiry: int  # Milliseconds until another worker's lease runs out.


class Batch:
    """The records and keys of one request. Lua counts from 1."""

    def __init__(self, records: Iterable[object], keys: Iterable[str]) -> None:
        self.positions = {record: position for position, record in enumerate(records, 1)}
        self.keys = {key: slot for slot, key in enumerate(keys, 1)}

    def slot(self, key: str) -> int:
        return self.keys.setdefault(key, len(self.keys) + 1)

    def store(self, change: Change, key: str, value: str, seconds: float) -> None:
        """Have a change also write another key, which expires."""
        change.setdefault("set", []).append((self.slot(key), value, ceil(seconds * 1000)))
