"""Compiles the `parameters` option into a schema for the model and a validator for its calls."""

import dataclasses
import json
import typing
from collections.abc import Callable, Mapping
from typing import Any, Protocol, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError, SchemaError
from typing_extensions import is_typeddict

from toolrt._arguments.parse import parse_object
from toolrt._arguments.shape import Outline, Schema
from toolrt._arguments.typed import TypedParameters
from toolrt._define.annotations import local_names
from toolrt._define.typeddicts import restate

__all__ = ["Parameters", "compile_parameters", "compile_signature"]

_OBJECT_KEYWORDS = {"type", "properties", "$ref", "allOf", "anyOf", "oneOf", "additionalProperties"}


class Parameters(Protocol):
    schema: Schema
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
        return _compile_type(parameters, local_names(origin))
    raise TypeError(
        "parameters must be a pydantic model, dataclass or TypedDict class, or a JSON Schema "
        f"as a dict, not {parameters!r}"
    )


def compile_signature(fields: dict[str, Any], names: dict[str, Any]) -> Parameters:
    # Not a model, which would reserve names such as `schema` and those with a leading underscore.
    arguments = typing.TypedDict("Arguments", fields)  # type: ignore[misc]
    return _compile_type(arguments, names, is_signature=True)


def _compile_type(kind: Any, names: dict[str, Any], *, is_signature: bool = False) -> Parameters:
    """`names` are the local ones that a postponed annotation in the type may need."""
    try:
        adapter = TypeAdapter(restate(kind, names, {}))
        adapter.rebuild(_types_namespace=names)
        schema = adapter.json_schema(
            schema_generator=_SignatureSchema if is_signature else _ModelSchema
        )
    except NameError as error:
        cause = str(error).splitlines()[0]
        raise TypeError(f"every parameter needs a type that is defined: {cause}") from error
    except PydanticUserError as error:
        cause = error.message.splitlines()[0].split(" Set `arbitrary_types")[0]
        raise TypeError(
            "every parameter needs a type that can be read from JSON; anything else can reach "
            f"the body through functools.partial or ctx.userdata. {cause}"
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
