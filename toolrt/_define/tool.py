"""The immutable definition of a tool."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, Unpack

from typing_extensions import TypeVar

from toolrt._arguments.confirmation import CONFIRM, with_confirmation
from toolrt._define.body import Body
from toolrt._define.options import (
    DEFAULTS,
    DuplicatePolicy,
    DuplicateScope,
    ToolFlag,
    ToolOptions,
    checked,
)
from toolrt._define.parameters import Parameters, compile_parameters, copy_schema
from toolrt._define.plan import Plan

if TYPE_CHECKING:
    from toolrt._run.context import RunContext

__all__ = ["Tool", "defining"]

Args = TypeVar("Args", default=Any)
UserData = TypeVar("UserData", default=Any)
Result = TypeVar("Result", default=Any)

_KEEP: Any = object()


@contextmanager
def defining(name: object) -> Iterator[None]:
    """Put the tool's name on any complaint about its definition."""
    try:
        yield
    except (TypeError, ValueError) as error:
        subject = f"Tool {name!r}" if name else "Anonymous tool"
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{subject}: {error}") from error.__cause__


class Tool(Generic[Args, UserData, Result]):
    """A function that a model may call, and the rules for running it. Make one with `tool()`.

    It holds no state, so one tool can serve many runtimes.

    Attributes:
        name: Empty for an anonymous tool, which takes its key in a mapping.
        description: Tells the model when to use the tool.
        title: A name for people. toolrt only passes it on.
        metadata: Whatever the host wants to keep with the tool.
        read_only: It changes nothing, so its remembered results are only a cache.
        idempotent: Running it again, with the same `ctx.idempotency_key`, does no harm.
        flags: Its traits, such as whether it may be cancelled.
        on_duplicate: What becomes of a call while a duplicate of it is in flight.
        duplicate_key: What makes two calls duplicates: the tool's name, equal arguments, or
            an equal string from a function of the arguments.
        duplicate_within: How far to look for duplicates.
        remember: Seconds for which an `ok` result answers repeats.
        timeout: Seconds that the body may take, or None for the runtime's default.
        max_concurrency: How many bodies may run at once, over all sessions.
        sequential: Within one `call_all`, it runs after the calls before it and before the rest.
        needs_approval: Whether a person has to approve a call first.
        enabled: A function of the userdata that says whether a session has the tool.
        execute: The body as `execute(args, ctx)`, even if it was a decorated function.
    """

    __slots__ = (*DEFAULTS, "execute", "_parameters", "_body", "_plan", "__weakref__")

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
    enabled: Callable[[UserData], bool] | None
    execute: "Callable[[Args, RunContext[UserData]], Any]"
    _parameters: Parameters
    _body: Body
    _plan: Plan

    def __init__(self, options: Mapping[str, Any], parameters: Parameters, body: Body) -> None:
        self._set(
            **{**DEFAULTS, **options}, execute=body.execute, _parameters=parameters, _body=body
        )
        if self.on_duplicate == "confirm" and any(
            CONFIRM in shape.declared | shape.required for shape in parameters.outline.root
        ):
            raise ValueError(f"on_duplicate='confirm' adds the parameter {CONFIRM!r}. Rename yours")
        cancellable = ToolFlag.CANCELLABLE in self.flags
        may_wait = bool(self.on_duplicate != "allow" or self.remember or self.max_concurrency)
        self._set(_plan=Plan(parameters, body, self.duplicate_key, cancellable, may_wait))

    @property
    def json_schema(self) -> dict[str, Any]:
        """The parameters as the model sees them. Each read gives a copy of its own."""
        schema = {**self._parameters.schema, "type": "object"}
        return copy_schema(with_confirmation(schema) if self.on_duplicate == "confirm" else schema)

    def replace(
        self,
        *,
        parameters: type[Any] | Mapping[str, Any] | None = _KEEP,
        execute: "Callable[[Args, RunContext[UserData]], Awaitable[Result] | Result]" = _KEEP,
        **options: Unpack[ToolOptions[Args, UserData]],
    ) -> "Tool[Args, UserData, Result]":
        """Give a copy with these changes. It compiles nothing but new `parameters`."""
        with defining(self.name):
            return Tool(
                self._options() | checked(options),
                self._parameters if parameters is _KEEP else compile_parameters(parameters),
                self._body if execute is _KEEP else Body.of_execute(execute),
            )

    def _options(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in DEFAULTS}

    def _set(self, **attributes: object) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    if not TYPE_CHECKING:  # Seeing it, a type checker would allow assignment to any name.

        def __setattr__(self, name: str, value: object = None) -> NoReturn:
            raise AttributeError(f"A tool cannot be changed. Use replace({name}=...) for a copy")

        __delattr__ = __setattr__

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>" if self.name else "<anonymous Tool>"
