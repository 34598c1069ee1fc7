"""Which calls are stopped when the host cancels an id, or a caller gives up."""

from contextlib import nullcontext

from toolrt._call import Call
from toolrt._errors import CancelUnknownError, NotCancellableError
from toolrt._results.result import Status
from toolrt._run.waiting import queue_behind
from toolrt._session.opener import Opener

_STOPPED = (Status.CANCELLED, Status.REPLACED, Status.TIMED_OUT)


async def cancel_by_id(opener: Opener, call_id: str, besides: Call | None = None) -> bool:
    """See `Session.cancel`."""
    engine = opener.engine
    calls = [
        call
        for call in opener.conversation.find(call_id)
        # A redelivery of another worker's call ends when that call does.
        if call is not besides and (call.remote is None or not call.remote.following)
    ]
    unstoppable = engine.cancel(calls)
    caller = engine.runner.caller()
    lineage = set() if caller is None else caller.lineage()
    stopped, failure = False, None
    if engine.remote is not None:
        try:
            stopped = await engine.remote.cancel(opener, call_id)
        except (NotCancellableError, CancelUnknownError) as error:
            failure = error  # It is raised once this worker's calls have ended.
    for call in calls:
        if call.stop is None:
            continue
        if lineage and engine.scheduler.waits_for(call, lineage):
            stopped = True  # Its end cannot come before the caller's.
            continue
        with caller.awaiting([call]) if caller else nullcontext():
            await queue_behind(call)
            stopped |= (await call.until_concluded()).status in _STOPPED
    for call in unstoppable:
        why = "has committed" if call.tool._plan.cancellable else "is not CANCELLABLE"
        raise NotCancellableError(f"Call {call_id!r} to {call.name!r} has started and {why}.")
    if failure is not None:
        raise failure
    return stopped


def give_up(opener: Opener, calls: list[Call]) -> None:
    """Hand back a cancelled caller's claims, and cancel what nobody else wants."""
    if opener.engine.runner.loop.is_closed():  # The caller is being garbage collected.
        return
    for call in calls:
        call.wanted -= 1
        opener.conversation.mailbox.hand_back(call)
    opener.engine.cancel(c for c in calls if c.cancellable and not c.wanted and not c.spared())
