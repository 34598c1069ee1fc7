"""`StreamedTurn`, and the message that each stream gives for the history."""

import asyncio
import json

import pytest
from anthropic._models import construct_type
from anthropic.types.beta import BetaRawMessageStreamEvent
from google.genai import types as google

from tests.providers import wire
from tests.providers.sdk import APIS, check_messages
from tests.providers.test_history import settle
from tests.providers.test_recordings import SDK_TYPES, as_sdk_object, recordings
from toolrt import RunContext, ToolFlag, keep_results, tool
from toolrt.providers import StreamedTurn, anthropic, bedrock, gemini, openai_chat, openai_responses

ASK = {"role": "user", "content": "Go."}


@tool(on_duplicate="reject", duplicate_key=lambda args: str(args["euros"]))
async def pay(euros: int, ctx: RunContext):
    """Pay."""
    ctx.userdata["paid"].append(euros)
    return f"Paid {euros}."


@tool
async def book(ctx: RunContext, table: int = 0):
    """Book, and outlive a barge-in."""
    await ctx.userdata["gate"].wait()
    return f"Booked {table}."


@tool(flags=ToolFlag.CANCELLABLE)
async def search(ctx: RunContext):
    """Search until stopped."""
    await asyncio.Event().wait()


@tool
async def export(ctx: RunContext):
    """Export in the background."""
    await ctx.update("Started.")
    return await book(ctx)


@pytest.fixture
async def rt(start):
    return await start(pay, book, search, export, userdata={"paid": [], "gate": asyncio.Event()})


async def play(api, rt, history, events, **options):
    async with StreamedTurn(APIS[api], rt, history, **options) as turn:
        for event in events:
            turn.feed(event)
            await asyncio.sleep(0)
    return turn


def texts(messages):
    return [sent.text for sent in wire.read(messages)]


@pytest.mark.parametrize("how", ["parse", "Stream"])
@pytest.mark.parametrize("api", APIS)
async def test_the_calls_of_a_response_are_one_turn_even_if_submitted_one_by_one(api, how, rt):
    twins = [(call_id, "pay", {"euros": 5}) for call_id in "ab"]
    if how == "parse" or api == "gemini_live":
        calls = APIS[api].parse(wire.response(api, twins))
    else:
        stream = APIS[api].Stream()
        calls = [call for event in wire.events(api, twins) for call in stream.feed(event)]
    assert [(await rt.submit(call).reply()).status for call in calls] == ["ok", "rejected"]


async def test_each_response_of_a_realtime_connection_is_a_turn_of_its_own(rt):
    stream = APIS["openai_realtime"].Stream()
    for call_id in "ab":
        for event in wire.events("openai_realtime", [(call_id, "pay", {"euros": 5})]):
            await rt.call_all(stream.feed(event))
    assert rt.userdata["paid"] == [5, 5]


@pytest.mark.parametrize("api", APIS)
async def test_a_barge_in_keeps_the_replies_so_far_and_the_rest_follow(api, rt):
    made, history = [("a", "pay", {"euros": 5}), ("b", "book", {}), ("c", "search", {})], [ASK]
    task = asyncio.create_task(play(api, rt, history, wire.events(api, made)))
    await settle(60)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    paid, *pending = [sent.text for sent in wire.read(history) if sent.is_output]
    assert paid == "Paid 5."
    assert ["has not finished" in text for text in pending] == [True, True]

    rt.userdata["gate"].set()
    await settle()
    before = len(history)
    async with StreamedTurn(APIS[api], rt, history) as turn:
        late = " ".join(texts(history[before:]))  # In time for the request.
    assert "Booked 0." in late
    assert "cancelled" in late
    assert (turn.answers, rt.in_flight()) == ([], [])


async def test_a_broken_stream_that_started_nothing_leaves_the_history_alone(rt):
    history = [ASK]
    events = [wire.chunk(wire.entry(0, "a", "pay", '{"euros": 5}'), content="I will"), "junk"]
    with pytest.raises(ValueError, match="expected"):
        await play("openai_chat", rt, history, events)
    assert (history, rt.userdata["paid"]) == ([ASK], [])


async def test_an_earlier_turns_reply_does_not_answer_a_call_that_reuses_its_id(rt):
    rt.submit("book", {"table": 1}, call_id="call_0")
    async with StreamedTurn(openai_chat, rt, [ASK]) as turn:
        for event in wire.events("openai_chat", [("call_0", "book", {"table": 2})]):
            turn.feed(event)
        rt.userdata["gate"].set()
    output, update = texts(turn.answers)
    assert output == "Booked 2."
    assert "Booked 1." in update


async def test_nor_does_it_after_a_barge_in(rt):
    earlier = rt.submit("book", {"table": 1}, call_id="call_0")
    turn = StreamedTurn(openai_chat, rt, [ASK])

    async def barged_in():
        async with turn:
            rt.userdata["gate"].set()
            await settle()
            rt.userdata["gate"].clear()
            for event in wire.events("openai_chat", [(earlier.call_id, "book", {"table": 2})]):
                turn.feed(event)
            raise asyncio.CancelledError

    await asyncio.wait([asyncio.create_task(barged_in())])
    output, update = texts(turn.answers)
    assert "has not finished" in output
    assert "Booked 1." in update


async def test_a_barge_in_spares_a_background_call_whose_reply_was_not_yet_read(start):
    userdata = {"gate": asyncio.Event()}
    rt = await start(book, export.replace(flags=ToolFlag.CANCELLABLE), userdata=userdata)
    history, events = [], wire.events("anthropic", [("a", "book", {}), ("b", "export", {})])
    task = asyncio.create_task(play("anthropic", rt, history, events))
    await settle(60)
    task.cancel()
    await asyncio.wait([task])
    assert "Started." in texts(history)[1]
    assert [call.state for call in rt.in_flight()] == ["running", "background"]
    userdata["gate"].set()


async def test_a_loop_over_handles_loses_no_reply_inside_keep_results(rt):
    made = [("a", "pay", {"euros": 5}), ("b", "book", {})]
    calls = openai_chat.parse(wire.response("openai_chat", made))

    async def wait():
        with keep_results(rt):
            return [await handle.reply() for handle in list(map(rt.submit, calls))]

    task = asyncio.create_task(wait())
    await settle()
    task.cancel()
    await asyncio.wait([task])
    paid, pending = texts(openai_chat.render(rt.take_updates(), calls=calls))
    assert paid == "Paid 5."
    assert "has not finished" in pending


async def test_anthropics_wait_tool_is_answered(rt):
    history = [ASK]
    for made in (("a", "export", {}), ("w", "wait", {})):
        if made[1] == "wait":
            asyncio.get_running_loop().call_soon(rt.userdata["gate"].set)
        events = wire.events("anthropic", [made], size=99)
        turn = await play("anthropic", rt, history, events, native_async=True)
    assert texts(turn.answers) == ["The wait is over.", "Booked 0."]
    check_messages("anthropic", history)


async def test_misuse_is_refused_before_anything_runs(rt):
    with pytest.raises(TypeError, match="medai"):
        StreamedTurn(openai_chat, rt, [], medai=False)
    with pytest.raises(TypeError, match="a module of toolrt"):
        StreamedTurn(google, rt, [])
    turn = await play("openai_chat", rt, [], [wire.chunk(content="Hi.")])
    with pytest.raises(RuntimeError, match="inside its `async with`"):
        turn.feed(wire.chunk())
    with pytest.raises(RuntimeError, match="one response"):
        await turn.__aenter__()


def said(module, events):
    stream = module.Stream()
    for event in events:
        stream.feed(event)
    return stream.messages()


def block(index, head, *deltas, **stop):
    return [
        {"type": "content_block_start", "index": index, "content_block": head},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index, **stop},
    ]


THOUGHT = block(
    0,
    {"type": "thinking", "thinking": "", "signature": ""},
    *({"type": "thinking_delta", "thinking": text} for text in "Hm"),
    {"type": "signature_delta", "signature": "sig"},
)
FALLBACK = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}


def paying(index, call_id, euros):
    return wire.block_events("anthropic", index, call_id, "pay", [json.dumps({"euros": euros})])


def as_beta(event):
    return construct_type(type_=BetaRawMessageStreamEvent, value=event)


@pytest.mark.parametrize("convert", [dict, as_beta])
async def test_a_fallback_withdraws_a_call_and_does_not_repeat_one_that_had_started(rt, convert):
    events = [*THOUGHT, *paying(1, "a", 1), *paying(2, "b", 2), *block(3, FALLBACK)]
    events += [*paying(4, "c", 1), *paying(5, "d", 3), wire.stop_event("anthropic", "tool_use")]
    history = []
    await play("anthropic", rt, history, map(convert, events))
    assert rt.userdata["paid"] == [1, 3]
    seam, *uses = history[0]["content"]
    assert seam == FALLBACK
    assert (
        {use["id"] for use in uses} == {sent.call_id for sent in wire.read(history[1:])} == {*"ad"}
    )


@pytest.mark.parametrize("convert", [dict, as_beta])
async def test_a_block_that_stops_as_incomplete_neither_runs_nor_is_answered(rt, convert):
    *events, stop = paying(0, "a", 1)
    events += [stop | {"incomplete": True}, *block(0, FALLBACK), *paying(1, "b", 2)]
    history = []
    await play("anthropic", rt, history, map(convert, events))
    assert (rt.userdata["paid"], wire.asked(history), texts(history[1:])) == (
        [2],
        ["pay"],
        ["Paid 2."],
    )


def test_anthropic_keeps_thoughts_and_partial_text_but_nothing_that_dangles():
    search = block(1, {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
    text = block(2, {"type": "text", "text": ""}, {"type": "text_delta", "text": "So"})[:-1]
    assert said(anthropic, THOUGHT + search) == []
    [message] = said(anthropic, THOUGHT + search + text)
    assert message["content"] == [
        {"type": "thinking", "thinking": "Hm", "signature": "sig"},
        {"type": "text", "text": "So"},
    ]


def test_bedrock_keeps_reasoning_and_text():
    deltas = [(0, {"reasoningContent": part}) for part in ({"text": "Hm"}, {"signature": "sig"})]
    events = [{"contentBlockDelta": {"contentBlockIndex": n, "delta": d}} for n, d in deltas]
    events.append({"contentBlockStop": {"contentBlockIndex": 0}})
    assert said(bedrock, events) == []
    events.append({"contentBlockDelta": {"contentBlockIndex": 1, "delta": {"text": "So"}}})
    [message] = said(bedrock, events)
    check_messages("bedrock", [message])
    reasoning = {"reasoningText": {"text": "Hm", "signature": "sig"}}
    assert message["content"] == [{"reasoningContent": reasoning}, {"text": "So"}]


def test_gemini_keeps_thought_signatures_and_is_sent_no_generated_id():
    call = google.FunctionCall(name="f", args={"a": None})
    parts = [
        {"text": "On"},
        {"text": " it."},
        {"function_call": call, "thought_signature": b"\xfb"},
    ]
    events = [
        google.GenerateContentResponse(candidates=[{"content": {"parts": [p]}}]) for p in parts
    ]
    [message] = said(gemini, events)
    expected = google.Content(role="model", parts=[{"text": "On it."}, parts[2]])
    assert google.Content(**message) == expected


def test_responses_keeps_reasoning_only_with_what_it_led_to():
    thought = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "x"}
    events = [{"type": "response.output_item.done", "output_index": 9, "item": thought}]
    call = wire.events("openai_responses", [("a", "f", {"n": 1})])[:-1]
    assert said(openai_responses, events + call) == [thought, wire.item("a", "f", {"n": 1})]
    events += [
        {"type": "response.output_item.added", "output_index": 1, "item": {"type": "message"}},
        {"type": "response.output_text.delta", "output_index": 1, "delta": "So"},
    ]
    assert said(openai_responses, events) == [{"role": "assistant", "content": "So"}]


def test_chat_joins_openrouters_reasoning_details():
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "x", "id": "a"}
    pieces = [text | {"text": "H"}, text | {"text": "m"}, text | {"signature": "sig"}, sealed]
    [message] = said(openai_chat, [wire.chunk(reasoning_details=[p], content=".") for p in pieces])
    assert message["reasoning_details"] == [text | {"text": "Hm", "signature": "sig"}, sealed]


def test_a_recorded_stream_gives_one_message_from_dicts_and_from_sdk_objects():
    compared = 0
    for api, recording in recordings():
        if "events" not in recording or api in ("openai_realtime", "gemini_live"):
            continue
        messages = said(APIS[api], recording["events"])
        assert wire.asked(messages), recording["source"]
        if api == "openai_responses":
            assert len(messages) == len(recording["events"][-1]["response"]["output"])
        elif api != "openai_chat" or recording["host"] == "api.openai.com":
            check_messages(api, messages)
        if api != "bedrock":
            objects = [as_sdk_object(api, SDK_TYPES[api][1], e) for e in recording["events"]]
            assert wire.asked(said(APIS[api], objects)) == wire.asked(messages)
        compared += 1
    assert compared == 33


LOOSE_NAMES = ["Pay", "functions.pay", "pay<|channel|>commentary"]


@pytest.mark.parametrize("name", LOOSE_NAMES)
@pytest.mark.parametrize("api", APIS)
async def test_a_call_whose_name_was_repaired_gets_its_reply(api, name, rt):
    history = [ASK]
    turn = await play(api, rt, history, wire.events(api, [("a", name, {"euros": 5})]))
    assert texts(turn.answers) == ["Paid 5."]
    if api == "gemini":  # It pairs a response with its call by name.
        assert turn.answers[0]["parts"][0]["functionResponse"]["name"] == name
    elif api not in ("openai_realtime", "gemini_live"):
        assert wire.asked(history) == [name if name == "Pay" else "pay"]


@pytest.mark.parametrize(
    ("name", "kept"), [("functions.pay", "pay"), ("$look up", "_look_up"), ("", "_")]
)
@pytest.mark.parametrize("api", ["openai_chat", "openai_responses", "anthropic", "bedrock"])
def test_a_whole_response_is_mended_for_the_history(api, name, kept):
    module, response = APIS[api], wire.response(api, [("", name, {"euros": 5})])
    response |= {"id": "r", "ResponseMetadata": {"RequestId": "r"}}
    said = module.messages(response) if module is openai_responses else [module.message(response)]
    assert wire.asked(said) == [kept]
    assert module.parse(response)[0].call_id in json.dumps(said)
    check_messages(api, said)


def test_blank_text_is_left_out_of_a_whole_message():
    response = wire.response("anthropic", [("a", "pay", {})])
    response["content"].insert(0, {"type": "text", "text": "\n"})
    assert anthropic.message(response)["content"] == response["content"][1:]
    response = wire.response("bedrock", [("a", "pay", {})])
    content = response["output"]["message"]["content"]
    content.insert(0, {"text": ""})
    assert bedrock.message(response)["content"] == content[1:]


@pytest.mark.parametrize("text", ["{'euros': 5,}", '```json\n{"euros": 5}\n```'])
async def test_the_history_shows_loose_arguments_as_they_were_understood(text, rt):
    history, events = [ASK], [wire.chunk(wire.entry(0, "a", "pay", text), finish="tool_calls")]
    await play("openai_chat", rt, history, events)
    assert history[1]["tool_calls"][0]["function"]["arguments"] == '{"euros": 5}'
    assert history[2]["content"] == "Paid 5."
