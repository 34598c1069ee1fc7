"""Ids for calls that arrive without a usable one, and what toolrt keeps in an id."""

import hashlib
import os
import re

_PLACED = re.compile(r"toolrt_([0-9a-f]+)__([0-9]+)")
_PROGRAM = "@program:"


def is_generated(call_id: str) -> bool:
    """Whether the id is toolrt's, so that the provider has never seen it."""
    return call_id.startswith("toolrt_")


def place(call_id: str) -> tuple[str, int] | None:
    """Give the turn and the position that `Ids` wrote into an id."""
    match = _PLACED.fullmatch(call_id)
    return (match[1], int(match[2])) if match else None


def with_program(call_id: str, program: str) -> str:
    """Put the id of the program that made a call in the call's own, which its results keep."""
    return f"{call_id}{_PROGRAM}{program}"


def split_program(call_id: str) -> tuple[str, str]:
    """Give the provider's id, and that of the program that made the call, if one did."""
    own, _, program = call_id.partition(_PROGRAM)
    return own, program


class Ids:
    """Names the calls of one model turn, in order.

    The same `seed` gives the same ids, so a response can be read twice. With `unique`, a repeated
    id is replaced too, which is only right where the host can rewrite the model's message.
    """

    def __init__(self, seed: object = None, *, unique: bool = False) -> None:
        self._seed = seed
        self._turn = ""
        self._count = 0
        self._unique = unique
        self._taken: set[str] = set()

    def take(self, given: str | None) -> str:
        self._count += 1
        if given and given not in self._taken:
            if self._unique:
                self._taken.add(given)
            return given
        if not self._turn:
            entropy = ascii(self._seed).encode() if self._seed else os.urandom(16)
            self._turn = hashlib.blake2s(entropy, digest_size=8).hexdigest()
        return f"toolrt_{self._turn}__{self._count}"
