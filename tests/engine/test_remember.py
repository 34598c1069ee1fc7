"""`remember`. The Redis tests run these too."""

import pytest

from tests.probe import CANCELLABLE, Probe, statuses
from toolrt import ToolCall, ToolError, tool


def counter(**options):
    runs = []

    @tool(remember=600, **options)
    async def count(n: int, note: str = ""):
        runs.append(n)
        if n < 0:
            raise ToolError("no")
        return {"run": len(runs)}

    return count, runs


async def test_a_repeat_is_answered_without_running(start):
    count, runs = counter()
    rt = await start(count)
    first = await rt.call("count", {"n": 1}, call_id="a")
    for call_id in "bc":
        again = await rt.call("count", '{"n": "1", "note": ""}', call_id=call_id)
        assert (again.status, again.call_id, again.reused_from) == ("ok", call_id, "a")
        assert (again.content, again.output) == (first.content, {"run": 1})
        assert (again.first, again.final) == (True, True)
    assert first.reused_from is None
    assert (await rt.call("count", {"n": 2})).reused_from is None
    assert runs == [1, 2]


async def test_only_ok_is_remembered(start):
    count, runs = counter()
    rt = await start(count)
    for _ in range(2):
        assert (await rt.call("count", {"n": -1})).status == "error"
    assert runs == [-1, -1]


async def test_a_key_function_says_what_a_repeat_is(start):
    count, runs = counter(duplicate_key=lambda args: str(args["n"]))
    rt = await start(count)
    for note in "ab":
        await rt.call("count", {"n": 1, "note": note})
    assert runs == [1]


@pytest.mark.parametrize(
    ("within", "tenant", "session", "reused"),
    [
        ("session", "t", "a", True),
        ("session", "t", "b", False),
        ("tenant", "t", "b", True),
        ("tenant", "u", "a", False),
        ("global", "t", "b", True),
        ("global", "u", "a", False),
        ("global", None, "a", False),
    ],
)
async def test_it_outlives_the_session_and_never_crosses_tenants(
    start, within, tenant, session, reused
):
    count, runs = counter(duplicate_within=within)
    rt = await start(count)
    async with rt.session("a", tenant="t") as first:
        await first.call("count", {"n": 1})
    async with rt.session(session, tenant=tenant) as second:
        await second.call("count", {"n": 1})
    assert len(runs) == (1 if reused else 2)


async def test_queued_repeats_take_the_result_that_they_waited_for(start):
    count, runs = counter(on_duplicate="queue")
    rt = await start(count)
    replies = await rt.call_all(ToolCall("count", {"n": 1}, f"c{i}") for i in range(5))
    assert [reply.reused_from for reply in replies] == [None] + ["c0"] * 4
    assert runs == [1]


async def test_a_remembered_call_still_replaces_the_one_in_flight(start):
    probe = Probe(remember=600, on_duplicate="replace", flags=CANCELLABLE)
    probe.finish(1)
    rt = await start(probe.tool)
    await rt.call("job", {"n": 1}, call_id="a")
    other = rt.submit("job", {"n": 2})
    await probe.started(2)
    assert (await rt.call("job", {"n": 1})).reused_from == "a"
    assert await statuses(other) == ["replaced"]
    assert probe.starts == [1, 2]


async def test_a_background_result_is_reused_as_a_reply(start):
    probe = Probe(remember=600)
    rt = await start(probe.tool)
    handle = rt.submit("job", {"n": 1})
    await probe.started(1)
    await probe.contexts[1].update("busy")
    probe.finish(1)
    assert not (await handle.result()).first
    again = await rt.call("job", {"n": 1})
    assert (again.content, again.first, again.reused_from) == ("done 1", True, handle.call_id)
