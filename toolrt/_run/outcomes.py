"""Builds the result for each way that a call can be answered."""

from asyncio import CancelledError
from typing import Any

from toolrt import _log
from toolrt._call import Call
from toolrt._errors import OutcomeUnknown, ToolError
from toolrt._results.content import render
from toolrt._results.media import Media
from toolrt._results.messages import Messages
from toolrt._results.result import Status, ToolResult
from toolrt._schedule.policy import Verdict

_OK = Status.OK
_REFUSALS = {
    Verdict.REJECT: (Status.REJECTED, "rejected"),
    Verdict.UNREPLACEABLE: (Status.REJECTED, "not_cancellable"),
    Verdict.CONFIRM: (Status.NEEDS_CONFIRMATION, "needs_confirmation"),
    Verdict.OVERLOADED: (Status.OVERLOADED, "overloaded"),
    Verdict.DEADLOCK: (Status.REJECTED, "deadlock"),
}
_STOPS = {  # The texts for a call that never started, and for one that was stopped.
    Status.CANCELLED: ("cancelled_waiting", "cancelled_running"),
    Status.REPLACED: ("replaced_waiting", "replaced_running"),
    Status.TIMED_OUT: ("cancelled_waiting", "timed_out"),
}


class Outcomes:
    """None of these methods raises."""

    def __init__(self, messages: Messages, max_content_chars: int) -> None:
        self.messages = messages
        self._max_chars = max_content_chars

    def say(self, call: Call, status: Status, key: str, **fields: object) -> ToolResult:
        """Give a result whose content is one of the messages."""
        return ToolResult(call.id, call.name, status, self._text(call, key, **fields))

    def returned(self, call: Call, output: Any) -> ToolResult:
        content = output
        parts: tuple[Media, ...] = ()
        try:
            if type(output) is not str:
                content, parts = render(output, self.messages)
        except BaseException as error:
            _log.error("result cannot be serialised", error, **about(call))
            content = self._text(call, "unserializable")
        call.size = size = len(content)
        if size > self._max_chars:
            content = self._cut(call, content)
        return ToolResult(call.id, call.name, _OK, content, output, parts)

    def raised(self, call: Call, error: BaseException) -> ToolResult:
        """Give the result for an exception from a body, a validator or a hook."""
        leaves = _leaves(error)
        if call.stop is not None and all(isinstance(leaf, CancelledError) for leaf in leaves):
            return self.stopped(call, started=True)
        if isinstance(error, OutcomeUnknown) and not call.tool.read_only:
            content = f"{self._text(call, 'outcome_unknown')} {_message_of(error)}".strip()
            return ToolResult(call.id, call.name, Status.UNKNOWN, content, exception=error)
        if len(leaves) == 1 and isinstance(leaves[0], ToolError):
            content = _message_of(leaves[0])
        else:
            _log.error("call failed", error, **about(call))
            content = ""
        # Cancelled from outside, as by a dying loop: to say that it failed would invite a retry.
        torn = isinstance(error, CancelledError) and call.task and call.task.cancelling()
        masked = "outcome_unknown" if torn else "error"
        content = self._cut(call, content) if content.strip() else self._text(call, masked)
        return ToolResult(call.id, call.name, Status.ERROR, content, exception=error)

    def stopped(self, call: Call, started: bool) -> ToolResult:
        assert call.stop is not None
        if call.forced:
            return self.cut_short(call)
        return self.say(call, call.stop, _STOPS[call.stop][started])

    def cut_short(self, call: Call) -> ToolResult:
        """Give the result for a call that a forced close has stopped or abandoned."""
        if not call.returned:
            return self.say(call, Status.CANCELLED, "outcome_unknown")
        # The output stays behind: the middleware that did not finish may have been a guardrail.
        call.size = 0
        return self.say(call, _OK, "unserializable")

    def refused(
        self, call: Call, verdict: Verdict, other_id: str | None = None, committed: bool = False
    ) -> ToolResult:
        """`other_id` names the call in the way, only if that is in the same conversation."""
        status, key = _REFUSALS[verdict]
        if verdict in (Verdict.OVERLOADED, Verdict.DEADLOCK):
            return self.say(call, status, key)
        if other_id is None:
            other = self.messages.say("foreign_call")
        else:
            other = self.messages.say("own_call", other_id=clip(other_id))
        if committed and verdict is Verdict.UNREPLACEABLE:
            key = "committed"
        return self.say(call, status, key, other=other)

    def running(self, call: Call, update: ToolResult) -> ToolResult:
        """Turn what `returned` made of an update into a result that says it is not the end."""
        content = self._cut(call, self._text(call, "running", update=update.content))
        return ToolResult(
            call.id, call.name, Status.RUNNING, content, update.output, update.parts, final=False
        )

    def _text(self, call: Call, key: str, **fields: object) -> str:
        return self.messages.say(key, name=clip(call.name), call_id=clip(call.id), **fields)

    def _cut(self, call: Call, content: str) -> str:
        if len(content) <= self._max_chars:
            return content
        notice = self._text(call, "truncated", length=len(content))
        return content[: max(self._max_chars - len(notice), self._max_chars // 2)] + notice


def about(call: Call) -> dict[str, Any]:
    return naming(call.name, call.id, *call.opener.conversation.key)


def naming(tool: str, call_id: str, tenant: str | None, session_id: str | None) -> dict[str, Any]:
    """The fields that name a call in a log line. A standard record refuses one called `name`."""
    return {
        "tool": clip(tool),
        "call_id": clip(call_id),
        "session_id": session_id,
        "tenant": tenant,
    }


def clip(text: str) -> str:
    """Make a name or an id that a model chose safe to quote."""
    if len(text) <= 200 and text.isprintable():
        return text
    return _log.printable(text[:200])


def _leaves(error: BaseException) -> list[BaseException]:
    leaves, pending = [], [error]
    while pending:
        current = pending.pop()
        if isinstance(current, BaseExceptionGroup):
            pending += current.exceptions
        else:
            leaves.append(current)
    return leaves


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception as fault:
        _log.error("a ToolError has no readable message", fault)
        return ""
