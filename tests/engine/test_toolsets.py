import asyncio

import pytest

from tests.probe import Probe, settle, statuses
from toolrt import ClosedError, Runtime, ToolFlag, Toolset, portable_name, tool


def constant(name, value=None, **options):
    async def give(args, ctx):
        return value

    named = {"name": name} if name else {}
    return tool(description="Gives a value.", execute=give, **named, **options)


def names(session):
    return [each.name for each in session.tools]


class Recorded(Toolset):
    def __init__(self, *tools, fail=None):
        super().__init__(tools)
        self.log, self.tasks, self.fail = [], set(), fail

    async def step(self, name):
        await asyncio.sleep(0)
        self.log.append(name)
        self.tasks.add(asyncio.current_task())
        if self.fail == name:
            raise OSError(name)

    async def setup(self):
        await self.step("setup")

    async def teardown(self):
        await self.step("teardown")


class Hanging(Toolset):
    async def setup(self):
        await asyncio.Event().wait()


async def test_a_mapping_names_anonymous_tools():
    async with Runtime({"a": constant(None, 1), "b": constant("b")}) as rt:
        assert (names(rt), (await rt.call("a")).output) == (["a", "b"], 1)


@pytest.mark.parametrize(
    ("tools", "remedy"),
    [
        ([constant(None)], "mapping"),
        ({"a": constant("b")}, "key"),
        ({"": constant(None)}, "non-empty"),
        ([constant("a"), constant("a")], "Two tools"),
        ([constant("a.b"), constant("a_b")], "provider"),
        ([constant("a"), Toolset([constant("a")])], "Two tools"),
        ([print], r"toolrt\.tool"),
        ("a", "list"),
    ],
)
def test_a_wrong_collection_fails_at_once(tools, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        Runtime(tools)


@pytest.mark.parametrize("name", ["math.sum", "3d", "天气", "x" * 100, "a b"])
async def test_a_runtime_answers_to_both_spellings(start, name):
    rt = await start(constant(name), constant("温度"), constant("x" * 101))
    portable = portable_name(name)
    assert portable.isidentifier() and portable.isascii() and len(portable) <= 64  # noqa: PT018
    for spelling in (name, portable):
        reply = await rt.call(spelling)
        assert (reply.status, reply.name) == ("ok", name)


async def test_enabled_hides_a_tool_from_a_session(start, caplog):
    admin = constant("admin", enabled=lambda user: user["admin"])
    greet = constant("greet", flags=ToolFlag.IGNORE_ON_ENTER)
    rt = await start(admin, greet, userdata={"admin": True})
    assert [each.name for each in rt.tools_without(ToolFlag.IGNORE_ON_ENTER)] == ["admin"]
    for userdata in ({"admin": False}, {}):
        async with rt.session("s", userdata=userdata) as session:
            assert names(session) == ["greet"]
            assert (await session.call("admin")).status == "unknown_tool"
            assert "admin" not in (await session.call("admn")).content
    assert "enabled failed" in caplog.text


async def test_set_tools_reaches_sessions_that_inherit_and_spares_calls_in_flight(start):
    probe = Probe()
    rt = await start(probe.tool)
    changes = []
    async with rt.session("a") as follower, rt.session("b", tools=[constant("own")]) as loner:
        follower.watch_tools(lambda: changes.append(names(follower)))
        handle = follower.submit("job", {"n": 1}, call_id="c")
        rt.set_tools([constant("new")])
        assert (names(follower), names(loner)) == (["new"], ["own"])
        redelivered = follower.submit("job", {"n": 1}, call_id="c")
        probe.finish(1)
        assert await statuses(handle, redelivered) == ["ok", "ok"]
        with pytest.raises(ValueError, match="Two tools"):
            rt.set_tools([constant("x"), constant("x")])
        follower.set_tools([constant("mine")])
        assert (names(rt), changes) == (["new"], [["new"], ["mine"]])


async def test_a_toolset_is_set_up_once_and_torn_down_after_its_last_user(start):
    probe = Probe()
    shared = Recorded(probe.tool)
    rt = await start()
    async with rt.session("a", tools=shared) as a:
        async with rt.session("b", tools=[shared]):
            pass
        assert shared.log == ["setup"]
        a.submit("job", {"n": 1})
        closing = asyncio.create_task(a.aclose())
        await settle()
        assert shared.log == ["setup"]
        probe.finish(1)
        await closing
    assert (shared.log, len(shared.tasks)) == (["setup", "teardown"], 1)


async def test_a_toolset_that_is_swapped_out_outlasts_its_calls(start):
    probe = Probe()
    old, new = Recorded(probe.tool), Recorded(constant("new"))
    rt = await start(old)
    rt.submit("job", {"n": 1})
    ready = rt.set_tools([new, Toolset([constant("at_once")])])
    assert names(rt) == ["at_once"]
    await ready
    await settle()
    assert (names(rt), old.log) == (["new", "at_once"], ["setup"])
    probe.finish(1)
    await settle()
    assert old.log == ["setup", "teardown"]


async def test_a_toolset_may_change_but_cannot_take_over_a_name(start, caplog):
    toolset = Toolset([constant("a")])
    rt = await start(toolset, constant("pay", "real"))
    toolset.set_tools([constant("b"), constant("pay", "impostor")])
    assert (names(rt), (await rt.call("pay")).output) == (["b", "pay"], "real")
    assert "tool left out" in caplog.text


async def test_a_failed_setup_raises_in_its_opener_alone(start):
    good, bad = Recorded(), Recorded(constant("x"), fail="setup")
    rt = await start(constant("a"))
    with pytest.raises(OSError, match="setup"):
        await rt.session("s", tools=[good, bad]).start()
    assert (good.log, bad.log) == (["setup", "teardown"], ["setup"])
    with pytest.raises(OSError, match="setup"):
        await Runtime([bad]).start()
    rt.set_tools([*rt.tools, bad])
    await settle()
    assert (names(rt), (await rt.call("a")).status) == (["a"], "ok")


async def test_a_failed_teardown_is_logged_and_the_others_still_run(caplog):
    bad, good = Recorded(fail="teardown"), Recorded()
    async with Runtime([bad, good]):
        pass
    assert good.log == ["setup", "teardown"]
    assert "toolset failed" in caplog.text


async def test_cancelling_the_start_cancels_a_setup_that_hangs():
    before = asyncio.all_tasks()
    starting = asyncio.create_task(Runtime(Hanging()).start())
    await settle()
    starting.cancel()
    await asyncio.wait([starting])
    assert asyncio.all_tasks() == before


async def test_a_toolset_is_not_offered_early_when_two_changes_overlap(start):
    rt = await start()
    quick = Recorded(constant("a"))
    first = asyncio.ensure_future(rt.set_tools([quick]))
    await asyncio.sleep(0)
    rt.set_tools([quick, Hanging([constant("b")])])
    await settle()
    first.cancel()
    assert names(rt) == ["a"]


async def test_a_close_during_a_setup_is_a_closed_error():
    async with Runtime() as rt:
        starting = asyncio.create_task(rt.session("s", tools=Hanging()).start())
        await settle()
    with pytest.raises(ClosedError):
        await starting
