"""Finds and reads the public test data, which is not part of the repository."""

import json
import os
from pathlib import Path

import pytest

_BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def corpus(folder):
    """Give a folder of the corpus, or skip the test."""
    root = os.environ.get("TOOLRT_CORPUS")
    if not root:
        pytest.skip("TOOLRT_CORPUS is not set, so the public test data cannot be found")
    return Path(root) / folder


def bfcl_cases():
    """Give each BFCL case: its functions, in standard JSON Schema, and its ground-truth calls."""
    for path in sorted(corpus("bfcl").glob("*.json")):
        answers = _lines(path.parent / "possible_answer" / path.name)
        for case, answer in zip(_lines(path), answers, strict=True):
            functions = [f | {"parameters": _standard(f["parameters"])} for f in case["function"]]
            truths = (item for call in answer["ground_truth"] for item in call.items())
            yield functions, [(name, _first_answer(options)) for name, options in truths]


def _lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _standard(schema):
    schema = dict(schema)
    if (kind := schema.pop("type", "any")) != "any":
        schema["type"] = _BFCL_TYPES.get(kind, kind)
    if "properties" in schema:
        schema["properties"] = {key: _standard(sub) for key, sub in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _standard(schema["items"])
    return schema


def _first_answer(value):
    """BFCL lists the acceptable values under each key. An empty string means leaving it out."""
    if isinstance(value, list):
        return [_first_answer(item) for item in value]
    if not isinstance(value, dict):
        return value
    listed = {key: each if isinstance(each, list) else [each] for key, each in value.items()}
    return {key: _first_answer(each[0]) for key, each in listed.items() if each and each[0] != ""}
