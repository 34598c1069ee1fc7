import json

import pytest
from google.genai import types as google
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.providers import wire
from tests.providers.sdk import APIS, check_messages
from tests.providers.wire import block_events, chunk, entry, item, stop_event
from toolrt import ToolCall
from toolrt.providers import anthropic, gemini, openai_chat, openai_realtime

BLOCK_APIS = ["anthropic", "bedrock"]
ITEM_APIS = ["openai_responses", "openai_realtime"]
DONE = chunk(finish="tool_calls")


def run(module, events):
    stream = module.Stream()
    fed = [call for event in events for call in stream.feed(event)]
    assert not any(call.incomplete for call in fed)
    rest = stream.close()
    assert stream.close() == []
    return fed, rest


def decoded(call):
    return json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments


arguments = st.dictionaries(st.text("ab}", max_size=2), st.text('{}" \\é', max_size=6), max_size=2)


@pytest.mark.parametrize("api", APIS)
@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["", "a", "b"]), arguments), max_size=4), st.data())
def test_wherever_a_stream_breaks_only_whole_calls_run_and_each_once(api, pairs, data):
    calls = [(call_id, "f", args) for call_id, args in pairs]
    events = wire.events(api, calls, size=data.draw(st.integers(1, 8)))
    fed, rest = run(APIS[api], events)
    assert (list(map(decoded, fed)), rest) == ([args for _, args in pairs], [])

    fed, rest = run(APIS[api], events[: data.draw(st.integers(0, len(events)))])
    runnable = [decoded(call) for call in fed + rest if not call.incomplete]
    assert runnable == [args for _, args in pairs][: len(runnable)]
    assert len(fed + rest) <= len(calls)
    assert all(call.call_id for call in fed + rest)


@pytest.mark.parametrize("api", APIS)
def test_a_call_is_handed_over_while_the_next_is_still_being_written(api):
    first = wire.events(api, [("a", "f", {"n": 1})])
    events = wire.events(api, [("a", "f", {"n": 1}), ("b", "f", {"text": "long" * 9})])
    fed, _ = run(APIS[api], events[: len(first)])
    assert [call.call_id for call in fed] == ["a"]


ONE, TWO = '{"n": 1}', '{"n": 2}'


@pytest.mark.parametrize(
    ("entries", "expected"),
    {
        "every call at index 0": ([(0, "a", "f", ONE), (0, "b", "f", TWO)], [ONE, TWO]),
        "and with empty ids": ([(0, "", "f", ONE), (0, "", "f", ONE)], [ONE, ONE]),
        "and with one id": ([(0, "a", "f", ONE), (0, "a", "f", TWO)], [ONE, TWO]),
        "and with the name sent first": (
            [(0, "", "f", ""), (0, None, None, ONE), (0, "", "f", ""), (0, None, None, TWO)],
            [ONE, TWO],
        ),
        "and interleaved by id": (
            [
                (0, "a", "f", "{"),
                (0, "b", "f", "{"),
                (0, "a", None, ONE[1:]),
                (0, "b", None, TWO[1:]),
            ],
            [ONE, TWO],
        ),
        "interleaved by index": (
            [
                (0, "a", "f", "{"),
                (1, "b", "f", "{"),
                (1, None, None, TWO[1:]),
                (0, None, None, ONE[1:]),
            ],
            [ONE, TWO],
        ),
        "one id at two indexes": ([(0, "a", "f", ONE), (1, "a", "f", ONE)], [ONE, ONE]),
        "no index": ([(None, "a", "f", ONE), (None, "b", "f", TWO)], [ONE, TWO]),
        "id and name in every chunk": (
            [(0, "a", "f", '{"n": '), (0, "a", "f", "{}"), (0, "a", "f", "}"), (0, "a", "f", "")],
            ['{"n": {}}'],
        ),
        "a new id in every chunk": ([(0, "a", "f", "{"), (0, "b", None, ONE[1:])], [ONE]),
        "the whole call sent again": (
            [(0, "a", "f", "{"), (0, None, None, ONE[1:]), (0, "a", "f", ONE)],
            [ONE],
        ),
        "no arguments": ([(0, "a", "f", None), (1, "b", "f", None)], [None, None]),
        "decoded arguments": ([(0, "a", "f", {"n": 1})], [ONE]),
        "a placeholder first": ([(0, "a", "f", "{}"), (0, None, None, ONE)], [ONE]),
        "and the name again": ([(0, "a", "f", "{}"), (0, "a", "f", ONE)], [ONE]),
        "the object twice": ([(0, "a", "f", ONE), (0, None, None, '{"n":1}')], [ONE]),
        "the call again with no id": ([(0, "a", "f", ONE), (0, None, "f", ONE)], [ONE]),
        "and at another index": ([(0, "a", "f", ONE), (1, None, "f", ONE)], [ONE]),
        "two different objects": ([(0, "a", "f", ONE), (0, None, None, TWO)], [ONE + TWO]),
    }.values(),
)
def test_chat_as_compatible_servers_stream_it(entries, expected):
    fed, rest = run(openai_chat, [*(chunk(entry(*fields)) for fields in entries), DONE, DONE])
    assert ([(call.name, call.arguments) for call in fed], rest) == (
        [("f", a) for a in expected],
        [],
    )
    assert len({call.call_id for call in fed}) == len(fed)


@pytest.mark.parametrize("call_id", [None, "a"])
@pytest.mark.parametrize("rest", ["time", "get_time"])
def test_chat_joins_a_name_sent_in_pieces(call_id, rest):
    events = [chunk(entry(0, "a", "get_")), chunk(entry(0, call_id, rest, "{}")), DONE]
    assert run(openai_chat, events) == ([ToolCall("get_time", "{}", "a")], [])


def test_chat_takes_an_id_that_comes_after_the_name():
    events = [chunk(entry(0, "", "f", "")), chunk(entry(0, "a", "f", ONE)), DONE]
    assert run(openai_chat, events) == ([ToolCall("f", ONE, "a")], [])


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.dictionaries(st.just("k"), arguments))
def test_a_finish_reason_on_every_chunk_does_not_hand_over_half_a_call(value):
    text = json.dumps(value)
    events = [chunk(entry(0, "a", "f", char), finish="tool_calls") for char in ["", *text]]
    expected = [ToolCall("f", text, "a")]  # `{}` may be a placeholder until the stream is closed.
    assert run(openai_chat, events) == ((expected, []) if value else ([], expected))


@pytest.mark.parametrize("text", ["", "{", ONE])
def test_chat_never_hands_over_the_call_that_ran_out_of_tokens(text):
    events = [chunk(entry(0, "a", "f", ONE)), chunk(entry(1, "b", "f", text), finish="length")]
    fed, rest = run(openai_chat, events)
    assert (fed, rest) == ([ToolCall("f", ONE, "a")], [ToolCall("f", text or None, "b", True)])


def test_chat_without_a_finish_reason_goes_by_the_text():
    assert run(openai_chat, [chunk(entry(0, "a", "f", ONE))]) == ([], [ToolCall("f", ONE, "a")])
    events = [chunk(entry(0, "a", "f", "")), {"error": {}, "usage": {"total_tokens": 1}}]
    assert run(openai_chat, events) == ([], [ToolCall("f", None, "a", True)])


def test_chat_without_a_finish_reason_runs_an_empty_object_only_once_the_tokens_are_counted():
    events = [chunk(entry(0, "a", "f", "{}")), {"choices": [], "usage": {"total_tokens": 1}}]
    assert run(openai_chat, events[:1]) == ([], [ToolCall("f", "{}", "a", True)])
    assert run(openai_chat, events) == ([], [ToolCall("f", "{}", "a")])


def test_the_streamed_chat_message_is_fit_for_the_history():
    stream = openai_chat.Stream()
    events = [chunk(content="On"), chunk(entry(0, "", "f", ONE), content=" it.")]
    calls = [c for e in [*events, chunk(entry(1, "", "f", '{"n'))] for c in stream.feed(e)]
    calls += stream.close()
    message = stream.message()
    check_messages("openai_chat", [message])
    assert message["content"] == "On it."
    assert [(e["id"], e["function"]["arguments"]) for e in message["tool_calls"]] == [
        (calls[0].call_id, ONE),
        (calls[1].call_id, "{}"),
    ]


@pytest.mark.parametrize("api", BLOCK_APIS)
@pytest.mark.parametrize("text", ["", '{"n": 1', '{"n": {}'])
def test_a_block_that_stops_is_complete_only_if_the_model_went_on(api, text):
    block, arguments = block_events(api, 0, "a", "f", [text]), text or None
    cut_off = run(APIS[api], [*block, stop_event(api, "max_tokens")])
    assert cut_off == run(APIS[api], block) == ([], [ToolCall("f", arguments, "a", True)])
    for sequel in (stop_event(api, "tool_use"), block_events(api, 1, "b", "f", [])[0]):
        assert run(APIS[api], [*block, sequel])[0] == [ToolCall("f", arguments, "a")]


def test_anthropic_calls_that_arrive_whole():
    message = wire.response("anthropic", [("a", "f", {"n": 1})])
    start = {
        "type": "content_block_start",
        "index": 1,
        "content_block": message["content"][0] | {"id": "b"},
    }
    events = [
        {"type": "message_start", "message": message},
        start,
        {"type": "content_block_stop", "index": 1},
        stop_event("anthropic", "tool_use"),
    ]
    assert run(anthropic, events) == ([ToolCall("f", ONE, "a"), ToolCall("f", ONE, "b")], [])


def item_event(kind, body, index=0, **fields):
    return {"type": f"response.output_item.{kind}", "item": body, "output_index": index, **fields}


def ending(status, *items, **fields):
    return {"type": "response.done", "response": {"status": status, "output": items, **fields}}


@pytest.mark.parametrize("api", ITEM_APIS)
def test_an_interrupted_item_never_runs_though_its_arguments_are_done(api):
    cut = item("a", "f", ONE, "incomplete")
    events = [
        item_event("added", item("a", "f", "", "in_progress")),
        {"type": "response.function_call_arguments.done", "call_id": "a", "arguments": ONE},
        item_event("done", cut),
        ending("cancelled", cut),
    ]
    assert run(APIS[api], events) == ([], [ToolCall("f", ONE, "a", True)])


@pytest.mark.parametrize("api", ITEM_APIS)
@pytest.mark.parametrize("status", ["completed", "incomplete"])
def test_an_item_without_a_status_takes_the_responses(api, status):
    body = item("a", "f", ONE, None)
    fed, rest = run(APIS[api], [item_event("done", body), ending(status, body)])
    assert fed + rest == [ToolCall("f", ONE, "a", status != "completed")]


@pytest.mark.parametrize("api", ITEM_APIS)
def test_repeated_renumbered_and_missing_events_give_each_call_once(api):
    first, second = item("a", "f", ONE), item("b", "f", TWO)
    done, end = item_event("done", first, index=3), ending("completed", first, second, id="r")
    fed, rest = run(APIS[api], [done, done, end, end, done])
    assert ([call.call_id for call in fed], rest) == (["a", "b"], [])


def test_one_realtime_stream_serves_a_connection_that_reuses_ids_and_does_not_grow():
    stream = openai_realtime.Stream()
    for number in range(50):
        body, key = item("call_0", "f", ONE), f"r{number}"
        events = [
            {"type": "response.created", "response": {"id": key}},
            item_event("done", body, response_id=key),
            ending("cancelled", body, id=key),
        ]
        assert [len(stream.feed(event)) for event in events] == [0, 1, 0]
        assert stream.close() == []
    assert len(stream._responses) == 1


def test_closing_after_one_response_spares_another_that_is_under_way():
    stream = openai_realtime.Stream()
    stream.feed(item_event("added", item("a", "f", "", "in_progress"), response_id="main"))
    stream.feed(ending("completed", id="aside"))
    assert stream.take_cut_off() == []
    done = item_event("done", item("a", "f", ONE), response_id="main")
    assert stream.feed(done) == [ToolCall("f", ONE, "a")]


def partial(*pieces, **function):
    call = {"partialArgs": list(pieces), "willContinue": True} | function
    return {"candidates": [{"content": {"parts": [{"functionCall": call}]}}]}


VERTEX = [
    partial(name="f", id="a"),
    partial({"jsonPath": "$.to.city", "stringValue": "Os", "willContinue": True}),
    partial({"jsonPath": "$.to.city", "stringValue": "lo", "willContinue": True}),
    partial({"jsonPath": "$.to.city"}, {"jsonPath": "$.stops[0].n", "numberValue": 2.0}),
    partial({"jsonPath": "$.stops[1]", "nullValue": "NULL_VALUE"}),
    partial({"jsonPath": "$['a.b']", "boolValue": False}),
    partial(willContinue=False),
]


@pytest.mark.parametrize("convert", [dict, google.GenerateContentResponse.model_validate])
def test_vertex_streams_arguments_by_path(convert):
    [call], _ = run(gemini, map(convert, VERTEX))
    expected = {"to": {"city": "Oslo"}, "stops": [{"n": 2}, None], "a.b": False}
    assert json.dumps(call.arguments) == json.dumps(expected)
    fed, [rest] = run(gemini, map(convert, VERTEX[:-1]))
    assert (fed, rest.incomplete) == ([], True)


@pytest.mark.parametrize("path", ["", "$", "a", "$.a[5]", "$.a[999999999]", "$..a", "$.to.city.x"])
def test_a_path_that_cannot_be_followed_makes_the_call_incomplete(path):
    events = [*VERTEX[:-1], partial({"jsonPath": path, "numberValue": 1}), VERTEX[-1]]
    fed, [rest] = run(gemini, events)
    assert (fed, rest.incomplete) == ([], True)


def started(api, events):
    fed, rest = run(APIS[api], events)
    return [(call.read_arguments(), call.incomplete) for call in fed + rest]


@pytest.mark.parametrize("api", ITEM_APIS)
@pytest.mark.parametrize(
    ("index", "done_id", "last_id"), [(0, "a", "z"), (1, "a", "a"), (0, "b", "b"), (0, "b", "z")]
)
def test_a_call_whose_id_or_index_changes_runs_once(api, index, done_id, last_id):
    events = [
        item_event("added", item("a", "f", "", "in_progress")),
        item_event("done", item(done_id, "f", ONE), index),
        *[ending("completed", item(last_id, "f", ONE))] * 2,
    ]
    assert started(api, events) == [({"n": 1}, False)]


def test_calls_with_new_ids_at_the_end_are_told_apart_by_their_arguments():
    end = ending("completed", item("y", "f", ONE), item("z", "f", TWO.replace(" ", "")))
    events = [item_event("done", item("b", "f", TWO), 1), end]
    assert started("openai_responses", events) == [({"n": 2}, False), ({"n": 1}, False)]


@pytest.mark.parametrize("api", ITEM_APIS)
@pytest.mark.parametrize("text", ["{}", TWO])
def test_calls_at_one_index_do_not_take_each_others_arguments(api, text):
    events = []
    for call_id, arguments in ("a", ONE), ("b", text):
        own = {"id": f"fc_{call_id}"}
        piece = {"item_id": own["id"], "output_index": 0, "arguments": arguments}
        events += [
            item_event("added", item(call_id, "f", "", "in_progress") | own),
            {"type": "response.function_call_arguments.done", **piece},
            item_event("done", item(call_id, "f", "") | own),
        ]
    events.append(ending("completed"))
    assert started(api, events) == [({"n": 1}, False), (json.loads(text), False)]


@pytest.mark.parametrize("details", ["incomplete_details", "status_details"])
@pytest.mark.parametrize(
    ("reason", "cut_off"),
    [
        ("max_output_tokens", [False, True]),
        ("content_filter", [True, True]),
        ("steered", [False, False]),
    ],
)
def test_why_a_response_is_incomplete_counts_as_it_does_in_chat(details, reason, cut_off):
    items = item("a", "f", ONE), item("b", "f", "")
    end = ending("incomplete", *items, **{details: {"reason": reason}})
    assert [call.incomplete for call in openai_realtime.parse(end)] == cut_off
    assert [flag for _, flag in started("openai_responses", [end])] == cut_off


@pytest.mark.parametrize("api", BLOCK_APIS)
@pytest.mark.parametrize("fragments", [["{}", ONE], [ONE, ONE]])
def test_a_blocks_input_may_come_twice_or_after_a_placeholder(api, fragments):
    blocks = block_events(api, 0, "a", "f", fragments)
    assert started(api, [*blocks, stop_event(api, "tool_use")]) == [({"n": 1}, False)]


@pytest.mark.parametrize(
    ("reason", "cut_off"), [("length", True), ("content_filter", True), ("null", False)]
)
@pytest.mark.parametrize("api", ["openai_chat", *BLOCK_APIS])
def test_a_good_ending_does_not_undo_a_bad_one(api, reason, cut_off):
    *events, good = wire.events(api, [("a", "f", {})])
    before = chunk(finish=reason) if api == "openai_chat" else stop_event(api, reason)
    assert started(api, [*events, before, good]) == [({}, cut_off)]
