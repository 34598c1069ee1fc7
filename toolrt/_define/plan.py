"""What the engine needs to run a tool, worked out once so that a call only reads it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from toolrt._arguments.confirmation import split_confirmation
from toolrt._arguments.fingerprint import DIGEST_LENGTH, digest, fingerprint
from toolrt._define.body import Body
from toolrt._define.parameters import Parameters

__all__ = ["Plan"]


class Plan:
    """The engine's view of a tool.

    Attributes:
        validate: From `as_text`'s text to the arguments. Raises `InvalidArguments`; any other
            exception is a crash in the user's validator.
        split_confirmation: From that text to the same without `confirm_duplicate`, and whether
            that was true.
        invoke: Calls the body with `(args, ctx)`, and gives an async one's coroutine.
        wants_context: If not, `invoke` ignores `ctx`.
        key: From the arguments to what the call's duplicates have in common.
        fingerprint: From the arguments to a digest of them all, whatever `key` compares.
        has_rules: A call may have to wait for others, be answered by them, or be stopped.
    """

    __slots__ = (
        "cancellable", "has_rules", "invoke", "is_async", "key", "split_confirmation",
        "validate", "wants_context",
    )  # fmt: skip

    fingerprint = staticmethod(fingerprint)

    def __init__(
        self,
        parameters: Parameters,
        body: Body,
        duplicate_key: str | Callable[[Any], str],
        cancellable: bool,
        may_wait: bool,
    ) -> None:
        self.validate: Callable[[str], Any] = parameters.validate
        self.split_confirmation = partial(split_confirmation, has_decimals=parameters.has_decimals)
        self.invoke = body.invoke
        self.is_async = body.is_async
        self.wants_context = body.wants_context
        self.key = _key_function(duplicate_key)
        self.cancellable = cancellable
        self.has_rules = may_wait or cancellable or not body.is_async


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
