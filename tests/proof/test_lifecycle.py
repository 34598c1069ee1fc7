"""The lifecycle is stated in `toolrt._call`. The manual and the engine must both agree with it."""

import re
from pathlib import Path

from tests.proof import schedules
from toolrt import _call

MOVE = re.compile(r"^ +([A-Z]+) --> ([A-Z]+): (.+)$", re.MULTILINE)
STATED = MOVE.findall(_call.__doc__)


def test_the_manual_draws_the_stated_moves():
    page = Path(__file__).parents[2] / "docs/architecture.md"
    assert MOVE.findall(page.read_text(encoding="utf-8")) == STATED


def test_calls_make_every_stated_move_and_no_other(monkeypatch):
    slot, made = _call.Call.state, set()

    def move(call, state):
        if state is not _call.NEW:
            made.add((call.state.name, state.name))
        slot.__set__(call, state)

    monkeypatch.setattr(_call.Call, "state", property(slot.__get__, move))
    _, failed = schedules.run(range(300))
    assert not failed
    assert made == {(old, new) for old, new, _ in STATED}
