"""What a coordinator may ask `decide`, and the scheduler never does."""

from toolrt.coordination import Verdict, decide


def test_a_call_with_no_duplicate_runs():
    assert decide("reject", [], confirmed=False) == (Verdict.RUN, None)


def test_allow_runs_whoever_holds_the_key():
    assert decide("allow", [object()], confirmed=False) == (Verdict.RUN, None)
