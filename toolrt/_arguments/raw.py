"""Validates against a raw JSON Schema, through jsonschema-rs."""

from itertools import islice
from typing import Any

import jsonschema_rs

from toolrt._arguments.faults import MAX_FAULTS, InvalidArguments, fault
from toolrt._arguments.parse import parse_object
from toolrt._arguments.repair import repair
from toolrt._arguments.shape import Outline, Schema

__all__ = ["RawParameters"]


class RawParameters:
    """A JSON Schema. It is never allowed to fetch another."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._validator = jsonschema_rs.validator_for(schema, offline=True, validate_formats=False)
        self.outline = Outline(schema)

    def validate(self, text: str) -> dict[str, Any]:
        data, text = parse_object(text)
        if self._validator.is_valid(data):
            return data
        if repaired := repair(data, self.outline):
            data, text = repaired
            if self._validator.is_valid(data):
                return data
        errors = islice(self._validator.iter_errors(data), MAX_FAULTS)
        raise InvalidArguments(*(fault(e.instance_path, e.message) for e in errors))
