"""A body runs only for a whole, valid and permitted call."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jsonschema_rs

from toolrt.testing._promises.facts import Facts, Fault
from toolrt.testing._records import UNSEEN, CallRecord, alike
from toolrt.testing._scenario import AnyTool

# The keywords that pydantic and JSON Schema read alike. They differ on patterns and formats.
_PLAIN = {
    "type", "enum", "const", "required", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems",
}  # fmt: skip


def check(facts: Facts) -> Iterator[Fault]:
    validators: dict[AnyTool, Any] = {}
    for call, tool in facts.admitted.items():
        if tool not in validators:
            validators[tool] = _compile(json.dumps(tool.json_schema))
        if (reason := _objection(call, tool) or _invalid(call, validators[tool])) is not None:
            yield 5, f"{call} was admitted, although {reason}."


def _objection(call: CallRecord, tool: AnyTool) -> str | None:
    request = call.delivery.request
    if request.incomplete:
        return "it was incomplete"
    if call.delivery.sent.data is None:
        return "its arguments were not one whole object"
    if request.approved is False:
        return "it was denied"
    needed = tool.needs_approval
    if callable(needed):
        needed = not request.approved and call.arguments is not UNSEEN and needed(call.arguments)
    return "nobody had approved it" if needed and not request.approved else None


def _invalid(call: CallRecord, validator: Any) -> str | None:
    """Find a value that breaks the schema, and that reached the body without being repaired."""
    sent: Any = call.delivery.sent.data
    got = call.arguments
    fields = got if isinstance(got, dict) else getattr(got, "__dict__", None)
    try:
        if fields is None or validator.is_valid(sent):
            return None
    except ValueError:  # A body may send a mapping that is not plain JSON.
        return None
    for error in validator.iter_errors(sent):
        if error.schema_path and error.schema_path[-1] in _PLAIN:
            if not error.instance_path:
                unrepaired = isinstance(got, dict) and got.keys() <= sent.keys()
            else:
                key = error.instance_path[0]
                unrepaired = sent[key] is not None and bool(alike(fields.get(key), sent[key]))
            if unrepaired:
                return f"its arguments break the schema: {error.message}"
    return None


@lru_cache(maxsize=256)
def _compile(schema: str) -> Any:
    try:
        return jsonschema_rs.validator_for(json.loads(schema), offline=True)
    except ValueError:  # Such as tuple `items` with no draft named.
        return jsonschema_rs.validator_for({})
