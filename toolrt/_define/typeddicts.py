"""Restates `typing.TypedDict`s, which pydantic refuses on Python 3.11."""

import sys
import typing
from collections.abc import Mapping
from types import UnionType
from typing import Any, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import TypedDict

__all__ = ["restate"]


def restate(hint: Any, names: Mapping[str, Any], done: dict[type, type]) -> Any:
    """Give the type with each such class replaced. `done` lets two uses share a replacement."""
    if sys.version_info >= (3, 12):
        return hint
    if typing.is_typeddict(hint):
        if hint not in done:
            done[hint] = hint  # A recursive one is left to pydantic, which names the remedy.
            done[hint] = _restate_class(hint, names, done)
        return done[hint]
    old = get_args(hint)
    new = tuple(restate(each, names, done) for each in old)
    if all(a is b for a, b in zip(old, new, strict=True)):
        return hint
    origin: Any = Union if get_origin(hint) is UnionType else get_origin(hint)
    return origin[new if len(new) > 1 else new[0]]


def _restate_class(kind: Any, names: Mapping[str, Any], done: dict[type, type]) -> Any:
    hints = {}
    for key, hint in typing.get_type_hints(kind, localns=names, include_extras=True).items():
        if get_origin(hint) not in (Required, NotRequired) and key in kind.__optional_keys__:
            hint = NotRequired[hint]
        hints[key] = restate(hint, names, done)
    restated = TypedDict(kind.__name__, hints)  # type: ignore[misc]
    restated.__doc__ = kind.__doc__
    if hasattr(kind, "__pydantic_config__"):
        restated.__pydantic_config__ = kind.__pydantic_config__  # type: ignore[attr-defined]
    return restated
