import asyncio

import pytest

from tests.arguments.helpers import refused, typed_field
from toolrt import Runtime

SUBJECT = typed_field(int).replace(on_duplicate="confirm", duplicate_key="args")


@pytest.mark.parametrize(
    ("second", "status"),
    [
        ('{"x": 1}', "needs_confirmation"),
        ('{"x": 1, "confirm_duplicate": false}', "needs_confirmation"),
        ('{"x": 1, "confirm_duplicate": "false"}', "needs_confirmation"),
        ('{"x": 1, "confirm_duplicate": null}', "needs_confirmation"),
        ('{"x": 1, "confirm_duplicate": true}', "ok"),
        ('{"x": "1", "confirm_duplicate": "true"}', "ok"),
        ('{"x": 1, "confirm\\u005fduplicate": true}', "ok"),
        ('```json\n{"x": 1, "confirm_duplicate": true}\n```', "ok"),
    ],
)
async def test_only_true_confirms_and_the_body_never_sees_it(second, status):
    async with Runtime([SUBJECT]) as rt:
        handles = [rt.submit("subject", arguments) for arguments in ('{"x": 1}', second)]
        _, result = await asyncio.gather(*(handle.reply() for handle in handles))
    assert (result.status, result.output) == (status, {"x": 1} if status == "ok" else None)


@pytest.mark.parametrize("answer", ["1", '"yes"', "[true]", 'false, "confirm_duplicate": true'])
async def test_an_unclear_answer_is_invalid(answer):
    (fault,) = await refused(SUBJECT, f'{{"x": 1, "confirm_duplicate": {answer}}}')
    assert fault.startswith("confirm_duplicate: ")


def test_the_schema_gains_and_loses_the_flag():
    assert SUBJECT.json_schema["properties"]["confirm_duplicate"]["type"] == "boolean"
    assert SUBJECT.json_schema["required"] == ["x"]
    assert list(SUBJECT.replace(on_duplicate="reject").json_schema["properties"]) == ["x"]
