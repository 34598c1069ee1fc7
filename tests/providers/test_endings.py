"""A call runs only if it is seen to be whole, or its response is known to have ended well."""

import pytest
from google.genai.types import FinishReason

from toolrt.providers import call_finished


@pytest.mark.parametrize(
    "reason", ["stop", "tool_calls", "tool_use", "end_turn", FinishReason.STOP, "stopstop"]
)
def test_a_good_ending_finishes_any_call(reason):
    assert all(call_finished(reason, arguments) for arguments in (None, "", {}))


@pytest.mark.parametrize(
    "reason", [None, "", "length", "lengthlength", "stoplength", "network_error", "stop_sequence"]
)
def test_after_any_other_ending_the_call_must_be_seen_to_be_whole(reason):
    for arguments in (None, "", "{}", "{ }", '{"euros": 10', '{"note": "}', {"euros": 10}):
        assert not call_finished(reason, arguments)
    out_of_tokens = reason in ("length", "lengthlength")  # Then a server may have closed it up.
    assert call_finished(reason, '{"euros": 1000}') != out_of_tokens
    assert call_finished(reason, {"euros": 1000}, followed=True)


@pytest.mark.parametrize("reason", ["refusal", "content_filter", "content_filtercontent_filter"])
def test_a_refusal_withdraws_whole_calls_too(reason):
    assert not call_finished(reason, '{"euros": 1000}', followed=True)
