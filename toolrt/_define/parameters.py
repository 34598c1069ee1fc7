"""Compiles a tool's parameters into a schema for the model and a validator for its calls."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from pydantic_core import from_json, to_json

from toolrt._arguments.parse import parse_object
from toolrt._arguments.shape import Outline, Schema
from toolrt._arguments.typed import TypedParameters
from toolrt._define.pydantic_types import class_schemas, signature_schemas

__all__ = ["Parameters", "compile_parameters", "compile_signature", "copy_schema"]

_OBJECT_KEYWORDS = {"type", "properties", "$ref", "allOf", "anyOf", "oneOf", "additionalProperties"}


class Parameters(Protocol):
    schema: Schema  # `copy_schema` has accepted it.
    outline: Outline
    has_decimals: bool

    @property
    def validate(self) -> Callable[[str], Any]:
        """From JSON text to the arguments. It raises `InvalidArguments`."""


class _NoParameters:
    has_decimals = False

    def __init__(self) -> None:
        self.schema: Schema = {"type": "object", "properties": {}}
        self.outline = Outline(self.schema)

    def validate(self, text: str) -> dict[str, Any]:
        if text != "{}":
            parse_object(text)
        return {}


def compile_parameters(parameters: Any) -> Parameters:
    """Compile the `parameters` option."""
    if parameters is None:
        return _NoParameters()
    compiled = _from_raw(parameters) if isinstance(parameters, Mapping) else _from_class(parameters)
    if not any(dict in shape.types for shape in compiled.outline.root):
        raise _not_an_object()
    return compiled


def compile_signature(fields: dict[str, Any], names: dict[str, Any]) -> Parameters:
    """`names` are the local ones that a postponed annotation may need."""
    core, schema = signature_schemas(fields, names)
    closed = copy_schema({**schema, "additionalProperties": False})
    return TypedParameters(core, closed, is_signature=True)


def copy_schema(schema: Schema) -> Schema:
    """Give a deep copy, or raise `ValueError` if the schema could not be sent to a model."""
    try:
        copy: Schema = from_json(to_json(schema))
    except ValueError as error:
        raise ValueError(
            "the parameters' schema must be JSON with no lone surrogate, nested at most 200 "
            f"deep: {error}"
        ) from error
    return copy


def _from_class(kind: Any) -> Parameters:
    core, schema = class_schemas(kind)
    return TypedParameters(core, copy_schema(schema), is_signature=False)


def _from_raw(parameters: Mapping[str, Any]) -> Parameters:
    from toolrt._arguments.raw import RawParameters  # jsonschema-rs is slow to import.

    try:
        schema = json.loads(json.dumps(parameters, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the parameters' schema must be plain JSON: {error}") from error
    # Most likely the properties alone. As a schema, they would allow anything.
    if schema.keys() - {"$schema", "title", "description"} and not schema.keys() & _OBJECT_KEYWORDS:
        raise _not_an_object()
    return RawParameters(copy_schema(schema))


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r}")
    return dict(value)


def _not_an_object() -> ValueError:
    return ValueError(
        'parameters must describe an object, such as {"type": "object", "properties": {...}}. '
        "Put any other value in a property"
    )
