"""From what a model sent to what a body may run with: parse, validate, repair, or refuse.

`text` gives JSON text of a bounded size. `typed` validates it against Python types and `raw`
against a JSON Schema. Both `parse` it, check it, and if that fails `repair` it and check once more.
`flat` and `records` are `typed`'s shortcuts for clean arguments.
"""

from toolrt._arguments.faults import InvalidArguments
from toolrt._arguments.fingerprint import identity
from toolrt._arguments.text import as_text

__all__ = ["InvalidArguments", "as_text", "identity"]
