"""Random conversations on a real runtime always give a history that the provider accepts."""

import asyncio
import contextlib
import re
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.providers import wire
from tests.providers.sdk import APIS, check_messages
from toolrt import CallFinished, Image, RunContext, Runtime, ToolError, ToolFlag, tool
from toolrt.providers import StreamedTurn

NATIVE = ["openai_responses", "anthropic", "gemini_live"]


@tool
async def quick(n: int):
    """Answer at once, with a picture."""
    return [f"done:{n}", Image(b"png", "image/png")]


@tool
async def failing(n: int):
    """Fail."""
    raise ToolError(f"done:{n}")


@tool(name="slow.firm")
async def firm(n: int, ctx: RunContext):
    """Wait, and outlive a barge-in."""
    await ctx.userdata[n].wait()
    return f"done:{n}"


@tool(flags=ToolFlag.CANCELLABLE, on_duplicate="replace")
async def soft(n: int, ctx: RunContext):
    """Wait, unless stopped."""
    return await firm(n, ctx)


@tool
async def background(n: int, ctx: RunContext):
    """Report twice, then wait."""
    await ctx.update("started")
    await asyncio.sleep(0)
    await ctx.update("halfway")
    return await firm(n, ctx)


TOOLS = [quick, failing, firm, soft, background]
NAMES = ["quick", "failing", "slow_firm", "soft", "background", "missing"]
QUIET = ([], [], False, None)
turns = st.lists(
    st.tuples(
        st.lists(st.sampled_from(NAMES), max_size=4),
        st.lists(st.integers(0, 15), max_size=4),  # The calls that finish during this turn.
        st.booleans(),  # Whether a barge-in also interrupts the background.
        # For a streamed turn: after how many events it stops early, and whether it breaks there.
        st.none() | st.tuples(st.integers(0, 16), st.booleans()),
    ),
    min_size=1,
    max_size=4,
)


async def settle(ticks=20):
    for _ in range(ticks):
        await asyncio.sleep(0)


async def whole_turn(api, rt, made, _, native):
    """Gives the turn's task, and a function that gives what came of it once that has ended."""
    calls = APIS[api].parse(wire.response(api, made))
    task = asyncio.create_task(rt.call_all(calls))

    def outcome():
        results = ([] if task.cancelled() else task.result()) + rt.take_updates()
        return made, APIS[api].render(results, calls=calls, native_async=native)

    return task, outcome


async def streamed_turn(api, rt, made, stop, native):
    history = []
    turn = StreamedTurn(APIS[api], rt, history, native_async=native)

    async def stream():
        with contextlib.suppress(ConnectionError):
            async with turn:
                for event in wire.events(api, made, size=5)[: stop and stop[0]]:
                    turn.feed(event)
                if stop and stop[1]:
                    raise ConnectionError
                if stop:
                    await asyncio.Event().wait()

    def outcome():
        assert task.cancelled() or task.result() is None
        said = history[: len(history) - len(turn.answers)]
        started = made[: len(turn.calls)]
        assert stop or started == made
        if api not in ("openai_realtime", "gemini_live"):
            check_messages(api, said)
            assert wire.asked(said) == [name for _, name, _ in started]
        return started, history[len(said) :]

    task = asyncio.create_task(stream())
    return task, outcome


async def converse(api, script, native, take_turn):
    """Give each turn's calls with the messages that follow them, and every call's final text."""
    gates, history, finals, count = defaultdict(asyncio.Event), [], [], 0
    async with Runtime(TOOLS, userdata=gates) as rt:
        rt.subscribe(lambda e: isinstance(e, CallFinished) and finals.append(e.result.content))
        for names, finishing, interrupt, stop in [*script, ([], range(16), False, None), QUIET]:
            made = [
                (None if api == "gemini" else f"c{n}", name, {"n": n})
                for n, name in enumerate(names, count)
            ]
            count += len(names)
            task, outcome = await take_turn(api, rt, made, stop, native)
            await settle()
            for n in finishing:
                gates[n].set()
                await asyncio.sleep(0)
            await settle()
            task.cancel()  # The user barges in, if the turn is still waiting.
            rt.interrupt(background=interrupt)
            await settle()
            history.append(outcome())
        assert (rt.in_flight(), rt.take_updates()) == ([], [])
    return history, finals


@pytest.mark.parametrize("take_turn", [whole_turn, streamed_turn])
@pytest.mark.parametrize(
    ("api", "native"), [*((a, False) for a in APIS), *((a, True) for a in NATIVE)]
)
@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(turns)
def test_any_conversation_gives_a_valid_history_and_loses_no_result(api, native, take_turn, script):
    history, finals = asyncio.run(converse(api, script, native, take_turn))
    still_open, told = set(), Counter()
    for made, messages in history:
        check_messages(api, messages)
        sent = wire.read(messages)
        outputs = [s for s in sent if s.is_output]
        ids = [call_id for call_id, _, _ in made]
        assert sent[: len(outputs)] == outputs, "outputs come before anything else"
        if api in ("anthropic", "bedrock"):
            assert len(messages) <= 1, "they come in the very next message"
        if not (native and api == "openai_responses"):
            assert [s.call_id for s in outputs[: len(ids)]] == ids, "one for each call, in order"
            for (_, _, arguments), output in zip(made, outputs, strict=False):
                assert re.findall(r"done:(\d+)", output.text) in ([], [str(arguments["n"])])
        if native:
            still_open.update(ids)
            assert len({s.call_id for s in outputs}) == len(outputs)
            assert {s.call_id for s in outputs} <= still_open, "nothing follows a call's end"
            still_open -= {s.call_id for s in outputs if not s.open}
        else:
            assert len(outputs) == len(ids), "no second output for an id"
        told.update(n for s in sent for n in re.findall(r"done:(\d+)", s.text))
    assert still_open == set()
    assert told == Counter(re.findall(r"done:(\d+)", " ".join(finals)))
