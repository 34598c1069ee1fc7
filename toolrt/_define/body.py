"""The code that a tool runs, in the one form that the engine calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from toolrt._define.callables import is_async, is_generator, require_arguments
from toolrt._define.signature import Convention

__all__ = ["Body", "require_body"]


@dataclass(frozen=True, slots=True)
class Body:
    """Users get `execute`, which is async if the body is. `invoke` saves the engine a frame."""

    execute: Callable[[Any, Any], Any]
    invoke: Callable[[Any, Any], Any]
    is_async: bool
    wants_context: bool

    @classmethod
    def of_execute(cls, execute: Callable[[Any, Any], Any]) -> Self:
        require_body(execute)
        require_arguments("execute", execute, "args", "ctx")
        return cls(execute, execute, is_async(execute), wants_context=True)

    @classmethod
    def of_function(cls, function: Callable[..., Any], convention: Convention) -> Self:
        invoke = convention.adapt(function)

        async def execute(args: Any, ctx: Any) -> Any:
            return await invoke(args, ctx)

        awaits = is_async(function)
        return cls(execute if awaits else invoke, invoke, awaits, bool(convention.contexts))


def require_body(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"the body must be a function, not {function!r}")
    if is_generator(function):
        raise TypeError(
            "a generator cannot be a body. Return the result, and report along the way with "
            "ctx.progress() or ctx.update()"
        )
