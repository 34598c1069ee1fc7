"""Says where a body is, in the form of a traceback.

Every timeout logs this, and thousands may come at once. `traceback` would take ten times as long,
because it checks each file and parses each line.
"""

import linecache
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_OWN = f"{__name__.rpartition('.')[0]}."
_MAX_FRAMES = 50


def suspended(coroutine: Any) -> Iterator[FrameType]:
    """Give the frames of a coroutine and of what it awaits, outermost first."""
    step = coroutine
    while frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
        yield frame
        step = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)


def executing(frame: FrameType | None) -> list[FrameType]:
    """Give a thread's frames from where toolrt entered them down to this one."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    frames.reverse()
    return frames[next((i for i, each in enumerate(frames) if _is_own(each)), 0) :]


def describe(frames: Iterable[FrameType]) -> str:
    text = ""
    for frame in [frame for frame in frames if not _is_own(frame)][-_MAX_FRAMES:]:
        code, number = frame.f_code, frame.f_lineno or 0
        text += f'  File "{code.co_filename}", line {number}, in {code.co_name}\n'
        if line := linecache.getline(code.co_filename, number).strip():
            text += f"    {line}\n"
    return text


def _is_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_OWN)
