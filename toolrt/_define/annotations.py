"""Resolves a function's annotations one at a time, so that only those that matter must resolve."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any, get_type_hints

from toolrt._define.callables import underlying


class Scope:
    """The names that a function's annotations could see where it was written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        written = inspect.unwrap(underlying(function))
        self._globals = getattr(written, "__globals__", {})
        self.locals = local_names(written)

    def resolve(self, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            return get_type_hints(holder, self._globals, self.locals, include_extras=True)["it"]
        except Exception as error:
            raise TypeError(
                f"the annotation of {parameter.name!r} cannot be resolved ({error}). Define or "
                "import it before the tool, and not under TYPE_CHECKING"
            ) from error


def local_names(written: Any) -> dict[str, Any]:
    """Give the names of the functions and classes around a definition.

    A postponed annotation keeps no closure, but those scopes are usually still on the stack.
    """
    names = {p.__name__: p for p in getattr(written, "__type_params__", ())}
    qualname, module = getattr(written, "__qualname__", ""), getattr(written, "__module__", None)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        encloses = qualname.startswith(f"{frame.f_code.co_qualname}.")
        if encloses and frame.f_globals.get("__name__") == module:
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names
