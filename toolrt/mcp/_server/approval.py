"""Asks the client's user to approve a call.

After a handshake the server sends a question and waits. In the stateless revision it answers with
the question, and the client repeats the call with the reply and a state that the SDK has sealed.
"""

import json
import time
from collections import OrderedDict

import mcp_types as types
from mcp import MCPError
from pydantic import ValidationError

from toolrt import _log
from toolrt.mcp._server.identity import Context, has_handshake

_KEY = "approval"
_FORMS = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)
# Not an empty form: a client may accept one without showing it.
_SCHEMA = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve"}},
    "required": ["approve"],
}


def can_ask(ctx: Context, name: str) -> bool:
    """Whether the client can be asked. If not, only the operator can help, so that is logged."""
    reachable = ctx.session.can_send_request or not has_handshake(ctx)
    if reachable and ctx.session.check_client_capability(_FORMS):
        return True
    _log.warning("approval needs a client with form elicitation", tool=_log.clip(name))
    return False


async def ask(ctx: Context, params: types.CallToolRequestParams) -> bool | None:
    """Give the person's decision, or None if there was none."""
    try:
        return _decision(await ctx.session.elicit_form(_question(params), _SCHEMA, ctx.request_id))
    except (MCPError, ValidationError) as error:
        _log.warning("the client did not ask for approval", None, reason=type(error).__name__)
        return None


def question(
    params: types.CallToolRequestParams, call_id: str, tenant: str | None
) -> types.InputRequiredResult:
    form = types.ElicitRequestFormParams(message=_question(params), requested_schema=_SCHEMA)
    # The SDK binds the state to the arguments and the token, but knows nothing of `identify`.
    state = json.dumps([call_id, tenant])
    return types.InputRequiredResult(
        input_requests={_KEY: types.ElicitRequest(params=form)}, request_state=state
    )


class Replies:
    """Reads the replies to `question`. Each counts once, so one approval is one run."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime  # Past it, the SDK refuses the state.
        self._spent: OrderedDict[str, float] = OrderedDict()  # Call ids, and when to forget them.

    def take(
        self, params: types.CallToolRequestParams, tenant: str | None
    ) -> tuple[str | None, bool | None]:
        """Give the id of the call that was asked about and the decision, or two Nones."""
        reply = (params.input_responses or {}).get(_KEY)
        if params.request_state is None or not isinstance(reply, types.ElicitResult):
            return None, None
        call_id, asked = json.loads(params.request_state)
        if asked != tenant or call_id in self._spent:
            return None, None
        now = time.monotonic()
        while self._spent and next(iter(self._spent.values())) < now:
            self._spent.popitem(last=False)
        self._spent[call_id] = now + self._lifetime
        return call_id, _decision(reply)


def _question(params: types.CallToolRequestParams) -> str:
    arguments = json.dumps(params.arguments or {}, ensure_ascii=False)
    return _log.printable(f"Run {params.name} with {arguments}?")


def _decision(reply: types.ElicitResult) -> bool | None:
    if reply.action == "cancel":
        return None
    return reply.action == "accept" and (reply.content or {}).get("approve") is True
