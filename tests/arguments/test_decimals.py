"""A Decimal has the digits that were sent, or the call does not run."""

from decimal import Decimal

import pytest
from pydantic import BaseModel

from tests.arguments.helpers import accepted, raw, refused, typed_field

LONG = "1.000000000000000001"
TOO_MANY = "Too many digits for a number. Send it as a string"


class Payment(BaseModel):
    type: list[Decimal]
    rate: float = 1.0


@pytest.mark.parametrize(
    "number", ["19.99", "0.30000000000000004", "1.50000000000000000000", "9" * 40, f'"{LONG}"']
)
async def test_it_arrives_exactly(number):
    args = await accepted(typed_field(Decimal), f'{{"x": {number}}}')
    assert args == {"x": Decimal(number.strip('"'))}


@pytest.mark.parametrize("number", [LONG, "9007199254740993e0", "1e-400", "1e-" + "9" * 30])
async def test_a_number_that_would_be_rounded_is_refused(number):
    assert await refused(typed_field(Decimal), f'{{"x": {number}}}') == [f"x: {TOO_MANY}"]


@pytest.mark.parametrize(
    "text",
    [
        f'{{"type": [{LONG}]}}',
        f'{{"type": "[{LONG}]"}}',
        f'{{"type": [{LONG}], "confirm_duplicate": true}}',
        f'```json\n{{"type": [{LONG}]}}\n```',
    ],
)
async def test_no_repair_rounds_it_first(text):
    [fault] = await refused(raw(Payment, on_duplicate="confirm"), text)
    assert fault.endswith(f"[0]: {TOO_MANY}")


async def test_a_float_may_be_rounded():
    assert await accepted(typed_field(float), f'{{"x": {LONG}}}') == {"x": 1.0}
    assert (await accepted(raw(Payment), {"type": [], "rate": LONG})).rate == 1.0
