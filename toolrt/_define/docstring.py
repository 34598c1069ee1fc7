"""Takes a tool's description, and its parameters', from a docstring."""

import inspect
import re

__all__ = ["read_docstring"]

_HEADING = r"(?:Args|Arguments|Parameters|Params|Returns|Yields|Raises)"
_INDENTED_LINE = r"(?:\n+[ \t]+.*)"
# These are cut out here because docstring-parser's own description leaves out whatever follows
# the first of them, and that is often advice meant for the model.
_SECTION = re.compile(
    rf"^{_HEADING}:[ \t]*{_INDENTED_LINE}+\n*"  # Google
    rf"|^{_HEADING}\n---+(?:\n(?!.+\n---).*)*\n*"  # NumPy
    rf"|^[:@](?:param|arg|type|returns?|rtype|raises?)\b.*{_INDENTED_LINE}*\n*",  # Sphinx, Epydoc
    re.MULTILINE,
)


def read_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Give the description, and the descriptions of the parameters by name."""
    text = inspect.cleandoc(docstring or "").strip()
    sections = _SECTION.findall(text)
    if not sections:
        return text, {}

    import docstring_parser

    try:
        parameters = docstring_parser.parse("".join(["Summary.\n\n", *sections])).params
    except docstring_parser.ParseError:
        return text, {}
    # A name may come with a bullet, in backticks, or as one of several: "x, y : int".
    described = {
        name.strip("-*` "): each.description
        for each in parameters
        if each.description
        for name in each.arg_name.split(",")
    }
    if not described:  # In a style that was not understood, the model can read it as it is.
        return text, {}
    return _SECTION.sub("", text).strip(), described
