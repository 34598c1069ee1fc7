"""Tool names that every provider accepts."""

import re
import zlib

_PORTABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_FOREIGN = re.compile(r"[^A-Za-z0-9_-]")
# What models leave round a name: their chat template's namespace, a counter, a control token.
_DECORATED = re.compile(
    r"(?s)(?:(?:functions?|tools?|default_api)[.:])?(.*?)(?::\d+)?\s*(?:<\|.*)?"
)
_MAX_NAME = 200


def bare_name(name: str) -> str:
    """Give a name that a model sent without what models leave round one."""
    match = _DECORATED.fullmatch(name.strip()) if len(name) <= _MAX_NAME else None
    return match[1] if match else name


def portable_name(name: str) -> str:
    """Spell a tool's name so that every provider accepts it. A runtime answers to both.

    `math.sum` becomes `math_sum`. A name that is too long or not ASCII also gains a checksum,
    because too little of it may be left to tell it from its neighbours.
    """
    if _PORTABLE.fullmatch(name):
        return name
    spelled = _FOREIGN.sub("_", name)
    if not _PORTABLE.match(spelled):
        spelled = f"_{spelled}"
    if len(spelled) > 64 or not name.isascii():
        spelled = f"{spelled[:55]}_{zlib.crc32(name.encode(errors='replace')):08x}"
    return spelled
