"""Responses recorded from the real APIs, by pydantic-ai's test suite."""

import json
from collections import Counter

import anthropic.types
from google.genai import types as google
from openai._models import construct_type
from openai.types import chat, realtime, responses

from tests.corpus import corpus
from tests.providers import wire
from tests.providers.sdk import APIS, check_messages
from toolrt import Runtime, tool
from toolrt.providers import openai_chat

# The types of a whole response and of an event. boto3 gives plain dicts.
SDK_TYPES = {
    "openai_chat": (chat.ChatCompletion, chat.ChatCompletionChunk),
    "openai_responses": (responses.Response, responses.ResponseStreamEvent),
    "openai_realtime": (None, realtime.RealtimeServerEvent),
    "anthropic": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    "gemini": (google.GenerateContentResponse, google.GenerateContentResponse),
    "gemini_live": (None, google.LiveServerMessage),
}


def recordings():
    for path in sorted(corpus("provider-responses").glob("*.jsonl")):
        api = path.name.partition(".")[0].removesuffix("_compatible")
        for line in path.read_text().splitlines():
            yield api, json.loads(line)


def as_sdk_object(api, kind, value):
    """Build the object the way the SDK's client does."""
    if api.startswith("gemini"):
        return kind.model_validate(value)
    build = anthropic._models.construct_type if api == "anthropic" else construct_type
    built = build(type_=kind, value=value)
    assert not isinstance(built, dict)
    return built


def calls_of(api, recording, convert=lambda api, kind, value: value):
    whole, event = SDK_TYPES.get(api, (None, None))
    if "body" in recording:
        declared = recording["body"].get("tools") or ()
        spaces = [t["name"] for t in declared if t.get("type") == "namespace"]
        options = {"namespace": spaces[0]} if spaces else {}
        return APIS[api].parse(convert(api, whole, recording["body"]), **options)
    stream = APIS[api].Stream()
    calls = [call for raw in recording["events"] for call in stream.feed(convert(api, event, raw))]
    assert stream.close() == []
    return calls


def meaning(calls):
    return [
        (call.name, call.arguments, call.incomplete, "toolrt_" in call.call_id or call.call_id)
        for call in calls
    ]


def count_calls(node):
    """Count by brute force, knowing no API's layout."""
    if isinstance(node, list):
        return sum(map(count_calls, node))
    if not isinstance(node, dict) or node.get("type") == "server_tool_use":
        return 0
    if node.get("type") in ("function_call", "tool_use") or "functionCall" in node:
        return 1
    if "toolUseId" in node:
        return "name" in node
    return len(node.get("tool_calls") or ()) + sum(map(count_calls, node.values()))


async def test_every_recording_parses_runs_and_renders():
    async def echo(args, ctx):
        return args

    seen = Counter()
    for api, recording in recordings():
        calls = calls_of(api, recording)
        assert calls, recording["source"]
        if "body" in recording:
            assert len(calls) == count_calls(recording["body"]), recording["source"]
        anything = tool(description="Echo.", parameters={"type": "object"}, execute=echo)
        async with Runtime({call.name: anything for call in calls}) as rt:
            results = await rt.call_all(calls)
        messages = APIS[api].render(results)
        check_messages(api, messages)
        for call, sent in zip(calls, wire.read(messages), strict=True):
            assert sent.is_output
            assert sent.call_id == (None if "toolrt_" in call.call_id else call.call_id)
            assert sent.call_id or api == "gemini"
            if not call.incomplete:
                arguments = call.arguments or {}
                expected = json.loads(arguments) if isinstance(arguments, str) else arguments
                assert json.loads(sent.text) == expected
        seen.update(["recordings", *(result.status for result in results)])
    # Gemini itself refused four calls, with UNEXPECTED_TOOL_CALL.
    assert seen == {"recordings": 505, "ok": 520, "invalid": 4}


def test_sdk_objects_give_the_same_calls_as_dicts():
    compared = 0
    for api, recording in recordings():
        if api != "bedrock":
            from_objects = calls_of(api, recording, as_sdk_object)
            assert meaning(from_objects) == meaning(calls_of(api, recording)), recording["source"]
            compared += 1
    assert compared == 441


def test_a_stream_agrees_with_its_closing_event():
    compared = 0
    for api, recording in recordings():
        closing = [e for e in recording.get("events", ()) if "output" in e.get("response", ())]
        ended = [e for e in closing if e["type"] in ("response.done", "response.completed")]
        if ended:
            whole = [event if api == "openai_realtime" else event["response"] for event in ended]
            assert [c for w in whole for c in APIS[api].parse(w)] == calls_of(api, recording)
            compared += 1
    assert compared == 19


def test_the_assistant_message_has_the_ids_of_the_calls():
    for api, recording in recordings():
        if api == "openai_chat" and "body" in recording:
            body = recording["body"]
            for response in (body, as_sdk_object(api, chat.ChatCompletion, body)):
                message = json.loads(json.dumps(openai_chat.message(response)))
                ids = [entry["id"] for entry in message["tool_calls"]]
                assert ids == [call.call_id for call in openai_chat.parse(response)]
                if recording["host"] == "api.openai.com":
                    check_messages(api, [message])
