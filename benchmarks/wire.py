"""One call to the forecast tool as each model API sends it: whole, and streamed in fragments."""

import json

from benchmarks.work import ARGUMENTS, NAME

_OBJECT = json.loads(ARGUMENTS)
_CHAT = {"index": 0, "id": "call_1", "type": "function"}
_USE = {"type": "tool_use", "id": "call_1", "name": NAME}
_BEDROCK = {"toolUseId": "call_1", "name": NAME}
_GEMINI = {"id": "call_1", "name": NAME, "args": _OBJECT}


def _item(arguments, status="completed"):
    call = {"type": "function_call", "call_id": "call_1", "name": NAME}
    return call | {"arguments": arguments, "status": status}


def _candidate(function, **fields):
    return {"candidates": [{"content": {"parts": [{"functionCall": function}]}, **fields}]}


_MESSAGE = {"tool_calls": [_CHAT | {"function": {"name": NAME, "arguments": ARGUMENTS}}]}
_RESPONSE = {"id": "resp_1", "status": "completed", "output": [_item(ARGUMENTS)]}
RESPONSES = {
    "openai_chat": {"choices": [{"message": _MESSAGE, "finish_reason": "tool_calls"}]},
    "openai_responses": _RESPONSE,
    "openai_realtime": {"type": "response.done", "response": _RESPONSE},
    "anthropic": {"content": [_USE | {"input": _OBJECT}], "stop_reason": "tool_use"},
    "gemini": _candidate(_GEMINI, finishReason="STOP"),
    "gemini_live": {"toolCall": {"functionCalls": [_GEMINI]}},
    "bedrock": {
        "output": {"message": {"content": [{"toolUse": _BEDROCK | {"input": _OBJECT}}]}},
        "stopReason": "tool_use",
    },
}


def _json_fragments(pieces):
    return ['{"city":"', *pieces, '"}']


def _chat(pieces):
    def chunk(entry):
        return {"choices": [{"index": 0, "delta": {"tool_calls": [entry]}}]}

    yield chunk(_CHAT | {"function": {"name": NAME, "arguments": ""}})
    for text in _json_fragments(pieces):
        yield chunk({"index": 0, "function": {"arguments": text}})
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}


def _items(pieces):
    fragments, place = _json_fragments(pieces), {"output_index": 0}
    yield place | {"type": "response.output_item.added", "item": _item("", "in_progress")}
    for text in fragments:
        yield place | {"type": "response.function_call_arguments.delta", "delta": text}
    yield place | {"type": "response.output_item.done", "item": _item("".join(fragments))}


def _anthropic(pieces):
    yield {"type": "content_block_start", "index": 0, "content_block": _USE | {"input": {}}}
    for text in _json_fragments(pieces):
        delta = {"type": "input_json_delta", "partial_json": text}
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}


def _gemini(pieces):
    yield _candidate({"name": NAME, "willContinue": True})
    for text in [*pieces, ""]:
        part = {"jsonPath": "$.city", "stringValue": text, "willContinue": bool(text)}
        yield _candidate({"partialArgs": [part], "willContinue": True})
    yield _candidate({}, finishReason="STOP")


def _bedrock(pieces):
    place = {"contentBlockIndex": 0}
    yield {"contentBlockStart": place | {"start": {"toolUse": _BEDROCK}}}
    for text in _json_fragments(pieces):
        yield {"contentBlockDelta": place | {"delta": {"toolUse": {"input": text}}}}
    yield {"contentBlockStop": place}
    yield {"messageStop": {"stopReason": "tool_use"}}


# Each gives the events for a `city` that arrives in these pieces. Gemini Live sends calls whole.
STREAMS = {
    "openai_chat": _chat,
    "openai_responses": _items,
    "openai_realtime": _items,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "bedrock": _bedrock,
}
