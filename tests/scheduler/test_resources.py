"""Families of nested calls on shared resources: no conflicting overlap, and no deadlock."""

import random

import pytest

from tests.scheduler.calls import leftovers, make_call
from tests.scheduler.model import conflict
from toolrt import Status
from toolrt._call import ENDED, READY, RUNNING, WAITING
from toolrt._schedule.scheduler import Scheduler


class Families:
    def __init__(self):
        self.scheduler = Scheduler()
        self.ancestors = {}

    def admit(self, *uses, parent=None):
        """Each use is like "w a", or "r *" for every key. Gives None for a deadlock."""
        parsed = {use[2:].replace("*", "") or None: use[0] == "w" for use in sorted(uses)}
        uses = tuple(("file", key, writes) for key, writes in parsed.items())
        call = make_call({"name": "t"}, parent=parent, uses=uses)
        if self.scheduler.admit(call, True) is not None:
            assert parent is not None
            return None
        self.ancestors[call] = [parent, *self.ancestors[parent]] if parent else []
        self.settle()
        return call

    def calls(self, *states):
        return [call for call in self.ancestors if call.state in states]

    def end(self, call):
        if call.state is RUNNING:
            self.scheduler.end(call)
        else:
            self.scheduler.stop(call, Status.CANCELLED)
        self.settle()

    def settle(self):
        self.scheduler.orders.clear()
        for call in self.calls(READY):
            self.scheduler.begin(call)
        running = self.calls(RUNNING)
        for index, later in enumerate(running):
            for earlier in running[:index]:
                is_kin = earlier in self.ancestors[later]
                assert is_kin or not conflict(earlier.rules.uses, later.rules.uses)

    def drain(self):
        while live := self.calls(WAITING, RUNNING):
            awaiting = {call.parent for call in live}
            free = [call for call in self.calls(RUNNING) if call not in awaiting]
            assert free, "deadlock"
            self.end(free[0])
        assert leftovers(self.scheduler) == []


@pytest.mark.parametrize("seed", range(10))
def test_random_families(seed):
    rng = random.Random(seed)
    for _ in range(100):
        families = Families()
        for _ in range(rng.randint(4, 25)):
            uses = [f"{rng.choice('rw')} {rng.choice('aab*')}" for _ in range(rng.randrange(3))]
            step, running = rng.choice(["admit", "nest", "nest", "end"]), families.calls(RUNNING)
            if step == "admit" or not running:
                families.admit(*uses)
            elif step == "nest":
                families.admit(*uses, parent=rng.choice(running))
            else:
                families.end(rng.choice(families.calls(WAITING, RUNNING)))
        families.drain()


def test_a_nested_call_passes_those_that_wait_for_its_parent_and_outlives_it():
    families = Families()
    parent, outsider = families.admit("w a"), families.admit("w a")
    first, second = (families.admit("w a", parent=parent) for _ in range(2))
    assert [each.state for each in (first, second, outsider)] == [RUNNING, WAITING, WAITING]
    families.end(parent)
    families.end(first)
    assert [each.state for each in (first, second, outsider)] == [ENDED, RUNNING, WAITING]
    families.drain()


def test_a_reader_s_nested_call_may_write_unless_a_writer_waits_for_that_reader():
    families = Families()
    parent = families.admit("r a")
    families.end(child := families.admit("w a", parent=parent))
    assert (child.state, child.stop) == (ENDED, None)
    families.admit("w a")
    assert families.admit("w a", parent=parent) is None
    families.drain()


def test_the_search_for_a_deadlock_does_not_walk_a_long_line(monkeypatch):
    families, steps = Families(), []
    ahead = Scheduler._ahead
    monkeypatch.setattr(Scheduler, "_ahead", lambda *args: [steps.append(1), ahead(*args)][1])
    parent = families.admit("w b")
    families.admit("w b")
    for _ in range(300):
        call = make_call({"name": "t"}, parent=parent, uses=(("page", "a", True),))
        assert families.scheduler.admit(call, True) is None
    assert len(steps) < 3 * 300
