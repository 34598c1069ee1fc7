"""What must hold for any arguments, and a harness that has atheris look for an exception to it.

pip install atheris
python -m tests.arguments.fuzz -max_total_time=120
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import jsonschema
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from toolrt import tool
from toolrt._arguments import InvalidArguments, as_text, fingerprint, identity


class Leaf(TypedDict):
    kind: Literal["leaf"]
    a: int


class Branch(TypedDict, total=False):
    kind: Literal["branch"]
    a: "list[Leaf | Branch]"
    b: float


@tool
async def flat(a: int, b: float = 0, c: bool | None = None, kind: str = ""):
    pass


@tool(on_duplicate="confirm")
async def nested(a: Leaf | Branch | None = None, b: dict[str, list[int]] | None = None, c: Any = 0):
    pass


KEYWORDS = {
    "type": "object",
    "properties": {
        "a": {"type": "array", "prefixItems": [{"type": "boolean"}], "items": {"$ref": "#"}},
        "b": {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}, {"enum": ["leaf"]}]},
    },
    "patternProperties": {"^c": {"not": {"type": "string"}}},
    "if": {"required": ["kind"]},
    "then": {"required": ["b"]},
}
SUBJECTS = [
    flat,
    nested,
    nested.replace(parameters=nested.replace(on_duplicate="allow").json_schema),
    flat.replace(parameters=KEYWORDS),
]
JUDGES = {subject: jsonschema.Draft202012Validator(subject.json_schema) for subject in SUBJECTS}
SEEDS = [
    '{"a": 1, "b": 1.5e3, "c": true, "kind": "\\u00e9"}',
    '{"a": {"kind": "branch", "a": [{"kind": "leaf", "a": "1"}], "b": null}}',
    '```json\n{"b": {"k": "[1, 2]"}, "c": [NaN], "confirm_duplicate": "true"}\n```',
    '"{\\"a\\": [\\"true\\", {\\"b\\": 1, \\"b\\": 1}]}"',
]


def check(arguments):
    """Only `InvalidArguments` is raised, and what is accepted is JSON that meets the schema."""
    for subject, judge in JUDGES.items():
        plan = subject._plan
        try:
            text = as_text(arguments, 1 << 20)
            identity(text)
            if subject.on_duplicate == "confirm":
                text, _ = plan.split_confirmation(text)
            args = plan.validate(text)
        except InvalidArguments as error:
            faults = error.faults
        else:
            fingerprint(args)
            written = json.dumps(to_jsonable_python(args), allow_nan=False)
            with suppress(RecursionError):  # The judge cannot go 200 levels deep.
                judge.validate(json.loads(written))
            continue
        assert 1 <= len(faults) <= 10
        assert all(len(fault) < 500 and len(fault.splitlines()) == 1 for fault in faults)


if __name__ == "__main__":
    import atheris

    atheris.instrument_all()
    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(SEEDS):
            Path(folder, str(number)).write_text(seed)
        atheris.Setup([*sys.argv, folder], check)
        atheris.Fuzz()
