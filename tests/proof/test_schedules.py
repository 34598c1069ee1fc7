import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.effort import cases
from tests.proof import schedules
from toolrt import Status


@pytest.mark.parametrize("first", [0, 1000])
def test_the_promises_hold_under_seeded_schedules(first):
    statuses, failed = schedules.run(range(first, first + cases(400, full=1000)))
    assert not failed, schedules.explain(*min(failed.items()))
    assert statuses.keys() == set(Status) - {Status.RUNNING}


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(8303, id="a thread returns just as it is abandoned"),
        pytest.param(163413, id="a forced close stops middleware after a swallowed cancel"),
        pytest.param(715794, id="a listener interrupts on the first update"),
    ],
)
def test_the_promises_hold_in_rare_schedules(seed):
    statuses, failed = schedules.run([seed])
    assert statuses
    assert not failed, schedules.explain(seed, failed[seed])


@settings(max_examples=cases(40, full=200))
@given(st.data())
def test_the_promises_hold_when_hypothesis_chooses(data):
    schedules.Schedule.draw(lambda options: data.draw(st.sampled_from(options))).check()


def test_a_schedule_always_runs_the_same_way():
    for seed in range(cases(60, full=300)):
        first, second = (schedules.Schedule.numbered(seed).check().timeline for _ in range(2))
        assert first == second


def test_the_command_reports_and_shrinks_a_failure(monkeypatch, capsys):
    monkeypatch.setattr("toolrt.Session.take_updates", lambda self: [])
    assert schedules.main(["--count", "20", "--jobs", "1", "--show", "1"]) == 1
    report, notices = capsys.readouterr()
    assert notices.count(" failed\n") > 1
    assert "Promise 2: Nobody received" in report
    assert 1 <= report.count("Call(") <= 4
