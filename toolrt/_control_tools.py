"""Two tools with which a model manages its own conversation's calls."""

from typing import Any

from toolrt._arguments.parse import parse_object
from toolrt._define.decorator import tool
from toolrt._errors import CancelUnknownError, NotCancellableError, ToolError
from toolrt._run.context import RunContext
from toolrt._run.outcomes import clip
from toolrt._session.cancelling import cancel_by_id
from toolrt._session.handle import snapshot


@tool
async def list_running_calls(ctx: RunContext[Any]) -> list[dict[str, Any]]:
    """List the tool calls in this conversation that have not finished."""
    return [
        {
            "call_id": call.id,
            "name": call.name,
            # As the model sent them: middleware or the body may have put secrets in `args`.
            "arguments": parse_object(call.text)[0],
            "state": snapshot(call).state,
            "cancellable": snapshot(call).cancellable,
        }
        for call in ctx._call.opener.conversation.calls
        # A nested call's arguments came from a body, and are not for the model.
        if call.name != ctx.name and call.parent_id is None
    ]


@tool
async def cancel_call(call_id: str, ctx: RunContext[Any]) -> str:
    """Cancel a tool call in this conversation that has not finished.

    Args:
        call_id: The call's id, from list_running_calls.
    """
    messages = ctx._call.opener.engine.settings.messages
    fields = {"name": ctx.name, "call_id": ctx.call_id, "other_id": clip(call_id)}
    try:
        stopped = await cancel_by_id(ctx._call.opener, call_id, besides=ctx._call)
    except NotCancellableError:
        raise ToolError(messages.say("cancel_refused", **fields)) from None
    except CancelUnknownError:
        raise ToolError(messages.say("cancel_unknown", **fields)) from None
    return messages.say("cancel_done" if stopped else "cancel_not_running", **fields)


for _tool in (list_running_calls, cancel_call):
    _tool.execute.manages_calls = True  # type: ignore[attr-defined]
