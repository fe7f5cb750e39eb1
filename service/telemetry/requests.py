"""What is counted, traced and logged for every request."""

import logging
from time import perf_counter

from tensorops.service.settings import Settings
from tensorops.service.telemetry.metrics import Metrics
from tensorops.service.telemetry.record import RequestRecord
from tensorops.service.telemetry.tracing import Tracer

log = logging.getLogger("tensorops.requests")


class Telemetry:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.metrics = metrics
        self.tracer = Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None

    def report(self, request: RequestRecord, status: int, sent: int, route: str = "other") -> None:
        """A call is labelled with its op, and timed. Any other request is labelled with its route."""
        seconds, label = perf_counter() - request.started, request.op or route
        self.metrics.count_request(label, status, sent, seconds if request.op else None, request.stages)
        if self.tracer:
            self.tracer.record(request, label, status)
        if log.isEnabledFor(level := logging.DEBUG if status < 400 else logging.INFO):
            fields = {"method": request.method, "path": request.path[:256], "status": status, "code": request.code}
            fields |= {"request_id": request.request_id.decode(), "seconds": round(seconds, 6)}
            log.log(level, "request", extra=fields)
