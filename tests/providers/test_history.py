"""Random conversations on a real runtime always give a history that the provider accepts."""

import asyncio
import re
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.providers import wire
from tests.providers.sdk import APIS, check_messages
from toolrt import Image, RunContext, Runtime, ToolError, ToolFlag, tool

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
turns = st.lists(
    st.tuples(
        st.lists(st.sampled_from(NAMES), max_size=4),
        st.lists(st.integers(0, 15), max_size=4),  # The calls that finish during this turn.
        st.booleans(),  # Whether a barge-in also interrupts the background.
    ),
    min_size=1,
    max_size=4,
)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def converse(api, script, native):
    """Give each turn's calls, with the messages that follow them."""
    module, gates, history, count = APIS[api], defaultdict(asyncio.Event), [], 0
    async with Runtime(TOOLS, userdata=gates) as rt:
        for names, finishing, interrupt in [*script, ([], range(16), False)]:
            made = [
                (None if api == "gemini" else f"c{n}", name, {"n": n})
                for n, name in enumerate(names, count)
            ]
            count += len(names)
            calls = module.parse(wire.response(api, made))
            turn = asyncio.create_task(rt.call_all(calls))
            await settle()
            for n in finishing:
                gates[n].set()
                await asyncio.sleep(0)
            await settle()
            turn.cancel()  # The user barges in, if the turn is still waiting.
            rt.interrupt(background=interrupt)
            await settle()
            results = ([] if turn.cancelled() else turn.result()) + rt.take_updates()
            history.append(
                (made, results, module.render(results, calls=calls, native_async=native))
            )
        assert rt.in_flight() == []
    return history


@pytest.mark.parametrize(
    ("api", "native"), [*((a, False) for a in APIS), *((a, True) for a in NATIVE)]
)
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(turns)
def test_any_conversation_gives_a_valid_history_and_loses_no_result(api, native, script):
    still_open, told, ended = set(), Counter(), Counter()
    for made, results, messages in asyncio.run(converse(api, script, native)):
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
        ended.update(n for r in results for n in re.findall(r"done:(\d+)", r.content))
    assert still_open == set()
    assert told == ended
