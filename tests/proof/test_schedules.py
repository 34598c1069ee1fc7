import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.proof import schedules
from toolrt import Status


@pytest.mark.parametrize("first", [0, 1000])
def test_the_promises_hold_under_seeded_schedules(first):
    statuses, failed = schedules.run(range(first, first + 1000))
    assert not failed, schedules.explain(*min(failed.items()))
    assert statuses.keys() == set(Status) - {Status.RUNNING}


@settings(max_examples=200)
@given(st.data())
def test_the_promises_hold_when_hypothesis_chooses(data):
    schedules.Schedule.draw(lambda options: data.draw(st.sampled_from(options))).check()


def test_a_schedule_always_runs_the_same_way():
    for seed in range(300):
        first, second = (schedules.Schedule.numbered(seed).check().timeline for _ in range(2))
        assert first == second


def test_the_command_reports_and_shrinks_a_failure(monkeypatch, capsys):
    monkeypatch.setattr("toolrt.Session.take_updates", lambda self: [])
    assert schedules.main(["--count", "20", "--jobs", "1", "--show", "1"]) == 1
    report, notices = capsys.readouterr()
    assert notices.count(" failed\n") > 1
    assert "Promise 2: Nobody received" in report
    assert 1 <= report.count("Call(") <= 4
