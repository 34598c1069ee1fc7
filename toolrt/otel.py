"""OpenTelemetry spans, metrics and events, by the GenAI conventions. Needs the extra `otel`."""

import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from toolrt import RunContext, Status, Tool, ToolResult
from toolrt._extras import requires_extra
from toolrt._log import printable

with requires_extra("otel"):
    from opentelemetry import context, metrics, trace

# It got its public name in 1.46, and some agent frameworks still need 1.45.
logs: Any = import_module(f"opentelemetry.{'logs' if find_spec('opentelemetry.logs') else '_logs'}")

__all__ = ["OpenTelemetry"]

_BUCKETS = [0.01 * 2**power for power in range(14)]
# Such a call has not failed: it waits for a person's or the model's decision.
_QUESTIONS = (Status.NEEDS_APPROVAL, Status.NEEDS_CONFIRMATION)


class OpenTelemetry:
    """Gives each call one `execute_tool` span, under its submitter's, and records its duration.

    Use it as `Runtime(tools, instruments=[OpenTelemetry()])`.

    Args:
        tracer_provider: By default, the global one.
        meter_provider: By default, the global one.
        logger_provider: Gets the event for an exception. By default, the global one.
        record_payloads: Put the arguments, and an `ok` call's content, on the span.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        *,
        logger_provider: Any = None,
        record_payloads: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("toolrt", tracer_provider=tracer_provider)
        self._duration = metrics.get_meter(
            "toolrt", meter_provider=meter_provider
        ).create_histogram(
            "gen_ai.execute_tool.duration",
            unit="s",
            description="The time from a tool call's arrival to its end.",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self._logger = logs.get_logger("toolrt", logger_provider=logger_provider)
        self._record_payloads = record_payloads

    def __call__(
        self, ctx: RunContext[Any], tool: Tool[Any, Any, Any] | None, arguments: str | None
    ) -> Callable[[ToolResult], None]:
        begun = time.perf_counter()
        # A name that the model made up would give the metric a series for each invention.
        name = "unknown_tool" if tool is None else tool.name
        common = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
        }
        own = {"gen_ai.tool.call.id": printable(ctx.call_id[:200])}
        if ctx.session_id is not None:
            own["gen_ai.conversation.id"] = printable(ctx.session_id[:200])
        if tool is None:
            own["gen_ai.tool.name"] = printable(ctx.name[:200])
        elif tool.description:
            own["gen_ai.tool.description"] = tool.description
        if self._record_payloads and arguments is not None:
            own["gen_ai.tool.call.arguments"] = arguments
        span = self._tracer.start_span(f"execute_tool {name}", attributes=common | own)
        # This context is the call's own copy, and ends with it, so there is nothing to detach.
        inside = trace.set_span_in_context(span)
        context.attach(inside)

        def finish(result: ToolResult) -> None:
            span.set_attribute("toolrt.status", result.status.value)
            if result.is_error and result.status not in _QUESTIONS:
                common["error.type"] = _error_type(result)
                span.set_attribute("error.type", common["error.type"])
                span.set_status(trace.StatusCode.ERROR)
                if result.exception is not None:
                    self._logger.emit(
                        event_name="gen_ai.execute_tool.exception",
                        severity_number=logs.SeverityNumber.WARN,
                        context=inside,
                        exception=result.exception,
                    )
            elif self._record_payloads and not result.is_error:
                span.set_attribute("gen_ai.tool.call.result", result.content)
            self._duration.record(time.perf_counter() - begun, common, inside)
            span.end()

        return finish


def _error_type(result: ToolResult) -> str:
    if result.exception is not None:
        return type(result.exception).__qualname__
    return "timeout" if result.status is Status.TIMED_OUT else result.status.value
