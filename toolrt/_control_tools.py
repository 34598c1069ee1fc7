"""Two tools with which a model manages its own conversation's calls."""

from typing import Any

from toolrt._arguments import parse_object
from toolrt._define.decorator import tool
from toolrt._define.options import ToolFlag
from toolrt._define.tool import RunContext
from toolrt._errors import CancelUnknownError, NotCancellableError, ToolError
from toolrt._log import clip
from toolrt._reports import CallSnapshot, snapshot_fields
from toolrt._session import Session


# They take no slot, or they would wait behind the very call that they are to list or cancel.
@tool(flags=ToolFlag.NO_SLOT, read_only=True)
async def list_running_calls(ctx: RunContext[Any]) -> list[dict[str, Any]]:
    """List the tool calls in this conversation that have not finished."""
    session: Session[Any] = ctx.session
    return [
        {
            "call_id": call.id,
            "name": call.name,
            # As the model sent them: middleware or the body may have put secrets in `args`.
            "arguments": parse_object(call.text)[0],
            "state": snapshot.state,
            "cancellable": snapshot.cancellable,
        }
        for call in session._state.conversation.calls()
        # A nested call's arguments came from a body, and are not for the model.
        if call.name != ctx.name and call.parent_id is None
        for snapshot in [CallSnapshot(*snapshot_fields(call))]
    ]


@tool(flags=ToolFlag.NO_SLOT, idempotent=True)
async def cancel_call(call_id: str, ctx: RunContext[Any]) -> str:
    """Cancel a tool call in this conversation that has not finished.

    Args:
        call_id: The call's id, from list_running_calls.
    """
    engine = ctx.session._engine
    messages = engine.settings.messages
    fields = {"name": ctx.name, "call_id": ctx.call_id, "other_id": clip(call_id)}
    try:
        stopped = await ctx.session._cancel(call_id, besides=engine.caller())
    except NotCancellableError:
        raise ToolError(messages.say("cancel_refused", **fields)) from None
    except CancelUnknownError:
        raise ToolError(messages.say("cancel_unknown", **fields)) from None
    return messages.say("cancel_done" if stopped else "cancel_not_running", **fields)


cancel_call._plan.is_recorded = False  # It has to stop this worker's calls while the store is down.
