"""Finds out whether one call waits for another, so that a nested call cannot deadlock.

It errs towards yes: a body is taken to await all its nested calls, and a call that needs one
slot of a full limit is taken to wait for every holder.
"""

from collections.abc import Iterable, Iterator, Mapping

from toolrt._call import NEW, RUNNING, WAITING, Call, Key
from toolrt._schedule.slots import Slots


def held_up_by(
    call: Call, lanes: Mapping[Key, Iterable[Call]], slots: Slots, any_barred: bool
) -> Iterator[Call]:
    """Give the call, and every call that might have to end before it can."""
    # Those queued in a lane want the same tool's slot, so usually only the first tells us more.
    whole_lanes = any_barred or slots.full
    seen, frontier = {call}, [call]
    cursors: dict[Key, Iterator[Call]] = {}  # Each lane is walked once, however many wait in it.
    passed: set[Call] = set()

    def blockers(waiter: Call) -> Iterator[Call]:
        if waiter.state is RUNNING:
            yield from waiter.awaited or ()
        elif waiter.state in (NEW, WAITING) and not (waiter.remote and waiter.remote.following):
            yield from slots.blockers(waiter)
            if waiter.remote is not None:
                yield from waiter.remote.blockers()
            if waiter.barrier is not None:
                yield from waiter.barrier.turn.ahead_of(waiter.barrier)
            if waiter.queued and waiter.lane is not None and waiter not in passed:
                for ahead in cursors.setdefault(waiter.lane, iter(lanes[waiter.lane])):
                    passed.add(ahead)
                    yield ahead
                    if ahead is waiter or not whole_lanes:
                        break

    while frontier:
        current = frontier.pop()
        yield current
        fresh = set(blockers(current)) - seen
        seen |= fresh
        frontier += fresh
