"""Tenants take turns at the slots: checked against the rules, over random traffic."""

import random
from collections import Counter

import pytest

from tests.scheduler.calls import leftovers, make_call
from toolrt import Status
from toolrt._call import READY, WAITING
from toolrt._schedule.scheduler import Scheduler


class Traffic:
    """`sizes` has each limit, by (is for one tenant, tool or None)."""

    def __init__(self, sizes):
        self.scheduler, self.sizes = Scheduler(), sizes
        self.holding, self.waiting, self.served = [], [], []

    def admit(self, tenant, name):
        limits = tuple(
            (((tenant,) if is_own else (), tool), size)
            for (is_own, tool), size in self.sizes.items()
            if size and tool in (name, None)
        )
        call = make_call({"name": name}, tenant=tenant, limits=limits)
        assert self.scheduler.admit(call, True) is None
        self.waiting.append(call)
        self.check([call] if call.state is READY else [])
        return call

    def end(self, call):
        (self.waiting if call.state is WAITING else self.holding).remove(call)
        self.scheduler.stop(call, Status.CANCELLED)
        self.check([call for _, call in self.scheduler.orders if call.state is READY])

    def fits(self, call):
        held = Counter(pool for each in self.holding for pool, _ in each.rules.limits)
        return all(held[pool] < size for pool, size in call.rules.limits)

    def check(self, granted):
        self.scheduler.orders.clear()
        for call in granted:
            own = [each for each in self.waiting if tenant_of(each) == tenant_of(call)]
            assert call is next(filter(self.fits, own)), "its tenant's oldest that can run"
            self.waiting.remove(call)
            self.holding.append(call)
            self.served.append(call)
        assert not any(map(self.fits, self.waiting)), "no slot stands idle"


def tenant_of(call):
    return call.session.conversation.tenant


def random_traffic(rng):
    pools = [(is_own, tool) for is_own in (False, True) for tool in ("x", "y", None)]
    return Traffic({pool: rng.choice([None, None, 1, 2, 3]) for pool in pools})


@pytest.mark.parametrize("seed", range(5))
def test_limits_hold_and_no_slot_stands_idle(seed):
    rng = random.Random(seed)
    for _ in range(40):
        traffic = random_traffic(rng)
        for _ in range(40):
            if rng.random() < 0.6 or not traffic.holding:
                traffic.admit(rng.choice("aabc"), rng.choice("xyz"))
            else:
                traffic.end(rng.choice(traffic.holding * 3 + traffic.waiting))
        while traffic.holding:
            traffic.end(traffic.holding[0])
        assert traffic.waiting == leftovers(traffic.scheduler) == []


@pytest.mark.parametrize("seed", range(5))
def test_no_call_starves_under_endless_load(seed):
    rng = random.Random(seed)
    for _ in range(20):
        traffic = random_traffic(rng)
        # With this limit too, a tenant's own endless calls may fill it whenever a tool is free.
        if traffic.sizes[False, "x"] or traffic.sizes[False, "y"]:
            traffic.sizes[True, None] = None
        first = [traffic.admit(tenant, name) for tenant in "abc" for name in "xxyz"]
        for _ in range(100):
            traffic.end(ended := traffic.holding[0])
            traffic.admit(tenant_of(ended), ended.name)
        assert set(first) <= set(traffic.served)


@pytest.mark.parametrize("tool", ["x", None])
def test_tenants_take_strict_turns_however_long_their_queues(tool):
    traffic = Traffic({(False, tool): 1})
    for tenant in "a" * 20 + "bbbcc":
        traffic.admit(tenant, "x")
    while traffic.holding:
        traffic.end(traffic.holding[0])
    assert "".join(map(tenant_of, traffic.served)).startswith("aabcabcabaaa")


def test_a_tenant_s_many_tools_give_it_no_more_turns():
    traffic = Traffic({(False, None): 1, (False, "x"): 5, (False, "y"): 5})
    for name in "xyz" * 5:
        traffic.admit("a", name)
    for _ in range(3):
        traffic.admit("b", "x")
    while traffic.holding:
        traffic.end(traffic.holding[0])
    assert "".join(map(tenant_of, traffic.served)).startswith("aabababaa")
