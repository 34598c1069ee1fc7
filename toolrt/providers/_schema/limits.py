"""The documented size limits of the strict modes, checked here so that the error names a tool."""

from collections import Counter
from collections.abc import Iterator

from toolrt.providers._schema.keywords import Schema
from toolrt.providers._schema.source import Inexpressible

# What is counted: the keyword to blame, and the limit.
_OPENAI = {
    "properties": ("properties", 5000),
    "levels of objects": ("properties", 10),
    "enum values": ("enum", 1000),
    "characters of names and values": ("properties", 120_000),
    "characters in an enum of over 250 values": ("enum", 15_000),
}
_ANTHROPIC = {
    "strict tools in one request": ("strict", 20),
    "optional parameters in one request": ("required", 24),
    "parameters with a union type in one request": ("anyOf", 16),
}


def check_openai(schema: Schema) -> None:
    counts: Counter[str] = Counter()
    for node, level in _nodes(schema):
        values = node.get("enum", ())
        names = [*node.get("properties", ()), *node.get("$defs", ())]
        length = sum(len(value) for value in values if isinstance(value, str))
        counts["properties"] += len(node.get("properties", ()))
        counts["enum values"] += len(values)
        counts["characters of names and values"] += length + sum(map(len, names))
        counts["levels of objects"] = max(counts["levels of objects"], level)
        if len(values) > 250:
            counts |= Counter({"characters in an enum of over 250 values": length})
    _check(counts, _OPENAI)


class AnthropicBudget:
    """Anthropic's limits are on all the strict tools of a request together."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def spend(self, schema: Schema) -> None:
        counts = self._counts
        counts["strict tools in one request"] += 1
        for node, _ in _nodes(schema):
            for name, sub in node.get("properties", {}).items():
                union = "anyOf" in sub or isinstance(sub.get("type"), list)
                counts["optional parameters in one request"] += name not in node.get("required", ())
                counts["parameters with a union type in one request"] += union
        _check(counts, _ANTHROPIC)


def _check(counts: Counter[str], limits: dict[str, tuple[str, int]]) -> None:
    for what, (keyword, limit) in limits.items():
        if counts[what] > limit:
            raise Inexpressible(keyword, "#", f"makes {counts[what]:,} {what}, over {limit:,}")


def _nodes(node: Schema, level: int = 0) -> Iterator[tuple[Schema, int]]:
    """Give every node of a strict schema, and how many objects deep it is."""
    level += "properties" in node
    yield node, level
    items = [node["items"]] if "items" in node else []
    for sub in (*node.get("properties", {}).values(), *node.get("anyOf", ()), *items):
        yield from _nodes(sub, level)
    for sub in node.get("$defs", {}).values():
        yield from _nodes(sub, 1)
