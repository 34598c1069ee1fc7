"""A request with the id, name and arguments of a call in flight gets that call's answer."""

from toolrt._call import ENDED, Call
from toolrt._request import Arguments
from toolrt._schedule.turn import Turn


def redeliver(call: Call, arguments: Arguments, turn: Turn | None) -> Call | None:
    """Give the call in flight that this NEW one repeats, with one more claim on its reply."""
    opener = call.opener
    engine = opener.engine
    original = opener.conversation.original(call, arguments, engine.settings.max_argument_bytes)
    if original is None:
        return None
    if (parent := call.parent) is not None:
        if parent.awaited:  # A call that ends leaves only its own parent's set.
            parent.awaited -= {other for other in parent.awaited if other.state is ENDED}
        if not engine.scheduler.nest(original, parent):
            return None  # It would deadlock, so it is judged as a new call.
    original.wanted += 1
    original.claims += 1
    if original.opener is not opener:
        original.sharers = original.sharers or set()
        original.sharers.add(opener)
    if turn is not None and original.reply is None:
        turn.join(original)
    return original
