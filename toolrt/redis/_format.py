"""What is stored in Redis: names that are digests, and values that are versioned JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple

from toolrt import Status, ToolResult, _log

VERSION = 1
MAX_RESULT_BYTES = 16 << 20
UNREADABLE = "unreadable"

# ASCII throughout, because Lua's JSON refuses the lone surrogates that a model can send.
_encode = json.JSONEncoder(separators=(",", ":"), default=repr).encode


def digest(*parts: object) -> str:
    """Name some values. JSON keeps them apart, whatever characters they hold."""
    return blake2b(_encode(parts).encode(), digest_size=16).hexdigest()


class Entry(NamedTuple):
    """One call, or one request to cancel, in a record. It is a `Holder` for `decide`.

    Attributes:
        ticket: Its place in the record, or 0 until it has one.
        text: Its stored form.
        serial: With `worker`, names it for good.
        kind: The tool's policy in a lane; `call` or `cancel` in a ledger.
        subject: A digest: of the conversation in a lane, and of the request in a ledger.
        cancellable: False once its worker is known to refuse a stop.
    """

    ticket: int
    text: str
    worker: str
    serial: int
    kind: str
    subject: str = ""
    call_id: str = ""
    cancellable: bool = True
    committed: bool = False

    @property
    def name(self) -> str:
        return f"{self.worker}:{self.serial}"

    def stored(self) -> "Entry":
        """Give the entry with its `text` brought up to date."""
        # sync.lua finds the worker at the very start.
        fields = {"worker": self.worker, "version": VERSION, "entry": self[3:]}
        return Entry(self.ticket, _encode(fields), *self[2:])

    @classmethod
    def read(cls, text: str, ticket: int) -> "Entry":
        """Parse an entry. One from another version still holds its key."""
        with _unless_unreadable():
            fields = _versioned(text)
            return cls(ticket, text, fields["worker"], *fields["entry"])
        return cls(ticket, text, "", 0, UNREADABLE, cancellable=False)


class Note(NamedTuple):
    """What a call's worker leaves for the workers that wait on its id.

    Attributes:
        status: Set once the call has ended.
        results: Its reply and its final result, as far as known, and only for a redelivery.
    """

    status: Status | None = None
    results: tuple[ToolResult, ...] = ()

    def stored(self) -> str:
        results = [store_result(result) for result in self.results]
        return _encode({"version": VERSION, "status": self.status, "results": results})

    @classmethod
    def read(cls, text: str | None) -> "Note":
        """Parse a note. One that is missing or unreadable says nothing."""
        if text is not None:
            with _unless_unreadable():
                fields = _versioned(text)
                status = fields["status"] and Status(fields["status"])
                return cls(status, tuple(map(ToolResult.from_json, fields["results"])))
        return cls()


def store_waits(names: set[str]) -> str:
    return _encode({"version": VERSION, "waits": sorted(names)})


def read_waits(text: str | None) -> set[str]:
    """Parse the calls that a holder waits for. If missing or unreadable, there are none."""
    if text is not None:
        with _unless_unreadable():
            return set(_versioned(text)["waits"])
    return set()


def store_result(result: ToolResult) -> str:
    """Give a result's JSON. A huge one keeps only its content, which is capped already."""
    text = result.to_json()
    if len(text) <= MAX_RESULT_BYTES:
        return text
    _log.warning("result stored without output or parts", tool=result.name, size=len(text))
    return replace(result, output=None, parts=()).to_json()


def read_result(text: str) -> ToolResult | None:
    with _unless_unreadable():
        return ToolResult.from_json(text)
    return None


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        _log.error("a record in Redis cannot be read", error)


def _versioned(text: str) -> Any:
    fields = json.loads(text)
    if fields["version"] != VERSION:
        raise ValueError(f"It has format version {fields['version']!r}, not {VERSION}.")
    return fields
