"""The lifecycle is a table in `toolrt._call`. The manual and the engine must both agree with it."""

import re
from pathlib import Path

import pytest

from tests.proof import schedules
from toolrt import _call

MOVES = _call.WAIT, _call.GRANT, _call.BEGIN, _call.END
STATED = {pair for move in MOVES for pair in move.items()}


def test_the_manual_draws_the_stated_moves():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    drawn = re.findall(r"^ +([A-Z]+) --> ([A-Z]+): ", page, re.MULTILINE)
    assert {(old.lower(), new.lower()) for old, new in drawn} == STATED


def test_an_illegal_move_raises():
    with pytest.raises(KeyError, match="ended"):
        _call.BEGIN[_call.ENDED]


def test_calls_make_every_stated_move_and_no_other(monkeypatch):
    slot, made = _call.Call.state, set()

    def move(call, state):
        if state is not _call.NEW:
            made.add((call.state, state))
        slot.__set__(call, state)

    monkeypatch.setattr(_call.Call, "state", property(slot.__get__, move))
    _, failed = schedules.run(range(100))
    assert not failed
    assert made == STATED
