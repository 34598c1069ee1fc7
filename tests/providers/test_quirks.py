"""For any stream, cut anywhere or ended for any reason, a call runs once as it was made, or never.

Each generator gives events as some server sends them, with its quirks chosen at random. Set
TOOLRT_STREAMS for more streams of each API than the default.
"""

import json
import os
import random

import pytest

from tests.providers import wire
from tests.providers.sdk import APIS, check_messages
from tests.providers.wire import chunk, entry

STREAMS = int(os.environ.get("TOOLRT_STREAMS", "60"))
BAD_ENDINGS = ["length", "max_tokens", "content_filter", "refusal", "network_error", "brand_new"]


def made_calls(rng):
    """Give (name, arguments) for calls that all differ, some without arguments."""
    values = [1000, "}{", '"\\', {}, [{"a": {}}], "é"]
    return [
        (f"pay_{n}", {}) if rng.random() < 0.3 else ("pay", {"n": n, "x": rng.choice(values)})
        for n in range(rng.randint(1, 3))
    ]


def split(rng, text):
    size = rng.choice([1, 4, 9, 99])
    return [text[at : at + size] for at in range(0, len(text), size)]


def spelled(rng, arguments):
    return json.dumps(arguments) if arguments else rng.choice(["", "{}"])


def chat_events(rng, calls):
    ids = rng.choice(["own", "own", "empty", "shared"])
    one_index, heads_repeat = rng.random() < 0.3, ids == "own" and rng.random() < 0.3
    for n, (name, arguments) in enumerate(calls):
        index, call_id = 0 if one_index else n, {"own": f"c{n}", "empty": "", "shared": "c"}[ids]
        text = spelled(rng, arguments)
        if ids == "shared":  # Or the next name could not be told from more of this one.
            text = text or "{}"
        if ids == "own" and rng.random() < 0.3:
            yield chunk(entry(index, call_id, name[:2]))
            yield chunk(entry(index, rng.choice([call_id, None]), name[2:]))
        else:
            yield chunk(entry(index, call_id, name, ""))
        head = (call_id, name) if heads_repeat else (None, None)
        before = "{}" if arguments and rng.random() < 0.3 else ""
        again = json.dumps(arguments, separators=(",", ":"))
        repeat = rng.choice(["no", "no", "text", "call"]) if arguments else "no"
        for piece in [before, *split(rng, text + again if repeat == "text" else text)]:
            yield chunk(entry(index, *head, piece))
        if repeat == "call":
            first, *rest = split(rng, again)
            yield chunk(entry(index, rng.choice([call_id or None, None]), name, first))
            yield from (chunk(entry(index, arguments=piece)) for piece in rest)


def block_events(api, rng, calls):
    stops_last, stops = rng.random() < 0.3, []
    for n, (name, arguments) in enumerate(calls):
        *events, stop = wire.block_events(
            api, n, f"c{n}", name, split(rng, spelled(rng, arguments))
        )
        stops += [stop] if stops_last else []
        yield from events if stops_last else [*events, stop]
    yield from stops


def item_events(rng, calls):
    for n, (name, arguments) in enumerate(calls):
        text, at = spelled(rng, arguments), {"output_index": n}
        places = rng.sample(["delta", "done", "item"], rng.randint(0, 3))
        kind = "response.function_call_arguments"
        opened = wire.item(f"c{n}", name, "", "in_progress")
        yield {"type": "response.output_item.added", "item": opened, **at}
        for piece in split(rng, text) if "delta" in places else ():
            yield {"type": f"{kind}.delta", "delta": piece, **at}
        if "done" in places:
            yield {"type": f"{kind}.done", "arguments": text, **at}
        text = text if "item" in places else rng.choice(["", "{}"])
        closed = wire.item(f"c{n}", name, text, rng.choice(["completed", "completed", None]))
        yield from [{"type": "response.output_item.done", "item": closed, **at}] * rng.randint(1, 2)


def gemini_events(rng, calls):
    def event(**function):
        return {"candidates": [{"content": {"parts": [{"functionCall": function}]}}]}

    for name, arguments in calls:
        if not isinstance(arguments.get("x"), str) or rng.random() < 0.3:
            yield event(name=name, args=arguments)
            continue
        yield event(name=name, willContinue=True)
        pieces = [{"jsonPath": "$.n", "numberValue": arguments["n"]}]
        for text in [*arguments["x"], ""]:
            pieces.append({"jsonPath": "$.x", "stringValue": text, "willContinue": bool(text)})
        yield from (event(partialArgs=[piece], willContinue=True) for piece in pieces)
        yield event()


def body(api, rng, calls):
    if api == "openai_chat":
        return list(chat_events(rng, calls))
    if api.startswith("openai"):
        return list(item_events(rng, calls))
    return list(gemini_events(rng, calls) if api == "gemini" else block_events(api, rng, calls))


def ending(api, reason, calls=()):
    if api == "openai_chat":
        return [chunk(finish=reason or "tool_calls")] * 2
    if api.startswith("openai"):
        output = [wire.item(f"c{n}", *call) for n, call in enumerate(calls)]
        response = {"status": reason or "completed", "output": output}
        return [{"type": "response.done", "response": response}]
    if api == "gemini":
        return [{"candidates": [{"finishReason": (reason or "stop").upper()}]}]
    stops = [wire.block_events(api, n, "", "", [])[-1] for n in range(3)] if reason else []
    return [*stops, wire.stop_event(api, reason or "tool_use")]


def runnable(api, events):
    stream = APIS[api].Stream()
    calls = [call for event in events for call in stream.feed(event)] + stream.close()
    in_history = [] if api == "openai_realtime" else sorted(call.name for call in calls)
    assert sorted(wire.asked(stream.messages())) == in_history
    return stream, [
        (c.name, c.arguments if isinstance(c.arguments, dict) else json.loads(c.arguments or "{}"))
        for c in calls
        if not c.incomplete
    ]


@pytest.mark.parametrize("api", [api for api in APIS if api != "gemini_live"])
def test_each_call_runs_once_with_its_own_arguments_or_not_at_all(api):
    for seed in range(STREAMS):
        rng = random.Random(seed)
        calls = made_calls(rng)
        events = body(api, rng, calls)
        stream, ran = runnable(api, events + ending(api, None, calls))
        assert ran == calls, seed
        check_messages(api, stream.messages())
        for cut in rng.sample(range(len(events) + 1), min(len(events), 8)):
            for end in ([], ending(api, rng.choice(BAD_ENDINGS))):
                _, ran = runnable(api, events[:cut] + end)
                assert ran == [call for call in calls if call in ran], (seed, cut, end)
