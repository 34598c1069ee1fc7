import asyncio
from importlib import import_module

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode, get_current_span

from toolrt import RunContext, ToolCall, ToolFlag, tool
from toolrt.otel import OpenTelemetry
from toolrt.otel import logs as logs_api


class Telemetry:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.providers = TracerProvider(), MeterProvider([self.reader])
        self.providers[0].add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.providers[0].get_tracer("test")

    def spans(self):
        spans = self.exporter.get_finished_spans()
        return {span.attributes.get("gen_ai.tool.call.id", span.name): span for span in spans}


@pytest.fixture
def otel():
    return Telemetry()


@tool(on_duplicate="queue", flags=ToolFlag.CANCELLABLE, timeout=0.05)
async def lookup(word: str, ctx: RunContext):
    """Look a word up."""
    with ctx.userdata.start_as_current_span(f"inside {word}"):
        if word == "hang":
            await asyncio.Event().wait()
    return {"known": "a meaning"}[word]


async def test_each_call_has_one_span_under_its_submitter_s(start, otel):
    rt = await start(lookup, userdata=otel.tracer, instruments=[OpenTelemetry(*otel.providers)])
    with otel.tracer.start_as_current_span("request") as request:
        words = ["known", "known", "secret", "hang"]
        turn = [ToolCall("lookup", {"word": word}, word) for word in words]
        await rt.call_all([*turn, ToolCall("lookup", "{", "cut"), ToolCall("made_up", None, "who")])
        assert get_current_span() is request

    spans = otel.spans()
    calls = [span for span in otel.exporter.get_finished_spans() if "execute_tool" in span.name]
    assert len(calls) == 5
    assert {(span.parent.span_id, span.kind) for span in calls} == {
        (request.context.span_id, SpanKind.INTERNAL)
    }
    assert spans["inside hang"].parent.span_id == spans["hang"].context.span_id
    assert spans["known"].name == "execute_tool lookup"
    assert spans["known"].status.status_code is StatusCode.UNSET
    assert dict(spans["known"].attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "lookup",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "known",
        "gen_ai.tool.description": "Look a word up.",
        "toolrt.status": "ok",
    }
    errors = {"secret": "KeyError", "hang": "timeout", "cut": "invalid", "who": "unknown_tool"}
    for call_id, error in errors.items():
        assert spans[call_id].attributes["error.type"] == error
        assert spans[call_id].status.status_code is StatusCode.ERROR

    [metric] = otel.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert (metric.name, metric.unit) == ("gen_ai.execute_tool.duration", "s")
    points = metric.data.data_points
    assert sum(point.count for point in points) == 5
    assert {point.attributes["gen_ai.tool.name"] for point in points} == {"lookup", "unknown_tool"}


async def test_payloads_are_recorded_when_asked_for(start, otel):
    instrument = OpenTelemetry(*otel.providers, record_payloads=True)
    rt = await start(lookup, userdata=otel.tracer, instruments=[instrument])
    await rt.call_all([ToolCall("lookup", {"word": word}, word) for word in ("known", "other")])
    known, other = (otel.spans()[call_id].attributes for call_id in ("known", "other"))
    assert known["gen_ai.tool.call.arguments"] == '{"word":"known"}'
    assert known["gen_ai.tool.call.result"] == "a meaning"
    assert "gen_ai.tool.call.result" not in other


async def test_an_exception_is_an_event_of_its_span_in_its_conversation(start, otel):
    name = logs_api.__name__.replace("opentelemetry", "opentelemetry.sdk")
    sdk, export = import_module(name), import_module(f"{name}.export")
    logs, exporter = sdk.LoggerProvider(), export.InMemoryLogRecordExporter()
    logs.add_log_record_processor(export.SimpleLogRecordProcessor(exporter))
    instrument = OpenTelemetry(*otel.providers, logger_provider=logs)
    rt = await start(lookup, userdata=otel.tracer, instruments=[instrument])
    async with rt.session("chat-7") as session:
        await session.call_all([ToolCall("lookup", {"word": w}, w) for w in ("known", "other")])

    span = otel.spans()["other"]
    assert span.attributes["gen_ai.conversation.id"] == "chat-7"
    [event] = [log.log_record for log in exporter.get_finished_logs()]
    assert (event.event_name, event.severity_number.value) == ("gen_ai.execute_tool.exception", 13)
    assert (event.trace_id, event.span_id) == (span.context.trace_id, span.context.span_id)
    assert event.attributes["exception.type"] == "KeyError"
    assert event.attributes["exception.message"] == "'other'"
    assert "in lookup" in event.attributes["exception.stacktrace"]


async def test_a_request_for_approval_is_neither_an_error_nor_a_result(start, otel):
    instrument = OpenTelemetry(*otel.providers, record_payloads=True)
    rt = await start(lookup.replace(needs_approval=True), instruments=[instrument])
    await rt.call("lookup", {"word": "known"}, call_id="ask")
    span = otel.spans()["ask"]
    assert span.status.status_code is StatusCode.UNSET
    assert span.attributes["toolrt.status"] == "needs_approval"
    assert not span.attributes.keys() & {"error.type", "gen_ai.tool.call.result"}
