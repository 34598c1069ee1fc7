"""The exceptions that cross the public API."""

import asyncio


class ToolError(Exception):
    """Raise it from a body to fail with a message that the model may read.

    Every other exception is masked.
    """


class OutcomeUnknown(ToolError):
    """Raise it from a body that cannot tell whether its work took effect.

    The call ends as `unknown`, or as `error` if the tool is `read_only`. The model may read the
    message.
    """


class Cancelled(asyncio.CancelledError):
    """The body is stopping because a cancel was asked for.

    `RunContext.commit` raises it, and so may a thread that sees `cancel_requested`. A message,
    such as the output so far, is added to the result.
    """


class NotCancellableError(RuntimeError):
    """The call has started and is not CANCELLABLE, or has committed."""


class ClosedError(RuntimeError):
    """The runtime or session has not been started, or is closing."""


class CancelUnknownError(RuntimeError):
    """No worker acknowledged a cancel, so the call may or may not have stopped."""


class StoreError(RuntimeError):
    """A coordinator's store did not answer, or is not one that this toolrt can use."""
