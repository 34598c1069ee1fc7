"""What the engine needs to run a tool, worked out once so that a call only reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from toolrt._arguments import DIGEST_LENGTH, digest, fingerprint, split_confirmation
from toolrt._define.callables import is_async, is_generator, require_arguments
from toolrt._define.parameters import Parameters


@dataclass(frozen=True, slots=True)
class Body:
    """Users get `execute`, which is async if the body is. `invoke` saves the engine a frame."""

    execute: Callable[[Any, Any], Any]
    invoke: Callable[[Any, Any], Any]
    is_async: bool
    wants_context: bool
    function: Callable[..., Any]  # As the user wrote it.
    adapt: Callable[[Any], Callable[[Any, Any], Any]] | None  # Makes `invoke` from it.

    @classmethod
    def of_execute(cls, execute: Callable[[Any, Any], Any]) -> Self:
        require_body(execute)
        require_arguments("execute", execute, "args", "ctx")
        return cls(execute, execute, is_async(execute), True, execute, None)


def require_body(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"the body must be a function, not {function!r}")
    if is_generator(function):
        raise TypeError(
            "a generator cannot be a body. Return the result, and report along the way with "
            "ctx.progress() or ctx.update()"
        )


class Plan:
    """The engine's view of a tool.

    Attributes:
        validate: From `as_text`'s text to the arguments. Raises `InvalidArguments`; any other
            exception is a crash in the user's validator.
        split_confirmation: From that text to the same without `confirm_duplicate`, and whether
            that was true.
        invoke: Calls the body with `(args, ctx)`, and gives an async one's coroutine.
        is_on_loop: The body is async, and runs in the call's own task.
        address: Set if the body runs in a process, which finds it by this.
        wants_context: If not, `invoke` ignores `ctx`.
        key: From the arguments to what the call's duplicates have in common.
        has_rules: A call may have to wait for others, or be answered by them.
        is_recorded: A coordinator has to hear of its calls.
    """

    __slots__ = (
        "address", "cancellable", "has_rules", "invoke", "is_on_loop", "is_recorded", "key",
        "split_confirmation", "validate", "wants_context",
    )  # fmt: skip

    def __init__(
        self,
        parameters: Parameters,
        body: Body,
        duplicate_key: str | Callable[[Any], str],
        cancellable: bool,
        has_rules: bool,
        is_recorded: bool,
        address: bytes,
    ) -> None:
        self.validate: Callable[[str], Any] = parameters.validate
        self.split_confirmation = partial(split_confirmation, has_decimals=parameters.has_decimals)
        self.invoke = body.invoke
        self.is_on_loop = body.is_async and not address
        self.address = address
        self.wants_context = body.wants_context
        self.key = _key_function(duplicate_key)
        self.cancellable = cancellable
        self.is_recorded = is_recorded
        self.has_rules = has_rules or not self.is_on_loop


def _key_function(duplicate_key: str | Callable[[Any], str]) -> Callable[[Any], str]:
    if isinstance(duplicate_key, str):
        return fingerprint if duplicate_key == "args" else lambda args: ""

    def key(args: Any) -> str:
        chosen = duplicate_key(args)
        if not isinstance(chosen, str):
            raise TypeError(f"duplicate_key must return a str, not {type(chosen).__name__}")
        # A key that is kept as it is has to be shorter than a digest, or it could equal one.
        return chosen if len(chosen) < DIGEST_LENGTH and chosen.isprintable() else digest(chosen)

    return key
