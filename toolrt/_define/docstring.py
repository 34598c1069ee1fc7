"""Takes a tool's description, and its parameters', from a docstring."""

import inspect
import re

__all__ = ["read_docstring"]

_PARAMETERS = r"(?:(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params)|Kwargs)"
_HEADING = rf"(?:{_PARAMETERS}|Returns|Yields|Raises)"
_INDENTED_LINE = r"(?:\n+[ \t]+.*)"
# These are cut out here because docstring-parser's own description leaves out whatever follows
# the first of them, and that is often advice meant for the model.
_SECTION = re.compile(
    rf"^{_HEADING}:[ \t]*{_INDENTED_LINE}+\n*"  # Google
    rf"|^{_HEADING}\n---+(?:\n(?!.+\n---).*)*\n*"  # NumPy
    rf"|^[:@](?:param|arg|type|returns?|rtype|raises?)\b.*{_INDENTED_LINE}*\n*",  # Sphinx, Epydoc
    re.MULTILINE,
)
_PARAMETER_HEADING = re.compile(rf"\A{_PARAMETERS}(?::|\n-+)")
# A heading on a docstring's first line has no indent, so its entries lose theirs in the dedent.
_LOST_INDENT = re.compile(rf"\A{_PARAMETERS}:[ \t]*(?=\n\S)(?:\n.+)+")


def read_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Give the description, and the descriptions of the parameters by name."""
    text = inspect.cleandoc(docstring or "").strip()
    indented = _LOST_INDENT.sub(lambda match: match[0].replace("\n", "\n    "), text)
    sections = _SECTION.findall(indented)
    # docstring-parser knows only some of the headings, and keeps one section of each name.
    lists = [
        _PARAMETER_HEADING.sub(_usual_heading, each)
        for each in sections
        if _PARAMETER_HEADING.match(each)
    ]
    found = [_described(each) for each in lists or ["".join(sections)] if each]
    described = {name: words for each in found for name, words in each.items()}
    if not found or not all(found):  # The model can read what was not understood as it is.
        return text, described
    return _SECTION.sub("", indented).strip(), described


def _usual_heading(match: re.Match[str]) -> str:
    return "Args:" if match[0].endswith(":") else "Parameters\n----------"


def _described(section: str) -> dict[str, str]:
    import docstring_parser

    try:
        parameters = docstring_parser.parse(f"Summary.\n\n{section}").params
    except docstring_parser.ParseError:
        return {}
    # A name may come with a bullet, in backticks, or as one of several: "x, y : int".
    return {
        name.strip("-*` "): each.description
        for each in parameters
        if each.description
        for name in each.arg_name.split(",")
    }
