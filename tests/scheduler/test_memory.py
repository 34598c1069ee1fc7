import pytest

from toolrt import Image, Status, ToolResult
from toolrt._schedule.memory import Memory


def kept(stores, now=0):
    """Store each (key, characters, bytes of media) for 10 s, and give the keys known at `now`."""
    clock = [0]
    memory = Memory(lambda: clock[0], max_results=3, max_size=10)
    for key, characters, media in stores:
        parts = (Image(b"x" * media, "image/png"),) if media else ()
        memory.store(key, ToolResult(key, "t", Status.OK, "", parts=parts), 10, characters)
    clock[0] = now
    return "".join(key for key in "abcd" if memory.recall(key))


@pytest.mark.parametrize(
    ("stores", "expected"),
    [
        pytest.param([("a", 5, 0), ("b", 1, 5)], "b", id="media count"),
        pytest.param([("a", 1, 0), ("b", 99, 0)], "b", id="the newest always stays"),
        pytest.param([("a", 5, 0), ("b", 5, 0), ("a", 5, 0)], "ab", id="a repeat counts once"),
        pytest.param([("a", 1, 0), ("b", 6, 0), ("c", 6, 0)], "c", id="as many go as must"),
    ],
)
def test_the_cap_on_size(stores, expected):
    assert kept(stores) == expected


def test_a_result_has_expired_when_its_time_is_up():
    assert [kept([("a", 1, 0)], now) for now in (9.9, 10)] == ["a", ""]
