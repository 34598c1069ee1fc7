"""Says what is wrong with a call's arguments, briefly enough for a model to act on."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeAlias

from toolrt._log import printable

__all__ = ["MAX_FAULTS", "InvalidArguments", "Path", "fault", "shorten"]

MAX_FAULTS = 10

Path: TypeAlias = tuple[str | int, ...]


class InvalidArguments(Exception):
    """The body must not run. `faults` holds up to ten lines such as "city: Field required"."""

    def __init__(self, *faults: str) -> None:
        self.faults = list(islice(dict.fromkeys(faults), MAX_FAULTS))
        super().__init__(*self.faults)

    def __str__(self) -> str:
        return "; ".join(self.faults)


def fault(path: Iterable[str | int], problem: str) -> str:
    """Give one bounded, printable line: `stops[2].city: Field required`."""
    steps = (f"[{s}]" if isinstance(s, int) else "." + (shorten(s, 60) or '""') for s in path)
    place = "".join(steps).removeprefix(".") or "arguments"
    return f"{shorten(place, 150)}: {shorten(problem, 300)}"


def shorten(text: str, limit: int) -> str:
    """Escape control characters, and cut out the middle of what is too long."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = printable(text)
    if len(text) <= limit:
        return text
    kept = (limit - 3) // 2
    return f"{text[:kept]}...{text[-kept:]}"
