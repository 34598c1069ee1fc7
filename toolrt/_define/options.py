"""A tool's options: their types, their defaults and what makes one wrong."""

import math
import re
from collections.abc import Callable, Mapping
from enum import IntFlag
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeAlias, get_args

from typing_extensions import TypedDict, TypeVar

from toolrt._define.callables import is_async, is_generator, require_arguments

__all__ = ["DEFAULTS", "DuplicatePolicy", "DuplicateScope", "ToolFlag", "ToolOptions", "checked"]

Args = TypeVar("Args", default=Any)
UserData = TypeVar("UserData", default=Any)

DuplicatePolicy: TypeAlias = Literal["allow", "reject", "replace", "confirm", "queue"]
DuplicateScope: TypeAlias = Literal["session", "tenant", "global"]

_SURROGATE = re.compile(r"[\ud800-\udfff]")  # It has no UTF-8 form, so no request can hold it.


class ToolFlag(IntFlag):
    """Traits of a tool, combined with `|`."""

    NONE = 0
    IGNORE_ON_ENTER = 1
    """Not to be offered while an agent makes its opening move. See `tools_without`."""
    CANCELLABLE = 2
    """The body may be stopped in mid-flight."""


class ToolOptions(TypedDict, Generic[Args, UserData], total=False):
    """The keyword options of `tool()` and `Tool.replace()`, which `Tool` describes."""

    name: str
    description: str
    title: str | None
    metadata: Mapping[str, Any]
    read_only: bool
    idempotent: bool
    flags: ToolFlag
    on_duplicate: DuplicatePolicy
    duplicate_key: Literal["name", "args"] | Callable[[Args], str]
    duplicate_within: DuplicateScope
    remember: float
    timeout: float | None
    max_concurrency: int | None
    sequential: bool
    needs_approval: bool | Callable[[Args], bool]
    enabled: bool | Callable[[UserData], bool] | None


DEFAULTS: Mapping[str, Any] = {
    "name": "",
    "description": "",
    "title": None,
    "metadata": MappingProxyType({}),
    "read_only": False,
    "idempotent": False,
    "flags": ToolFlag.NONE,
    "on_duplicate": "allow",
    "duplicate_key": "name",
    "duplicate_within": "session",
    "remember": 0.0,
    "timeout": None,
    "max_concurrency": None,
    "sequential": False,
    "needs_approval": False,
    "enabled": None,
}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give the options in their normal form, or raise `TypeError` or `ValueError`."""
    return {option: _check(option, value) for option, value in options.items()}


def _check(option: str, value: Any) -> Any:
    def require(types: tuple[type, ...], holds: Callable[[], object], wanted: str) -> None:
        typed = isinstance(value, types) and (bool in types or not isinstance(value, bool))
        if not typed or not holds():
            raise (ValueError if typed else TypeError)(f"{option} must be {wanted}, not {value!r}")

    def require_choice(*choices: str, also: str = "") -> None:
        require((str,), lambda: value in choices, f"one of {', '.join(map(repr, choices))}{also}")

    match option:
        case "duplicate_key" | "needs_approval" | "enabled" if callable(value):
            _check_hook(option, value)
        case "title" | "timeout" | "max_concurrency" | "enabled" if value is None:
            pass
        case "name":
            require(
                (str,), lambda: value.strip() and value.isprintable(), "printable and not blank"
            )
        case "description" | "title":
            require((str,), lambda: not _SURROGATE.search(value), "a string with no lone surrogate")
        case "metadata":
            require((Mapping,), lambda: True, "a mapping")
            return MappingProxyType(dict(value))
        case "flags":
            require(
                (int,), lambda: 0 <= value <= sum(ToolFlag), "a combination of ToolFlag members"
            )
            return ToolFlag(value)
        case "on_duplicate":
            require_choice(*get_args(DuplicatePolicy))
        case "duplicate_key":
            require_choice("name", "args", also=" or a function of the arguments")
        case "duplicate_within":
            require_choice(*get_args(DuplicateScope))
        case "remember":
            require(
                (int, float), lambda: 0 <= value < math.inf, "a finite number of seconds, 0 or more"
            )
            return float(value)
        case "timeout":
            require(
                (int, float), lambda: value > 0, "a number of seconds above 0, or None for no limit"
            )
            return float(value)
        case "max_concurrency":
            require((int,), lambda: value > 0, "an integer of 1 or more, or None for no limit")
        case "read_only" | "idempotent" | "sequential":
            require((bool,), lambda: True, "True or False")
        case "needs_approval":
            require((bool,), lambda: True, "True, False or a function of the arguments")
        case "enabled":
            require((bool,), lambda: True, "True, False or a function of the userdata")
            return None if value else _never
        case _:
            raise TypeError(f"there is no option {option!r}. Choose from {', '.join(DEFAULTS)}")
    return value


def _check_hook(option: str, hook: Callable[..., Any]) -> None:
    # A coroutine or a generator is truthy, so it would pass for a yes.
    if is_async(hook) or is_generator(hook):
        raise TypeError(f"{option} is decided on the spot, so make it a plain `def` that returns")
    require_arguments(option, hook, "userdata" if option == "enabled" else "args")


def _never(_: object) -> bool:
    return False
