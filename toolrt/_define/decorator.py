"""`tool()`, in all of its forms."""

from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, Unpack, overload

from toolrt._define.function import FunctionTool, from_function
from toolrt._define.options import ToolOptions, checked
from toolrt._define.parameters import compile_parameters
from toolrt._define.plan import Body
from toolrt._define.tool import Args, Result, RunContext, Tool, UserData, defining

__all__ = ["tool"]

P = ParamSpec("P")
R = TypeVar("R")

_Dict: TypeAlias = dict[str, Any]
_Async: TypeAlias = Coroutine[Any, Any, R]
_OMITTED: Any = object()


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, _Async[R]], /) -> FunctionTool[P, _Async[R], R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> FunctionTool[P, R, R]: ...


@overload
def tool(
    function: Callable[P, _Async[R]], /, **options: Unpack[ToolOptions[_Dict]]
) -> FunctionTool[P, _Async[R], R]: ...
@overload
def tool(
    function: Callable[P, R], /, **options: Unpack[ToolOptions[_Dict]]
) -> FunctionTool[P, R, R]: ...
@overload
def tool(
    *,
    parameters: type[Args],
    execute: Callable[[Args, RunContext[UserData]], _Async[Result]],
    **options: Unpack[ToolOptions[Args, UserData]],
) -> Tool[Args, UserData, Result]: ...
@overload
def tool(
    *,
    parameters: type[Args],
    execute: Callable[[Args, RunContext[UserData]], Result],
    **options: Unpack[ToolOptions[Args, UserData]],
) -> Tool[Args, UserData, Result]: ...
@overload
def tool(
    *,
    parameters: Mapping[str, Any] | None = None,
    execute: Callable[[_Dict, RunContext[UserData]], _Async[Result]],
    **options: Unpack[ToolOptions[_Dict, UserData]],
) -> Tool[_Dict, UserData, Result]: ...
@overload
def tool(
    *,
    parameters: Mapping[str, Any] | None = None,
    execute: Callable[[_Dict, RunContext[UserData]], Result],
    **options: Unpack[ToolOptions[_Dict, UserData]],
) -> Tool[_Dict, UserData, Result]: ...
@overload
def tool(**options: Unpack[ToolOptions[_Dict]]) -> _Decorator: ...
def tool(
    function: Any = _OMITTED, /, *, parameters: Any = None, execute: Any = _OMITTED, **options: Any
) -> Any:
    """Define a tool.

    As a decorator, it takes the name, description and parameters from the function::

        @tool(timeout=10)
        async def search(query: str, ctx: RunContext[User]) -> list[str]: ...

    With `execute`, they are spelled out. Without a name, the tool takes its key in a mapping::

        tool(name="search", description="...", parameters=SearchArgs, execute=run)

    Args:
        function: The body, async or plain, taking the arguments by name.
        parameters: A pydantic model, dataclass or TypedDict, a JSON Schema, or None for none.
        execute: The body as `execute(args, ctx)`, async or plain.
        options: See `Tool`.

    Raises:
        TypeError, ValueError: The definition is wrong. The message gives the remedy.
    """
    with defining(options.get("name", getattr(function, "__name__", ""))):
        if execute is not _OMITTED and function is _OMITTED:
            return Tool(checked(options), compile_parameters(parameters), Body.of_execute(execute))
        if execute is not _OMITTED:
            raise TypeError("pass a function or execute=, not both")
        if parameters is not None:
            raise TypeError("parameters= needs execute=. A decorated function has its own")
    if function is _OMITTED:
        return partial(from_function, options=options)
    return from_function(function, options)
