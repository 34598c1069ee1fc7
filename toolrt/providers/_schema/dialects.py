"""The subset of JSON Schema that each provider takes."""

import re
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, eq=False, kw_only=True)
class Dialect:
    """A constraint that is not listed here moves to the description, and is enforced locally."""

    title: str
    verbatim: bool = False  # Takes any JSON Schema below the root.
    keywords: frozenset[str] = frozenset()
    formats: frozenset[str] = frozenset()
    enum_types: tuple[type, ...] = (str, int, float, bool, type(None))
    bad_pattern: re.Pattern[str] | None = None
    max_min_items: float = float("inf")
    refs: Literal["recursive", "acyclic", "inline"] = "recursive"
    lone_refs: bool = False  # Nothing may stand beside a $ref.
    typed: bool = False  # Every value needs a type.
    closed: bool = False  # Every object lists all its keys.
    all_required: bool = False  # An optional property has to be a nullable one.
    openapi: bool = False  # Google's subset of OpenAPI 3.0.
    names: re.Pattern[str] | None = None  # What a parameter may be called.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FORMATS = _words("date-time time date duration email hostname ipv4 ipv6 uuid")

PLAIN = Dialect(title="this provider", verbatim=True)

ANTHROPIC = replace(PLAIN, title="Anthropic", names=re.compile(r"[A-Za-z0-9_.-]{1,64}"))

OPENAI_STRICT = Dialect(
    title="OpenAI's strict mode",
    keywords=_words(
        "pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minItems maxItems"
    ),
    formats=_FORMATS,
    bad_pattern=re.compile(r"\(\?<?[=!]"),
    lone_refs=True,
    typed=True,
    closed=True,
    all_required=True,
)

ANTHROPIC_STRICT = Dialect(
    title="Anthropic's strict mode",
    keywords=_words("pattern default minItems"),
    formats=_FORMATS | {"uri"},
    bad_pattern=re.compile(r"\(\?<?[=!]|\\[1-9bBk]"),
    max_min_items=1,
    refs="acyclic",
    names=ANTHROPIC.names,
    typed=True,
    closed=True,
)

BEDROCK_STRICT = replace(ANTHROPIC_STRICT, title="Bedrock's strict mode")

GEMINI = Dialect(
    title="Gemini",
    keywords=_words("minimum maximum minItems maxItems prefixItems additionalProperties"),
    formats=_words("date-time date time"),
    enum_types=(str, int, float),
    lone_refs=True,
)

GEMINI_LIVE = Dialect(
    title="Gemini Live",
    keywords=_words("default pattern minimum maximum minItems maxItems minLength maxLength"),
    formats=_words("date-time"),
    enum_types=(str,),
    refs="inline",
    typed=True,
    openapi=True,
    names=re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}"),
)
