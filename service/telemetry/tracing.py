"""OpenTelemetry traces: a span for each request, with one for each of its stages.

They are made after the reply has gone, from the times that the metrics use, so they delay no answer.
"""

import time
from typing import TYPE_CHECKING

from tensorops.service.settings import Settings

if TYPE_CHECKING:
    from tensorops.service.http.context import Exchange


class Tracer:
    def __init__(self, endpoint: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "tensorops"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint.rstrip('/')}/v1/traces")))
        self._tracer = self._provider.get_tracer("tensorops")

    def record(self, exchange: "Exchange", name: str, status: int) -> None:
        from opentelemetry import propagate, trace

        now = time.time_ns()
        start = now - int(1e9 * (time.perf_counter() - exchange.started))
        caller = propagate.extract({field: exchange.header(field.encode()) for field in ("traceparent", "tracestate")})
        attributes: dict[str, str | int] = {
            "http.request.method": exchange.method,
            "http.response.status_code": status,
            "tensorops.request_id": exchange.request_id.decode(),
            **({"error.type": exchange.code} if exchange.code else {}),
        }
        span = self._tracer.start_span(name, caller, trace.SpanKind.SERVER, attributes, start_time=start)
        for stage, seconds in exchange.stages:
            child = self._tracer.start_span(stage, trace.set_span_in_context(span), start_time=start)
            child.end(start := start + int(1e9 * seconds))
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end(now)

    def close(self) -> None:
        self._provider.shutdown()


def tracer_for(settings: Settings) -> Tracer | None:
    return Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None
