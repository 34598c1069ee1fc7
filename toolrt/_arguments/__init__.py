"""From what a model sent to what a body may run with: parse, validate, repair, or refuse."""

from toolrt._arguments.faults import InvalidArguments
from toolrt._arguments.fingerprint import identity
from toolrt._arguments.text import as_text

__all__ = ["InvalidArguments", "as_text", "identity"]
