"""What a store must do. It knows rows and versions, and nothing of calls."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from toolrt import StoreError

FORMAT = 1  # Of each store's tables or keys. A row has a version of its own.
PAGE = 256  # Rows that one scan gives at most.
PAGE_BYTES = 4 << 20  # It ends sooner, with the row whose value reaches this total.
SWEEP = 1000  # Rows that one sweep removes.
FENCES = 1024  # Numbers that one batch may use.
QUIET = 30.0  # Seconds of silence after which a listener checks its connection.


class UnfitError(StoreError):
    """Trying again will not help."""


class FullError(StoreError):
    """There was no room, and nothing was written."""


def missing(place: str) -> UnfitError:
    return UnfitError(f"There is no toolrt store {place}.")


def check_format(place: str, found: object) -> None:
    if str(found) != str(FORMAT):
        raise UnfitError(
            f"{place} has format version {found}, and this toolrt reads version {FORMAT}. "
            "Upgrade toolrt."
        )


def check_password(url: str) -> None:
    """Refuse a URL whose password a client would take for a host or a port, and quote in errors."""
    # It has a colon, and then one of those characters before an @ that is in no option's value.
    if re.match(r"\w+://[^:/?\[]*:(?![^@]*\?\w+=)[^@]*[][/?#][^@]*@", url):
        raise ValueError("The password in the URL needs its / ? # [ and ] percent-encoded.")


@dataclass(slots=True)
class Batch:
    """One atomic request, carried out in the order of these fields.

    A group's writes are made only if its checks pass, and those of group 0 as well. No key is
    written twice, or belongs to two groups.

    Attributes:
        version: What each row that is written gets.
        checks: Group, key and expected version, which is "" for a row that does not exist.
        writes: Group, key, value (None deletes) and when it expires (None for never).
        wakes: Messages for every listener.
        scans: For each pair, a page of the rows with keys strictly between the two.
        sweep: Remove up to SWEEP rows that have expired. Until then they are rows like any other.
        fenced: Reserve FENCES numbers, above all that were reserved before.
        essential: It adds next to nothing, so a full store should take it if it can.
    """

    version: str
    checks: list[tuple[int, str, str]] = field(default_factory=list)
    writes: list[tuple[int, str, str | None, float | None]] = field(default_factory=list)
    wakes: list[str] = field(default_factory=list)
    scans: list[tuple[str, str]] = field(default_factory=list)
    sweep: bool = False
    fenced: bool = False
    essential: bool = False


@dataclass(slots=True)
class Answer:
    """What a store found.

    Attributes:
        now: Seconds since the epoch, by the store's clock.
        changed: The version and value of each row that failed its check: two "" if it is gone.
        scanned: The keys and values of each scan, in order.
        fence: The first of the numbers reserved.
        next_expiry: After a sweep, the earliest expiry that is left.
    """

    now: float
    changed: dict[str, tuple[str, str]]
    scanned: list[list[tuple[str, str]]]
    fence: int = 0
    next_expiry: float | None = None


class Store(ABC):
    """Takes one request at a time. Keys, values and messages are printable ASCII."""

    kind: str  # For messages.
    may_create = True  # Else `open` refuses a place that holds no store.
    has_old_results = False  # It holds results that toolrt 0.2.0 remembered.

    def new_name(self) -> str:
        """Give a name that no worker has had."""
        return os.urandom(8).hex()

    @abstractmethod
    async def open(self, timeout: float) -> None:
        """Connect, and check or create what is stored. It is called again after any failure."""

    @abstractmethod
    async def commit(self, batch: Batch) -> Answer:
        """Carry out a batch durably. After any error but FullError, it may or may not have been."""

    @abstractmethod
    async def listen(self, hear: Callable[[str | None], None], busy: Callable[[], bool]) -> None:
        """Pass on None once listening, and then each message, until cancelled or broken.

        Messages are of no use while `busy` gives False. A commit follows when that changes.
        """

    @abstractmethod
    async def close(self) -> None:
        """Let go of everything. It may be opened again."""
