"""Has pydantic work out the schemas of a class or a signature."""

import dataclasses
import inspect
import json
import typing
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeAlias, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import CoreSchema, PydanticSerializationError, SchemaError, from_json, to_json
from typing_extensions import is_typeddict

from toolrt._arguments.shape import Outline, Schema
from toolrt._arguments.typed import ignores_extras_by_default, walk
from toolrt._define.annotations import Scope, local_names
from toolrt._define.callables import signature_of, unwrapped
from toolrt._define.typeddicts import restate

__all__ = ["class_schemas", "output_schema", "signature_schemas"]

_CLASSES = ("model", "dataclass", "typed-dict")

# One for pydantic-core to validate with, and one for the model to read.
Schemas: TypeAlias = tuple[CoreSchema, Schema]


class _PlainSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def encode_default(self, dft: Any) -> Any:
        encoded = super().encode_default(dft)
        try:
            json.dumps(encoded, allow_nan=False, ensure_ascii=False).encode()
        except ValueError as error:
            # No provider would take `math.inf` or a lone surrogate, so the default goes unsaid.
            raise PydanticSerializationError(str(error)) from error
        return encoded


class _ClassSchema(_PlainSchema):
    def model_schema(self, schema: Any) -> Schema:
        return _closed(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: Any) -> Schema:
        return _closed(super().dataclass_schema(schema), schema)

    def typed_dict_schema(self, schema: Any) -> Schema:
        return _closed(super().typed_dict_schema(schema), schema)


def _closed(schema: Schema, core: CoreSchema) -> Schema:
    """Tell the model where an unknown key is refused."""
    if ignores_extras_by_default(core):
        schema.setdefault("additionalProperties", False)
    return schema


class _SignatureSchema(_ClassSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title that repeats the name only costs tokens.


class _OutputSchema(_PlainSchema):
    def generate_inner(self, schema: Any) -> Schema:
        generated = super().generate_inner(schema)
        # The body may return a subclass, which has more fields.
        resolved = self.resolve_ref_schema(generated) if schema["type"] in _CLASSES else {}
        if resolved.get("additionalProperties") is False:
            del resolved["additionalProperties"]
        return generated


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


def output_schema(function: Callable[..., Any]) -> Schema | None:
    """Describe the JSON of a function's results, if its annotation says that each is an object."""
    try:
        function = unwrapped(function)
        returns = signature_of(function).return_annotation
        parameter = inspect.Parameter("it", inspect.Parameter.KEYWORD_ONLY, annotation=returns)
        kind = Scope(function).resolve(parameter)
        if get_origin(kind) in (Awaitable, Coroutine):
            kind = get_args(kind)[-1]
        core, schema = _generate(kind, {}, _OutputSchema, "serialization")
        shapes = Outline(schema).root
        if not shapes or any(shape.types != {dict} for shape in shapes) or _is_reshaped(core):
            return None
        copy: Schema = from_json(to_json({**schema, "type": "object"}))
    except Exception:  # The annotation was written for type checkers, and may be anything.
        return None
    return copy


def _is_reshaped(core: Any) -> bool:
    """Whether an annotation asks for an alias or a serialiser that the result will not get.

    A result is written by its value, so only a pydantic class brings those with it.
    """
    definitions = {each["ref"]: each for each in core.get("definitions", ())}
    for node in walk(
        core["schema"] if definitions else core,
        definitions,
        skip=lambda node: "__pydantic_serializer__" in vars(node.get("cls", object)),
    ):
        serialiser = node.get("serialization", {}).get("function")
        module = getattr(serialiser, "__module__", None) or ""
        if "serialization_alias" in node or node.get("computed_fields"):
            return True
        if serialiser and not module.startswith("pydantic."):
            return True
    return False


def _generate(
    kind: Any,
    names: dict[str, Any],
    generator: type[GenerateJsonSchema],
    mode: JsonSchemaMode = "validation",
) -> Schemas:
    try:
        adapter = TypeAdapter(restate(kind, names, {}))
        adapter.rebuild(_types_namespace=names)
        schema = adapter.json_schema(schema_generator=generator, mode=mode)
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
