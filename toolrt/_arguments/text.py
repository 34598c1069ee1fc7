"""Turns whatever the host passed as arguments into JSON text of a bounded size."""

import json
from collections.abc import Mapping, Sequence

from pydantic_core import to_json

from toolrt._arguments.faults import InvalidArguments, fault

__all__ = ["as_text"]


def as_text(arguments: object, max_bytes: int) -> str:
    """Give the arguments as text, which is yet to be parsed.

    Raises:
        InvalidArguments: They are over `max_bytes` in UTF-8, or cannot be JSON text.
    """
    # An ASCII character takes one byte and none takes over four, so most text needs no measuring.
    if type(arguments) is str and len(arguments) * (1 if arguments.isascii() else 4) <= max_bytes:
        return arguments
    if arguments is None:
        return "{}"
    try:
        if isinstance(arguments, str):
            encoded = arguments[: max_bytes + 1].encode()
        elif isinstance(arguments, (bytes, bytearray, memoryview)):
            encoded = bytes(arguments[: max_bytes + 1])
        else:
            encoded = to_json(arguments, fallback=_as_builtin)
            if b"*" in encoded and b"**********" in encoded:
                # pydantic writes this in place of a secret. The standard encoder refuses one.
                encoded = json.dumps(arguments, ensure_ascii=False, default=_as_builtin).encode()
        if len(encoded) <= max_bytes:
            return encoded.decode()
    except UnicodeError as error:
        raise InvalidArguments(fault((), f"Not valid UTF-8 text: {error.args[-1]}")) from None
    except Exception as error:
        problem = "Not JSON: a value has no JSON form, holds itself, or is nested too deep"
        raise InvalidArguments(fault((), problem)) from error
    raise InvalidArguments(fault((), f"Too large: the limit is {max_bytes} bytes"))


def _as_builtin(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")
