"""Every interleaving of four calls to one tool, with their begins, commits, cancels and ends.

Two histories that reach the same state have the same futures, so each state is expanded once.
"""

import itertools

import pytest

from tests.scheduler.pair import Pair

CALLS = 4


def moves(pair, arrivals, policy):
    if arrivals < CALLS:
        yield "admit", False
        if policy == "confirm":
            yield "admit", True
    for index, entry in enumerate(pair.entries.values()):
        steps = {
            "waiting": ["cancel"],
            "ready": ["cancel", "begin"],
            "running": ["cancel", "commit", "end"],
            "ended": [],
        }
        yield from ((step, index) for step in steps[entry.state])


def replay(history, tools):
    pair, tools = Pair(), itertools.cycle(tools)
    for step, argument in history:
        if step == "admit":
            pair.admit((next(tools), "key", argument))
        else:
            getattr(pair, step)(list(pair.entries)[argument])
    return pair


def state_of(pair):
    """All that the scheduler knows of the calls that have not ended."""
    return tuple(
        (call.name, call.state, call.stop, call.cancellable, pair.scheduler.is_in_line(call))
        for call in pair.calls("waiting", "ready", "running")
    )


@pytest.mark.parametrize("limit", [None, 1, 2])
@pytest.mark.parametrize("cancellable", [False, True])
@pytest.mark.parametrize("policy", ["allow", "reject", "replace", "confirm", "queue"])
def test_the_scheduler_agrees_with_the_model_in_every_interleaving(policy, cancellable, limit):
    explore([{"name": "t", "policy": policy, "cancellable": cancellable, "limit": limit}], policy)


@pytest.mark.parametrize("turn", ["read edit read search", "edit search move read"])
def test_it_agrees_on_resources_too(turn):
    uses = {
        "read": (("file", "a", False),),
        "edit": (("file", "a", True),),
        "move": (("file", "b", True), ("file", "a", True)),
        "search": (("file", None, False),),
    }
    shared = {"policy": "allow", "cancellable": False}
    explore([{"name": name, "uses": uses[name], **shared} for name in turn.split()], "allow")


def explore(tools, policy):
    seen, histories = set(), [()]
    while histories:
        history = histories.pop()
        pair = replay(history, tools)
        arrivals = sum(step == "admit" for step, _ in history)
        if (state := (arrivals, state_of(pair))) not in seen:
            seen.add(state)
            histories += [(*history, move) for move in moves(pair, arrivals, policy)]
            pair.drain()
    assert (CALLS, ()) in seen
