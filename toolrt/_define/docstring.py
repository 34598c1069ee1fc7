"""Takes a tool's description, and its parameters', from a docstring."""

import inspect
import re

__all__ = ["read_docstring"]

# A Google heading, a NumPy underline, or a Sphinx or Epydoc field.
_SECTION = re.compile(r"^(?:[A-Z][A-Za-z ]*:[ \t]*$|---+[ \t]*$|[:@]\w+.*:)", re.MULTILINE)


def read_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Give the description, and the descriptions of the parameters by name."""
    text = inspect.cleandoc(docstring or "").strip()
    if not _SECTION.search(text):
        return text, {}

    import docstring_parser

    try:
        # The first line is taken as not indented, which would misplace a leading "Args:".
        parsed = docstring_parser.parse("\n" + text)
    except docstring_parser.ParseError:
        return text, {}
    described = {p.arg_name: p.description for p in parsed.params if p.description}
    return (parsed.description or "").strip(), described
