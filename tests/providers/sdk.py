"""Checks what toolrt writes against the real SDKs' types. An unknown key is a fault."""

import functools
import json
import re
from collections.abc import Iterator

import anthropic.types
import botocore.session
import botocore.validate
from google.genai import types as google
from openai.types import chat, realtime, responses
from pydantic import BaseModel, TypeAdapter

from toolrt import providers

APIS = {
    name: api for name in providers.__all__ if hasattr(api := getattr(providers, name), "Stream")
}
_adapter = functools.cache(TypeAdapter)


def check_tools(api, tools):
    json.dumps(tools, allow_nan=False)
    if api == "bedrock":
        _converse(toolConfig={"tools": tools})
        names = [entry["toolSpec"]["name"] for entry in tools]
    elif api.startswith("gemini"):
        names = [f.name for t in tools for f in google.Tool(**t).function_declarations]
    else:
        kind = {
            "openai_chat": chat.ChatCompletionFunctionToolParam,
            "openai_responses": responses.FunctionToolParam,
            "openai_realtime": realtime.RealtimeFunctionToolParam,
            "anthropic": anthropic.types.ToolParam | anthropic.types.WaitTool20261101Param,
        }[api]
        _typed(kind, tools)
        names = [entry.get("function", entry)["name"] for entry in tools]
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names)


def check_messages(api, messages):
    if api == "bedrock":
        _converse(messages=messages)
        return
    json.dumps(messages, ensure_ascii=False).encode()
    if api.startswith("gemini"):
        for message in messages:
            (google.Content if api == "gemini" else google.LiveClientMessage)(**message)
        return
    kind = {
        "openai_chat": chat.ChatCompletionMessageParam,
        "openai_responses": responses.ResponseInputItemParam,
        "openai_realtime": realtime.ConversationItemCreateEventParam,
        "anthropic": anthropic.types.MessageParam,
    }[api]
    _typed(kind, messages)


def _typed(kind, values):
    # A TypedDict drops the keys that it does not know, and checks an Iterable only when read.
    for value in values:
        assert _read_out(_adapter(kind).validate_python(value)) == value


def _read_out(value):
    if isinstance(value, BaseModel):  # Anthropic's messages also take the blocks of a response.
        return value.model_dump(exclude_unset=True)
    if isinstance(value, dict):
        return {key: _read_out(item) for key, item in value.items()}
    return [_read_out(item) for item in value] if isinstance(value, list | Iterator) else value


@functools.cache
def _converse_shape():
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service.operation_model("Converse").input_shape


def _converse(**request):
    botocore.validate.validate_parameters({"modelId": "m", **request}, _converse_shape())
