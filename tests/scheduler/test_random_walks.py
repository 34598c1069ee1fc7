"""Longer and more crowded histories than the state machine has time for. They do not shrink."""

import random

import pytest

from tests.scheduler.pair import Pair


def walk(rng):
    tools = [
        {
            "name": name,
            "policy": rng.choice(["allow", "queue", "queue", "replace", "confirm"]),
            "cancellable": rng.random() < 0.5,
            "limit": rng.choice([None, 1, 2]),
            "sequential": rng.random() < 0.2,
            "uses": (("file", rng.choice(["a", "b", None]), rng.random() < 0.5),)[
                : rng.randrange(2)
            ],
        }
        for name in "abc"
    ]
    pair = Pair(max_concurrency=rng.choice([None, 1, 2, 3]))
    for _ in range(rng.randint(5, 25)):
        turn = [(rng.choice(tools), rng.choice("aab"), True) for _ in range(rng.randint(1, 2))]
        step = rng.choice(["admit", "admit", "nest", "nest", "end", "cancel"])
        calls = pair.calls("waiting") if step == "cancel" else pair.calls("ready", "running")
        if step == "admit" or not calls:
            pair.admit(*turn)
        elif step == "cancel":
            pair.cancel(rng.choice(calls))
        else:
            pair.begin(call := rng.choice(calls))
            pair.admit(*turn, parent=call) if step == "nest" else pair.end(call)
    pair.drain()


@pytest.mark.parametrize("seed", range(20))
def test_the_scheduler_agrees_with_the_model(seed):
    rng = random.Random(seed)
    for _ in range(20):
        walk(rng)
