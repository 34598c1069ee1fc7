"""Has pydantic work out the schemas of a class or a signature."""

import dataclasses
import json
import typing
from typing import Any, TypeAlias, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, PydanticSerializationError, SchemaError
from typing_extensions import is_typeddict

from toolrt._arguments.shape import Schema
from toolrt._define.annotations import local_names
from toolrt._define.typeddicts import restate

__all__ = ["class_schemas", "signature_schemas"]

# One for pydantic-core to validate with, and one for the model to read.
Schemas: TypeAlias = tuple[CoreSchema, Schema]


class _ClassSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def encode_default(self, dft: Any) -> Any:
        encoded = super().encode_default(dft)
        try:
            json.dumps(encoded, allow_nan=False, ensure_ascii=False).encode()
        except ValueError as error:
            # No provider would take `math.inf` or a lone surrogate, so the default goes unsaid.
            raise PydanticSerializationError(str(error)) from error
        return encoded


class _SignatureSchema(_ClassSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title that repeats the name only costs tokens.


def class_schemas(kind: Any) -> Schemas:
    origin = get_origin(kind) or kind
    if isinstance(origin, type) and (
        issubclass(origin, BaseModel) or dataclasses.is_dataclass(origin) or is_typeddict(origin)
    ):
        return _generate(kind, local_names(origin), _ClassSchema)
    raise TypeError(
        "parameters must be a pydantic model, dataclass or TypedDict class, or a JSON Schema "
        f"as a dict, not {kind!r}"
    )


def signature_schemas(fields: dict[str, Any], names: dict[str, Any]) -> Schemas:
    # Not a model, which would reserve names such as `schema` and those with a leading underscore.
    arguments = typing.TypedDict("Arguments", fields)  # type: ignore[misc]
    core, schema = _generate(arguments, names, _SignatureSchema)
    del schema["title"]
    return core, schema


def _generate(kind: Any, names: dict[str, Any], generator: type[GenerateJsonSchema]) -> Schemas:
    try:
        adapter = TypeAdapter(restate(kind, names, {}))
        adapter.rebuild(_types_namespace=names)
        schema = adapter.json_schema(schema_generator=generator)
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
    return adapter.core_schema, schema
