"""Validates against a raw JSON Schema, through jsonschema-rs."""

from typing import Any

import jsonschema_rs

from toolrt._arguments.explain import Explainer
from toolrt._arguments.faults import InvalidArguments, fault
from toolrt._arguments.parse import parse_object
from toolrt._arguments.repair import repair
from toolrt._arguments.shape import Outline, Schema

__all__ = ["RawParameters"]

# A schema that names no draft may still use an older one's tuple `items`. The newest draft that
# can read it ignores the fewest of its keywords.
_OLDER_DRAFTS = (
    "https://json-schema.org/draft/2019-09/schema",
    "http://json-schema.org/draft-07/schema#",
)


class RawParameters:
    """A JSON Schema. It is never allowed to fetch another."""

    has_decimals = False

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        drafted, validator = _compile(schema)
        self.outline = Outline(drafted)
        self._is_valid = validator.is_valid
        self.explain = Explainer(drafted, self.outline).explain

    def validate(self, text: str) -> dict[str, Any]:
        data, text = parse_object(text)
        if self._is_valid(data):
            return data
        if repaired := repair(data, self.outline):
            data, text = repaired
            if self._is_valid(data):
                return data
        raise InvalidArguments(*self.explain(data, len(text)))


def _compile(schema: Schema) -> tuple[Schema, jsonschema_rs.Validator]:
    problems = []
    older = () if "$schema" in schema else _OLDER_DRAFTS
    for drafted in (schema, *({"$schema": draft, **schema} for draft in older)):
        try:
            return drafted, jsonschema_rs.validator_for(
                drafted, offline=True, validate_formats=False
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            path = getattr(error, "instance_path", ())
            problems.append(fault(["schema", *path], getattr(error, "message", str(error))))
    raise ValueError(
        "parameters must be a valid JSON Schema, with all that it refers to under its own $defs, "
        f"because nothing is fetched. {problems[0]}"
    )
