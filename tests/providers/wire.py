"""Builds what each API sends, and reads back what toolrt sends it."""

import json
from typing import NamedTuple


class Sent(NamedTuple):
    """An output for a call, or an ordinary message."""

    is_output: bool
    call_id: str | None
    text: str
    open: bool = False


def response(api, calls):
    """Give a whole response with these (id, name, arguments)."""
    items = [item(*call) for call in calls]
    functions = [{"name": n, "args": a} | ({"id": i} if i else {}) for i, n, a in calls]
    if api == "openai_chat":
        entries = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
            for i, n, a in calls
        ]
        message = {"role": "assistant", "content": None, "tool_calls": entries}
        return {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}
    if api == "openai_responses":
        return {"object": "response", "status": "completed", "output": items}
    if api == "openai_realtime":
        return {"type": "response.done", "response": {"status": "completed", "output": items}}
    if api == "anthropic":
        blocks = [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in calls]
        return {
            "type": "message",
            "role": "assistant",
            "content": blocks,
            "stop_reason": "tool_use",
        }
    if api == "bedrock":
        blocks = [{"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a in calls]
        message = {"role": "assistant", "content": blocks}
        return {"output": {"message": message}, "stopReason": "tool_use"}
    if api == "gemini":
        content = {"role": "model", "parts": [{"functionCall": f} for f in functions]}
        return {"candidates": [{"content": content, "finishReason": "STOP"}]}
    return {"toolCall": {"functionCalls": functions}}


def item(call_id, name, arguments, status="completed"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    fields = {"call_id": call_id, "name": name, "arguments": text, "status": status}
    return {"type": "function_call", **fields}


def chunk(*entries, finish=None, **delta):
    delta |= {"tool_calls": list(entries)} if entries else {}
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def entry(index=0, call_id=None, name=None, arguments=None):
    head = {"index": index} | ({} if call_id is None else {"id": call_id, "type": "function"})
    function = {"name": name, "arguments": arguments}
    return head | {"function": {key: value for key, value in function.items() if value is not None}}


def block_events(api, index, call_id, name, fragments):
    """Give the events of one tool call block, for Anthropic or Bedrock."""
    if api == "bedrock":
        at = {"contentBlockIndex": index}
        return [
            {
                "contentBlockStart": at
                | {"start": {"toolUse": {"toolUseId": call_id, "name": name}}}
            },
            *({"contentBlockDelta": at | {"delta": {"toolUse": {"input": f}}}} for f in fragments),
            {"contentBlockStop": at},
        ]
    block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": text} for text in fragments]
    return [
        {"type": "content_block_start", "index": index, "content_block": block},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def stop_event(api, reason):
    if api == "bedrock":
        return {"messageStop": {"stopReason": reason}}
    return {
        "type": "message_delta",
        "delta": {"stop_reason": reason},
        "usage": {"output_tokens": 1},
    }


def events(api, calls, size=3):
    """Give a stream with these calls, their arguments in fragments of `size` characters."""
    stream = []
    for index, (call_id, name, arguments) in enumerate(calls):
        text = json.dumps(arguments)
        fragments = [text[at : at + size] for at in range(0, len(text), size)]
        if api == "openai_chat":
            stream.append(chunk(entry(index, call_id, name, "")))
            stream += [chunk(entry(index, arguments=fragment)) for fragment in fragments]
        elif api in ("anthropic", "bedrock"):
            stream += block_events(api, index, call_id, name, fragments)
        elif api.startswith("openai"):
            at = {"output_index": index}
            opened, closed = item(call_id, name, "", "in_progress"), item(call_id, name, text)
            kind = "response.function_call_arguments"
            stream += [
                {"type": "response.output_item.added", "item": opened, **at},
                *({"type": f"{kind}.delta", "delta": fragment, **at} for fragment in fragments),
                {"type": f"{kind}.done", "arguments": text, "call_id": call_id, **at},
                {"type": "response.output_item.done", "item": closed, **at},
            ]
        else:
            stream.append(response(api, [(call_id, name, arguments)]))
    if api == "openai_chat":
        stream.append(chunk(finish="tool_calls"))
    elif api in ("anthropic", "bedrock"):
        stream.append(stop_event(api, "tool_use"))
    elif api == "openai_responses":
        stream.append({"type": "response.completed", "response": response(api, calls)})
    elif api == "openai_realtime":
        stream.append(response(api, calls))
    return stream


def asked(node):
    """List the names of the calls in the model's messages, for any API."""
    if isinstance(node, list):
        return [name for child in node for name in asked(child)]
    if not isinstance(node, dict) or node.get("type") == "server_tool_use":
        return []
    if "name" in node and node.keys() & {"arguments", "input", "args"}:
        return [node["name"]]
    return asked(list(node.values()))


def read(messages):
    """List the outputs and ordinary texts in what `render` gave, for any API, in order."""
    return [sent for message in messages for sent in _read(message)]


def _read(node):
    if isinstance(node, str):
        yield Sent(False, None, node)
    elif isinstance(node, list):
        yield from read(node)
    elif "tool_call_id" in node:
        yield Sent(True, node["tool_call_id"], node["content"])
    elif node.get("type") == "function_call_output":
        yield Sent(True, node["call_id"], read([node["output"]])[0].text)
    elif "tool_use_id" in node:
        text = read([node["content"]])[0].text
        yield Sent(True, node["tool_use_id"], text, node.get("status") == "running")
    elif node.get("role") in ("assistant", "model"):
        return
    elif "toolUseId" in node:
        yield Sent(True, node["toolUseId"], node["content"][0]["text"])
    elif "response" in node:
        [text] = node["response"].values()
        yield Sent(True, node.get("id"), text, node.get("willContinue", False))
    else:
        yield from read(value for key, value in node.items() if key in _CONTAINERS)


_CONTAINERS = {
    *("text", "content", "parts", "item", "toolResult", "functionResponse"),
    *("toolResponse", "functionResponses", "clientContent", "turns"),
}
