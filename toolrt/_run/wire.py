"""What passes between the runtime and a worker process: pickled tuples, each after its length.

    To the worker                           From it
    ("load", path, address)                 ("returned", value) or ("raised", error), to either
    ("call", number, args, max_memory)      ("tell", method, *args), for `ctx`
    ("answer", value) or ("raised", error)  ("ask", attribute), for `ctx`

Whatever is the user's is pickled apart, so that a failure to rebuild it loses no message.
"""

import asyncio
import pickle
import signal
import struct
import traceback
from contextlib import suppress
from typing import Any

from toolrt._errors import Cancelled, OutcomeUnknown, ToolError
from toolrt._results.content import to_data

LENGTH = struct.Struct("Q")
STOP = signal.SIGUSR1
SHOW_STACK = signal.SIGUSR2


class RemoteTraceback(Exception):
    """The cause of an exception from another process. Its text is the traceback there."""


def frame(*message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def pack_output(output: Any) -> bytes:
    """The work is done, so what cannot be pickled crosses as the JSON that the model would read."""
    try:
        return pickle.dumps(output)
    except Exception:
        data = to_data(output)
        return b"" if data is None else pickle.dumps(data)


def unpack_output(packed: bytes) -> Any:
    """For an output that could not cross, give an object that has no form as text either."""
    try:
        return pickle.loads(packed)
    except Exception:
        return object()


def pack_error(error: BaseException) -> tuple[bytes, BaseException, str]:
    """Give the error, a plain one that means the same to the runtime, and its traceback."""
    trace = "".join(traceback.format_exception(error))
    for form in (error, _WithoutInit(error)):
        with suppress(Exception):
            packed = pickle.dumps(form)
            if str(pickle.loads(packed)) == str(error):
                return packed, _plain(error), trace
    return b"", _plain(error), trace


def unpack_error(packed: bytes, plain: BaseException, trace: str) -> BaseException:
    error = plain
    with suppress(Exception):
        error = pickle.loads(packed)
    error.__cause__ = RemoteTraceback(f"\n{trace.rstrip()}")
    return error


def _plain(error: BaseException) -> BaseException:
    with suppress(Exception):
        for kind in (OutcomeUnknown, ToolError):
            if isinstance(error, kind):
                return kind(str(error))
    if isinstance(error, asyncio.CancelledError):
        return Cancelled()
    return RuntimeError(f"a {type(error).__qualname__} that cannot be pickled")


class _WithoutInit:
    """Pickle calls an exception's class with its message, which few `__init__` methods expect."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args), vars(self._error)


def _rebuild(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)
