"""OpenTelemetry traces: a span for each request, with one for each of its stages.

They are made after the reply has gone, from the times that the metrics use, so they delay no answer.
"""

import time

from tensorops.service.telemetry.record import RequestRecord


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

    def record(self, request: RequestRecord, name: str, status: int) -> None:
        from opentelemetry import propagate, trace

        now = time.time_ns()
        start = now - int(1e9 * (time.perf_counter() - request.started))
        caller = propagate.extract({field: request.header(field.encode()) for field in ("traceparent", "tracestate")})
        attributes: dict[str, str | int] = {
            "http.request.method": request.method,
            "http.response.status_code": status,
            "tensorops.request_id": request.request_id.decode(),
            **({"error.type": request.code} if request.code else {}),
        }
        span = self._tracer.start_span(name, caller, trace.SpanKind.SERVER, attributes, start_time=start)
        for stage, seconds in request.stages:
            child = self._tracer.start_span(stage, trace.set_span_in_context(span), start_time=start)
            child.end(start := start + int(1e9 * seconds))
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end(now)

    def close(self) -> None:
        self._provider.shutdown()
