"""Decides whether the model finished a call, for every provider and every bridge."""

import functools
import re

from toolrt.providers._read.draft import Draft

# Any other ending, known or not, may have cut a call short.
_GOOD = """
    stop tool_calls tool_call tool_use function_call end_turn pause_turn compaction
    completed complete eos eos_token
"""
# Some servers close up the text when tokens run out, so it only looks whole.
_OUT_OF_TOKENS = "length model_length max_tokens max_output_tokens model_context_window_exceeded"
# With these the provider takes its response back, whole calls included.
_WITHDRAWN = """
    refusal content_filter content_filtered guardrail_intervened cancelled failed
    safety recitation blocklist prohibited_content spii model_armor escalation
    schema_enforcement_failed malformed_model_output malformed_tool_use malformed_function_call
    malformed_response unexpected_tool_call
"""


def call_finished(reason: str | None, arguments: object = None, *, followed: bool = False) -> bool:
    """Whether the model finished a call. One that it did not must be marked `incomplete`.

    It did if the response ended well. Otherwise the call has to be seen to be whole, and the
    provider must not have withdrawn the response, as it does with a refusal.

    Args:
        reason: Why the response ended, in the provider's own word, or None if that is not known.
        arguments: The JSON text as the model wrote it. A decoded object proves nothing, because
            SDKs close up cut-off text. Nor does `{}`, which servers send ahead of the real text,
            nor any text once the tokens have run out.
        followed: The model is known to have gone on to something else after this call.
    """
    if reason:
        if _is_one_of(_GOOD, reason):
            return True
        if _is_one_of(_WITHDRAWN, reason):
            return False
        if _is_one_of(_OUT_OF_TOKENS, reason):
            return followed
    return followed or (isinstance(arguments, str) and Draft("", "", [arguments]).is_whole())


def last_word(earlier: str, later: str) -> str:
    """Give the reason that counts of two. A proxy may add its own `stop` to a bad ending."""
    return earlier if _is_one_of(_OUT_OF_TOKENS + _WITHDRAWN, earlier) else later


@functools.lru_cache(maxsize=64)
def _is_one_of(words: str, reason: str) -> bool:
    # Some servers send the reason twice, and LangChain joins the two.
    return re.fullmatch(rf"({'|'.join(words.split())})\1*", reason.lower()) is not None
