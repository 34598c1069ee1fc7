"""A runtime's options, checked once."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from toolrt._define.tool import AnyTool, RunContext
from toolrt._results.messages import Messages
from toolrt._results.result import ToolResult

Middleware: TypeAlias = Callable[
    [RunContext[Any], Any, Callable[[Any], Awaitable[Any]]], Awaitable[Any]
]
# Called as each call arrives, refused ones too, in the context that its body will run in. It is
# given the tool (None if unknown) and the arguments' text (None if too long or not text), and
# returns a function that gets the final result.
Instrument: TypeAlias = Callable[
    [RunContext[Any], AnyTool | None, str | None], Callable[[ToolResult], object]
]

_OPTIONAL = ("timeout", "max_wait", "max_concurrency", "max_concurrency_per_tenant")
_SECONDS = ("timeout", "max_wait", "cancel_grace", "retention")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """See `Runtime` for what each means."""

    timeout: float | None
    max_wait: float | None
    cancel_grace: float
    retention: float
    max_concurrency: int | None
    max_concurrency_per_tenant: int | None
    max_in_flight: int
    max_threads: int
    max_processes: int
    max_argument_bytes: int
    max_content_chars: int
    max_remembered: int
    max_remembered_size: int
    max_inbox_size: int
    middleware: tuple[Middleware, ...]
    instruments: Sequence[Instrument]
    messages: Messages
    log_payloads: bool

    def __post_init__(self) -> None:
        for option in self.__slots__:
            value = getattr(self, option)
            if value is None and option in _OPTIONAL:
                continue
            if option in _SECONDS:
                if isinstance(value, bool) or not isinstance(value, int | float):
                    raise TypeError(f"{option} must be a number of seconds, not {value!r}")
                if not 0 < value < math.inf:
                    raise ValueError(f"{option} must be finite and above zero, not {value!r}")
            elif option.startswith("max_"):
                check_count(option, value)
            elif option in ("middleware", "instruments") and not all(map(callable, value)):
                raise TypeError(f"{option} must be a list of functions, not {value!r}")


def check_count(option: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{option} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{option} must be at least 1, not {value!r}")
