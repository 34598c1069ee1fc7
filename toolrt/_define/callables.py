"""Looks through partials, methods and decorators, to a function's signature and annotations."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any, get_type_hints


def underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    """Find the function behind a partial, a bound method or a callable object."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function) and not inspect.isclass(function):
        function = type(function).__call__
    return function.__func__ if inspect.ismethod(function) else function


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Strip the decorators off, and gather all that partials have bound into one partial."""

    def decides_signature(layer: Any) -> bool:
        # `update_wrapper` lends a partial its function's name, but the arguments stay bound.
        binds = isinstance(layer, partial) and layer.func == vars(layer).get("__wrapped__")
        return binds or inspect.ismethod(layer) or hasattr(layer, "__signature__")

    inner: Callable[..., Any] = inspect.unwrap(function, stop=decides_signature)
    if isinstance(inner, partial) and not hasattr(inner, "__signature__"):
        return partial(unwrapped(inner.func), *inner.args, **inner.keywords)
    return inner


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, underlying(function))))


def is_generator(function: Callable[..., Any]) -> bool:
    behind = underlying(function)
    return inspect.isgeneratorfunction(behind) or inspect.isasyncgenfunction(behind)


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Give the signature, even if an annotation names something that is not defined."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def require_arguments(option: str, function: Callable[..., Any], *names: str) -> None:
    """Raise `TypeError` unless the function can be called with these, by position."""
    try:
        signature_of(function, follow_wrapped=False).bind(*names)
    except ValueError:
        pass  # Some built-ins do not show their signature.
    except TypeError as error:
        raise TypeError(f"{option} must take ({', '.join(names)}): {error}") from None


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
