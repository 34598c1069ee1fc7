"""The policies on the real runtime. The Redis tests run these too, so they wait on events."""

import asyncio

import pytest

from tests.probe import CANCELLABLE, Probe, settle, statuses
from toolrt import ToolCall, Turn, tool


async def test_allow_runs_duplicates_side_by_side(start):
    probe = Probe()
    rt = await start(probe.tool)
    handles = [rt.submit("job", {"n": n}) for n in (1, 2)]
    await probe.started(1, 2)
    probe.finish(1, 2)
    assert await statuses(*handles) == ["ok", "ok"]
    assert probe.peak == 2


async def test_reject_names_the_call_in_flight_and_frees_the_key_afterwards(start):
    probe = Probe(on_duplicate="reject")
    rt = await start(probe.tool)
    first = rt.submit("job", {"n": 1}, call_id="first")
    second = await rt.call("job", {"n": 2})
    assert second.status == "rejected"
    assert "first" in second.content
    probe.finish(1, 3)
    assert await statuses(first) == ["ok"]
    assert (await rt.call("job", {"n": 3})).status == "ok"
    assert probe.starts == [1, 3]


async def test_replace_starts_only_once_the_older_body_has_ended(start):
    probe = Probe(on_duplicate="replace", flags=CANCELLABLE, slow_cleanup=True)
    rt = await start(probe.tool)
    old = rt.submit("job", {"n": 1})
    await probe.started(1)
    new = rt.submit("job", {"n": 2})
    await probe.cancelled(1)
    await settle()
    assert [call.state for call in rt.in_flight()] == ["cancelling", "waiting"]
    probe.finish(1, 2)
    assert await statuses(old, new) == ["replaced", "ok"]
    assert probe.log == [("start", 1), ("cancel", 1), ("end", 1), ("start", 2), ("end", 2)]


async def test_in_a_burst_the_last_wins_and_those_between_never_start(start):
    probe = Probe(on_duplicate="replace", flags=CANCELLABLE)
    rt = await start(probe.tool)
    first = rt.submit("job", {"n": 0})
    await probe.started(0)
    probe.finish(4)
    replies = await rt.call_all(ToolCall("job", {"n": n}) for n in range(1, 5))
    assert [reply.status for reply in replies] == ["replaced"] * 3 + ["ok"]
    assert "never started" in replies[0].content
    assert "was stopped" in (await first.result()).content
    assert probe.starts == [0, 4]


@pytest.mark.parametrize(("flags", "why"), [(0, "not cancellable"), (CANCELLABLE, "committed")])
async def test_replace_rejects_when_the_older_cannot_be_stopped(start, flags, why):
    probe = Probe(on_duplicate="replace", flags=flags)
    rt = await start(probe.tool)
    old = rt.submit("job", {"n": 1})
    await probe.started(1)
    probe.contexts[1].commit()
    new = await rt.call("job", {"n": 2})
    assert new.status == "rejected"
    assert why in new.content
    probe.finish(1)
    assert await statuses(old) == ["ok"]
    assert probe.starts == [1]


async def test_an_invalid_duplicate_disturbs_nothing(start):
    probe = Probe(on_duplicate="replace", flags=CANCELLABLE)
    rt = await start(probe.tool)
    old = rt.submit("job", {"n": 1})
    await probe.started(1)
    bad = [ToolCall("job", '{"n": '), ToolCall("job", {"n": 2}, incomplete=True)]
    assert [reply.status for reply in await rt.call_all(bad)] == ["invalid", "invalid"]
    probe.finish(1)
    assert await statuses(old) == ["ok"]


async def test_confirm_runs_a_duplicate_only_when_it_says_true(start):
    probe = Probe(on_duplicate="confirm")
    rt = await start(probe.tool)
    first = rt.submit("job", {"n": 1})
    for extra in ({}, {"confirm_duplicate": False}, {"confirm_duplicate": "false"}):
        reply = await rt.call("job", {"n": 2, **extra})
        assert reply.status == "needs_confirmation"
        assert "confirm_duplicate" in reply.content
    second = rt.submit("job", {"n": 2, "confirm_duplicate": True})
    await probe.started(1, 2)
    probe.finish(1)
    assert await statuses(first) == ["ok"]
    assert (await rt.call("job", {"n": 3})).status == "needs_confirmation"
    probe.finish(2)
    assert await statuses(second) == ["ok"]


async def test_queue_is_first_in_first_out_and_a_waiter_can_be_withdrawn(start):
    probe = Probe(on_duplicate="queue")
    rt = await start(probe.tool)
    handles = [rt.submit("job", {"n": n}) for n in range(5)]
    await probe.started(0)
    assert await rt.cancel(handles[2].call_id)
    probe.finish(4, 3, 2, 1, 0)
    assert await statuses(*handles) == ["ok", "ok", "cancelled", "ok", "ok"]
    assert (probe.starts, probe.peak) == ([0, 1, 3, 4], 1)


async def test_args_key_compares_after_validation(start):
    probe = Probe(on_duplicate="reject", duplicate_key="args")
    rt = await start(probe.tool)
    handles = [rt.submit("job", text) for text in ('{"n": 1}', '{"key": "", "n": "1"}', '{"n": 2}')]
    assert await statuses(handles[1]) == ["rejected"]
    probe.finish(1, 2)
    assert await statuses(*handles) == ["ok", "rejected", "ok"]


async def test_a_key_function_decides_and_its_crash_is_masked(start):
    probe = Probe(on_duplicate="reject", duplicate_key=lambda args: args["key"][0])
    rt = await start(probe.tool)
    keys = ["ab", "ac", "b", ""]
    handles = [rt.submit("job", {"n": n, "key": key}) for n, key in enumerate(keys)]
    assert await statuses(handles[1]) == ["rejected"]
    probe.finish(0, 2)
    assert await statuses(*handles) == ["ok", "rejected", "ok", "error"]
    crash = await handles[3].result()
    assert isinstance(crash.exception, IndexError)
    assert "index" not in crash.content.lower()


@pytest.mark.parametrize(
    ("within", "one", "other", "shared"),
    [
        ("session", ("t", "a"), ("t", "a"), True),
        ("session", ("t", "a"), ("t", "b"), False),
        ("session", ("t", "a"), ("u", "a"), False),
        ("session", ("t:x", "a"), ("t", "x:a"), False),
        ("tenant", ("t", "a"), ("t", "b"), True),
        ("tenant", ("t", "a"), ("u", "a"), False),
        ("tenant", (None, "a"), (None, "b"), False),
        ("global", ("t", "a"), ("u", "b"), True),
    ],
)
async def test_who_shares_a_key(start, within, one, other, shared):
    probe = Probe(on_duplicate="reject", duplicate_within=within)
    rt = await start(probe.tool)
    probe.finish(2)
    async with rt.session(one[1], tenant=one[0]) as a, rt.session(other[1], tenant=other[0]) as b:
        a.submit("job", {"n": 1, "key": "private"}, call_id="secret-id")
        await probe.started(1)
        reply = await b.call("job", {"n": 2})
        probe.finish(1)
    assert reply.status == ("rejected" if shared else "ok")
    assert ("secret-id" in reply.content) == (one == other)
    assert "private" not in reply.content


@pytest.mark.parametrize("policy", ["allow", "reject", "replace", "confirm", "queue"])
async def test_a_redelivery_gets_the_same_answer_and_runs_nothing(start, policy):
    probe = Probe(on_duplicate=policy, flags=CANCELLABLE)
    rt = await start(probe.tool)
    first = rt.submit("job", '{"n": 1, "key": "k"}', call_id="c")
    await probe.started(1)
    again = rt.submit("job", {"key": "k", "n": 1}, call_id="c")
    probe.finish(1)
    assert await first.reply() == await again.reply()
    assert await statuses(again) == ["ok"]
    assert probe.starts == [1]
    assert rt.take_updates() == []


async def test_any_other_repeat_of_an_id_is_a_new_call_and_cancel_takes_them_all(start):
    probe = Probe(flags=CANCELLABLE)
    rt = await start(probe.tool)
    handles = [rt.submit("job", {"n": n}, call_id="0") for n in (1, 2, 3)]
    await probe.started(1, 2, 3)
    probe.finish(1)
    await handles[0].result()
    assert await rt.cancel("0")
    assert await statuses(*handles) == ["ok", "cancelled", "cancelled"]
    assert rt.in_flight() == []


async def test_an_id_can_be_used_again_once_its_call_has_ended(start):
    probe = Probe(on_duplicate="reject")
    probe.finish(1)
    rt = await start(probe.tool)
    for _ in range(2):
        assert (await rt.call("job", {"n": 1}, call_id="0")).status == "ok"
    assert probe.starts == [1, 1]


async def test_a_body_that_outlasts_its_replacement_request_is_ok(start):
    begun = asyncio.Event()

    @tool(flags=CANCELLABLE, on_duplicate="replace")
    async def stubborn(n: int):
        try:
            begun.set()
            if n == 1:
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            pass
        return n

    rt = await start(stubborn)
    old = rt.submit("stubborn", {"n": 1})
    await begun.wait()
    assert (await rt.call("stubborn", {"n": 2})).output == 2
    assert (await old.result()).output == 1


@pytest.mark.parametrize(
    ("policy", "status"),
    [("reject", "rejected"), ("confirm", "needs_confirmation"), ("queue", "ok"), ("allow", "ok")],
)
async def test_calls_of_one_turn_are_duplicates_even_if_the_first_has_ended(start, policy, status):
    probe, turn = Probe(on_duplicate=policy), Turn()
    probe.finish(1)
    rt = await start(probe.tool)
    for each_turn, expected in [(turn, "ok"), (turn, status), (Turn(), "ok")]:
        assert await statuses(rt.submit("job", {"n": 1}, turn=each_turn)) == [expected]


async def test_a_confirmed_call_may_repeat_one_of_its_turn(start):
    probe, turn = Probe(on_duplicate="confirm"), Turn()
    probe.finish(1)
    rt = await start(probe.tool)
    for arguments in ({"n": 1}, {"n": 1, "confirm_duplicate": True}):
        assert await statuses(rt.submit("job", arguments, turn=turn)) == ["ok"]


async def test_a_call_that_did_not_succeed_can_be_retried_within_its_turn(start):
    probe, turn = Probe(on_duplicate="reject"), Turn()
    probe.finish(1)
    rt = await start(probe.tool)
    rt.submit("job", {"n": 1}, call_id="c", turn=turn)
    await rt.cancel("c")
    for expected in ("ok", "rejected"):
        assert await statuses(rt.submit("job", {"n": 1}, call_id="c", turn=turn)) == [expected]
