"""The schemas of a signature that has only simple types, exactly as pydantic would give them.

A program with no other kind of tool never imports pydantic's schema generator, which would be
over a third of its start-up.
"""

import inspect
import math
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias, Union, get_args, get_origin

from pydantic_core import CoreSchema, core_schema

from toolrt._arguments.shape import Schema

__all__ = ["Parameter", "Schemas", "simple_schemas"]

Schemas: TypeAlias = tuple[CoreSchema, Schema]
"""One for pydantic-core to validate with, and one for the model to read."""

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Parameter(NamedTuple):
    """One that the model fills in."""

    type: Any
    metadata: list[Any]  # What `Annotated` added to the type.
    default: Any  # `inspect.Parameter.empty` if it is required.
    description: str | None


class _NotSimple(Exception):
    pass


def simple_schemas(parameters: Mapping[str, Parameter]) -> Schemas | None:
    """Give the schemas of a signature, or None if it takes pydantic to work them out."""
    fields, properties, required = {}, {}, []
    for name, parameter in parameters.items():
        try:
            core, properties[name] = _of_parameter(parameter)
        except _NotSimple:
            return None
        fields[name] = core_schema.typed_dict_field(core, required=core["type"] != "default")
        if fields[name]["required"]:
            required.append(name)
    schema = {"properties": properties, "required": required, "type": "object"}
    if not required:
        del schema["required"]
    return core_schema.typed_dict_schema(fields), schema


def _of_parameter(parameter: Parameter) -> Schemas:
    if not all(isinstance(note, str) for note in parameter.metadata):
        raise _NotSimple
    core, schema = _of_type(parameter.type)
    if parameter.default is not inspect.Parameter.empty:
        if not _is_json_scalar(parameter.default):
            raise _NotSimple
        core = core_schema.with_default_schema(core, default=parameter.default)
        schema["default"] = parameter.default
    if parameter.description:
        schema["description"] = parameter.description
    return core, dict(sorted(schema.items()))


def _of_type(hint: Any) -> Schemas:
    origin, members = get_origin(hint), get_args(hint)
    if type(hint) is type and hint in _JSON_TYPES:
        scalar: Any = {"type": hint.__name__}
        return scalar, {"type": _JSON_TYPES[hint]}
    if origin is list and len(members) == 1:
        core, schema = _of_type(members[0])
        return core_schema.list_schema(core), {"items": schema, "type": "array"}
    if origin in (Union, UnionType) and len(members) == 2 and members[1] is NoneType:
        core, schema = _of_type(members[0])
        return core_schema.nullable_schema(core), {"anyOf": [schema, {"type": "null"}]}
    if origin is Literal and members and all(type(word) is str for word in members):
        listed = {"enum": list(members)} if members[1:] else {"const": members[0]}
        return core_schema.literal_schema(list(members)), {**listed, "type": "string"}
    raise _NotSimple


def _is_json_scalar(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is str:
        return value.isprintable()  # Which a lone surrogate is not.
    return type(value) in (int, bool, NoneType)
