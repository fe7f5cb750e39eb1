"""What is counted, traced and logged for every request."""

import logging
from collections import defaultdict
from time import perf_counter

from tensorops.service.keys import Caller
from tensorops.service.settings import Settings
from tensorops.service.telemetry.metrics import Metrics
from tensorops.service.telemetry.programs import ProgramFigures
from tensorops.service.telemetry.record import RequestRecord
from tensorops.service.telemetry.tracing import Tracer

log = logging.getLogger("tensorops.requests")


class Telemetry:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.metrics, self._slow_call = metrics, settings.slow_call
        self.programs, self._labels_programs = ProgramFigures(), settings.program_metrics
        self.last_call = 0.0
        """When a call was last answered, by `perf_counter`."""
        self._usage: dict[Caller, list[float]] = defaultdict(_nothing)
        self.tracer = Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None

    def report(self, request: RequestRecord, status: int, sent: int, route: str = "other") -> None:
        """A call is labelled with its op, and timed. Any other request is labelled with its route."""
        seconds, label = perf_counter() - request.started, request.op or route
        self.metrics.count_request(label, status, sent, seconds if request.op else None, request.stages)
        if request.op:
            self.last_call = request.started + seconds
        if program := request.program:
            self.programs.count(program.revision, request, seconds, has_succeeded=status < 400)
            if self._labels_programs:
                outcome = "success" if status < 400 else "failure"
                self.metrics.program_seconds(request.caller.namespace, *program[:2], outcome).observe(seconds)
        if self.tracer:
            self.tracer.record(request, label, status)
        usage = self._usage[request.caller]
        usage[0] += 1
        usage[1] += seconds if request.op else 0
        usage[2] += status >= 400
        is_slow = bool(request.op) and seconds >= self._slow_call
        message = "slow call" if is_slow else "deleted" if request.method == "DELETE" and status < 400 else "request"
        if log.isEnabledFor(level := logging.DEBUG if status < 400 and message == "request" else logging.INFO):
            fields = {"method": request.method, "path": request.path[:256], "status": status, "code": request.code}
            fields |= {"op": request.op or None, "seconds": round(seconds, 6), **request.origin()}
            stages = {"stages": {stage: round(spent, 6) for stage, spent in request.stages}} if is_slow else {}
            log.log(level, message, extra=fields | stages)

    def log_usage(self) -> None:
        """A line for each key that was used since the last time. Metrics are open to all, so they name no key."""
        usage, self._usage = self._usage, defaultdict(_nothing)
        for caller, (requests, seconds, refused) in list(usage.items()):
            if caller.key:
                figures = {"requests": requests, "seconds": round(seconds, 3), "refused": refused}
                log.info("usage", extra={"key": caller.key, "namespace": caller.namespace, **figures})


def _nothing() -> list[float]:
    """Requests, the seconds of those that are calls, and refusals."""
    return [0, 0, 0]
