"""Decides whether the model finished a call, for every provider and every bridge."""

import functools
import re

from toolrt.providers._read.draft import Draft

# Any other ending, known or not, may have cut a call short.
_GOOD = (
    "stop",
    "tool_calls",
    "tool_call",
    "tool_use",
    "function_call",
    "end_turn",
    "pause_turn",
    "compaction",
    "completed",
    "complete",
    "eos",
    "eos_token",
)
# With these the provider takes its response back, whole calls included.
_WITHDRAWN = (
    "refusal",
    "content_filter",
    "content_filtered",
    "guardrail_intervened",
    "schema_enforcement_failed",
    "malformed_model_output",
    "malformed_tool_use",
    "cancelled",
    "failed",
)


def call_finished(reason: str | None, arguments: object = None, *, followed: bool = False) -> bool:
    """Whether the model finished a call. One that it did not must be marked `incomplete`.

    It did if the response ended well. Otherwise the call has to be seen to be whole, and the
    provider must not have withdrawn the response, as it does with a refusal.

    Args:
        reason: Why the response ended, in the provider's own word, or None if that is not known.
        arguments: The JSON text as the model wrote it. A decoded object proves nothing, because
            SDKs close up cut-off text. Nor does `{}`, which servers send ahead of the real text.
        followed: The model is known to have gone on to something else after this call.
    """
    if reason and _is_one_of(_GOOD, reason):
        return True
    if reason and _is_one_of(_WITHDRAWN, reason):
        return False
    return followed or (isinstance(arguments, str) and Draft("", "", [arguments]).is_whole())


@functools.lru_cache(maxsize=64)
def _is_one_of(words: tuple[str, ...], reason: str) -> bool:
    # Some servers send the reason twice, and LangChain joins the two.
    return re.fullmatch(rf"({'|'.join(words)})\1*", reason.lower()) is not None
