"""Compiles the `parameters` option into a schema for the model and a validator for its calls."""

import dataclasses
import json
import sys
import typing
from collections.abc import Callable, Mapping
from typing import Any, Protocol, get_origin

from pydantic import BaseModel, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError, SchemaError
from typing_extensions import TypedDict, is_typeddict

from toolrt._arguments.parse import parse_object
from toolrt._arguments.shape import Outline, Schema
from toolrt._arguments.typed import TypedParameters

__all__ = ["Parameters", "compile_parameters", "compile_type"]

_OBJECT_KEYWORDS = {"type", "properties", "$ref", "allOf", "anyOf", "oneOf", "additionalProperties"}


class Parameters(Protocol):
    schema: Schema
    outline: Outline

    @property
    def validate(self) -> Callable[[str], Any]:
        """From JSON text to the arguments. It raises `InvalidArguments`."""


class _NoParameters:
    def __init__(self) -> None:
        self.schema: Schema = {"type": "object", "properties": {}}
        self.outline = Outline(self.schema)

    def validate(self, text: str) -> dict[str, Any]:
        if text != "{}":
            parse_object(text)
        return {}


class _ModelSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def encode_default(self, dft: Any) -> Any:
        encoded = super().encode_default(dft)
        try:
            json.dumps(encoded, allow_nan=False)
        except ValueError as error:
            # A default such as `math.inf` is left out, or no provider would take the schema.
            raise PydanticSerializationError(str(error)) from error
        return encoded


class _SignatureSchema(_ModelSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title that repeats the name only costs tokens.


def compile_parameters(parameters: Any) -> Parameters:
    if parameters is None:
        return _NoParameters()
    if isinstance(parameters, Mapping):
        return _compile_raw(parameters)
    origin = get_origin(parameters) or parameters
    if isinstance(origin, type) and (
        issubclass(origin, BaseModel) or dataclasses.is_dataclass(origin) or is_typeddict(origin)
    ):
        return compile_type(_readable(parameters), is_signature=False)
    raise TypeError(
        "parameters must be a pydantic model, dataclass or TypedDict class, or a JSON Schema "
        f"as a dict, not {parameters!r}"
    )


def compile_type(annotation: Any, *, is_signature: bool) -> Parameters:
    try:
        adapter = TypeAdapter(annotation)
        adapter.rebuild()
        schema = adapter.json_schema(
            schema_generator=_SignatureSchema if is_signature else _ModelSchema
        )
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        cause = error.message.splitlines()[0].split(" Set `arbitrary_types")[0]
        raise TypeError(
            f"every parameter needs a type that is defined and can be read from JSON. {cause}"
        ) from error
    except SchemaError as error:
        raise ValueError(f"a parameter has a wrong constraint. {error}") from error
    if "$ref" in schema:  # A recursive model. Providers want the object itself at the top.
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    if is_signature:
        del schema["title"]
        schema["additionalProperties"] = False
    return _describing_object(
        TypedParameters(adapter.core_schema, schema, is_signature=is_signature)
    )


def _readable(kind: Any) -> Any:
    """Restate a `typing.TypedDict`, which pydantic refuses on Python 3.11."""
    if sys.version_info >= (3, 12) or not typing.is_typeddict(kind):
        return kind
    try:
        hints = typing.get_type_hints(kind, include_extras=True)
    except NameError as error:
        raise TypeError(f"every parameter needs a type that is defined: {error}") from error
    for key, hint in hints.items():
        if get_origin(hint) not in (typing.Required, typing.NotRequired):
            hints[key] = hint if key in kind.__required_keys__ else typing.NotRequired[hint]
    restated = TypedDict(kind.__name__, hints)  # type: ignore[misc]
    restated.__doc__ = kind.__doc__
    if hasattr(kind, "__pydantic_config__"):
        restated.__pydantic_config__ = kind.__pydantic_config__  # type: ignore[attr-defined]
    return restated


def _compile_raw(parameters: Mapping[str, Any]) -> Parameters:
    from toolrt._arguments.raw import RawParameters

    try:
        schema = json.loads(json.dumps(parameters, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the parameters' schema must be plain JSON: {error}") from error
    if schema.keys() - {"$schema", "title", "description"} and not schema.keys() & _OBJECT_KEYWORDS:
        raise _not_an_object()
    return _describing_object(RawParameters(schema))


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r}")
    return dict(value)


def _describing_object(parameters: Parameters) -> Parameters:
    if not any(dict in shape.types for shape in parameters.outline.root):
        raise _not_an_object()
    return parameters


def _not_an_object() -> ValueError:
    return ValueError(
        'parameters must describe an object, such as {"type": "object", "properties": {...}}. '
        "Put any other value in a property"
    )
