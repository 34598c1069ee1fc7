"""toolrt under the real OpenTelemetry SDK, with no exporter."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from toolrt.otel import OpenTelemetry


def instrument(on_span_end) -> OpenTelemetry:
    class Processor(SpanProcessor):
        def on_end(self, span):
            on_span_end()

    traces = TracerProvider(shutdown_on_exit=False)
    traces.add_span_processor(Processor())
    return OpenTelemetry(traces, MeterProvider(shutdown_on_exit=False))
