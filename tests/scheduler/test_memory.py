import pytest

from toolrt import Status, ToolResult
from toolrt._schedule.memory import CEILING, Memory, Remembered


class Clocked(Memory):
    def __init__(self, max_places=3):
        self.now = 0
        super().__init__(lambda: self.now, max_places, max_size=10)

    def run(self, key, size=1, tenant="t", is_cache=False, seconds=10):
        """As a call does. False if there was no place for it."""
        if not is_cache and not self.reserve(key, tenant):
            return False
        done = Remembered(key, None, ToolResult(key, "t", Status.OK, ""))
        self.store(key, tenant, done, seconds, size, is_cache)
        if not is_cache:
            self.release(key)
        return True

    def kept(self):
        """The keys that are known: in capitals if only the fact is."""
        known = filter(None, map(self.recall, "abcd"))
        return "".join(each.call_id if each.result else each.call_id.upper() for each in known)


@pytest.mark.parametrize(
    ("stores", "cached", "promised"),
    [
        pytest.param([("a", 5), ("b", 5)], "ab", "ab", id="they just fit"),
        pytest.param([("a", 1), ("b", 99)], "b", "Ab", id="the newest always stays"),
        pytest.param([("a", 5), ("b", 5), ("a", 5)], "ab", "ab", id="a repeat counts once"),
        pytest.param([("a", 1), ("b", 6), ("c", 6)], "c", "ABc", id="as many go as must"),
    ],
)
def test_the_cap_on_size(stores, cached, promised):
    for is_cache, expected in (True, cached), (False, promised):
        memory = Clocked()
        for key, size in stores:
            memory.run(key, size, is_cache=is_cache)
        assert memory.kept() == expected


def test_the_largest_tenant_loses_its_content_first():
    memory = Clocked()
    for key, size, tenant in ("a", 2, "small"), ("b", 4, "large"), ("c", 5, "large"):
        memory.run(key, size, tenant)
    assert memory.kept() == "aBc"


def test_a_result_has_expired_when_its_time_is_up_and_frees_its_place():
    memory = Clocked(max_places=1)
    memory.run("a")
    memory.now = 9.9
    assert (memory.kept(), memory.run("b")) == ("a", False)
    memory.now = 10
    assert (memory.kept(), memory.run("b"), memory.kept()) == ("", True, "b")


def test_a_full_tenant_gives_up_its_cache_and_then_is_refused_alone():
    memory = Clocked(max_places=2)
    memory.run("a", is_cache=True)
    assert [memory.run(key) for key in "bcd"] == [True, True, False]
    assert memory.kept() == "bc"
    assert memory.run("d", tenant="another")


def test_all_tenants_together_have_a_ceiling():
    memory = Clocked(max_places=1)
    assert [memory.run(str(n), 0, tenant=n) for n in range(CEILING + 1)].count(False) == 1
