"""From what a model sent to what a body may run with: parse, validate, repair, or refuse.

`text` gives JSON text of a bounded size. `typed` validates it against Python types and `raw`
against a JSON Schema. Both `parse` it, check it, and if that fails `repair` it and check once more.
`flat` and `records` are `typed`'s shortcuts for clean arguments.
"""

from toolrt._arguments.confirmation import CONFIRM, split_confirmation, with_confirmation
from toolrt._arguments.faults import InvalidArguments
from toolrt._arguments.fingerprint import DIGEST_LENGTH, digest, fingerprint, identity
from toolrt._arguments.parse import parse_object
from toolrt._arguments.text import as_text

__all__ = [
    "CONFIRM",
    "DIGEST_LENGTH",
    "InvalidArguments",
    "as_text",
    "digest",
    "fingerprint",
    "identity",
    "parse_object",
    "split_confirmation",
    "with_confirmation",
]
