"""A request with the id, name and arguments of a call in flight gets that call's answer."""

from toolrt._call import Call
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
        if engine.scheduler.waits_for(original, parent.lineage()):
            return None  # It would deadlock, so it is judged as a new call.
        if original.reply is None:
            _note_wait(parent, original)
    original.wanted += 1
    original.claims += 1
    if original.opener is not opener:
        original.sharers = original.sharers or set()
        original.sharers.add(opener)
    if turn is not None and original.reply is None:
        turn.join(original)
    return original


def _note_wait(parent: Call, original: Call) -> None:
    """Count a body as waiting for the original until that replies, so that a cycle shows."""
    awaited = parent.awaited = parent.awaited or set()
    if original not in awaited:
        awaited.add(original)
        replied = original.next_result(parent.opener.engine.runner.loop)
        replied.add_done_callback(lambda _: awaited.discard(original))
