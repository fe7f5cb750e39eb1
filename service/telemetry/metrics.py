"""Prometheus metrics. Every label comes from a closed set, never from a caller's text, but for `program_seconds`."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
    multiprocess,
)
from prometheus_client.core import GaugeMetricFamily

from tensorops.ops.cancellation import Abandoned, within
from tensorops.schemas.errors import StorageFull, Unavailable

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""With several workers, each writes its figures to this variable's folder, and a scrape adds them up."""

_LONGEST_SAMPLING = 1  # seconds
_STAGES = ("read", "queue", "decode", "plan", "run", "encode")
_SECONDS = (0.0001, 0.0005, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Sample(NamedTuple):
    name: str
    meaning: str
    value: float
    labels: tuple[tuple[str, str], ...] = ()


class Tally:
    """A counter that the event loop adds to without a lock. What it has gathered is passed on once a second."""

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self.total = self._passed_on = 0.0

    def flush(self) -> None:
        total = self.total
        self._counter.inc(total - self._passed_on)
        self._passed_on = total


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._samplers: list[Callable[[], Iterable[Sample]]] = []
        # Finding a labelled child costs more than updating it, so each is looked up once.
        self.requests = cache(self._counter("requests", "Requests answered", "op", "status").labels)
        self.errors = cache(self._counter("errors", "Refusals, by error code", "code").labels)
        self.request_seconds = cache(
            self._histogram("request_seconds", "From a call's headers to its reply's end", "op").labels
        )
        self.program_seconds = cache(
            self._histogram(
                "program_seconds", "The same for each stored program", "namespace", "program", "version", "outcome"
            ).labels
        )
        stage_seconds = self._counter("stage_seconds", "Time spent in each stage of a call", "stage")
        self.stage_seconds = {stage: Tally(stage_seconds.labels(stage)) for stage in _STAGES}
        self.received_bytes = Tally(self._counter("received_bytes", "Bytes of request bodies, before decompression"))
        self.sent_bytes = Tally(self._counter("sent_bytes", "Bytes of reply bodies"))
        self._flushing = threading.Lock()
        self.compiles = self._counter("kernel_compiles", "Kernels sent to the compiler", "outcome")
        # A series that appears only with its first event hides that event from `rate` and `increase`.
        for code in ("internal", "overloaded", "unavailable", "storage_full"):
            self.errors(code)
        for outcome in ("compiled", "failed"):
            self.compiles.labels(outcome)
        self.queued = self._gauge("queued_calls", "Large calls that are running or waiting for a thread")
        self.reserved_bytes = self._gauge("memory_reserved_bytes", "The part of the memory budget that is in use")
        self.budget_bytes = self._gauge("memory_budget_bytes", "Memory that calls in progress may take")

    def count_request(
        self, op: str, status: int, sent: int, seconds: float | None, stages: Iterable[tuple[str, float]]
    ) -> None:
        """Only a call has its `seconds` observed."""
        self.requests(op, status).inc()
        self.sent_bytes.total += sent
        if seconds is not None:
            self.request_seconds(op).observe(seconds)
        for stage, spent in stages:
            self.stage_seconds[stage].total += spent

    def sample(self, read: Callable[[], Iterable[Sample]]) -> None:
        """Add gauges that are read at each scrape, from state that all workers share."""
        self._samplers.append(read)

    def flush(self) -> None:
        with self._flushing:
            for tally in (*self.stage_seconds.values(), self.received_bytes, self.sent_bytes):
                tally.flush()

    def render(self) -> bytes:
        self.flush()
        registry = self._registry
        if folder := os.environ.get(SHARED_FOLDER):
            _forget_dead_workers(Path(folder))
            multiprocess.MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
        return generate_latest(registry) + generate_latest(self)

    def collect(self) -> Iterable[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}
        for read in self._samplers:
            with contextlib.suppress(
                Unavailable, StorageFull, Abandoned
            ):  # A store must not take the other metrics with it.
                for name, meaning, value, labels in within(_LONGEST_SAMPLING, list[Sample], read()):
                    family = families.setdefault(name, GaugeMetricFamily(f"tensorops_{name}", meaning))
                    family.add_sample(family.name, dict(labels), value)
        return families.values()

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "tensorops", registry=self._registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, "tensorops", registry=self._registry, buckets=_SECONDS)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, (), "tensorops", registry=self._registry, multiprocess_mode="livesum")


def _forget_dead_workers(folder: Path) -> None:
    """A killed worker's gauges would otherwise stay at their last values."""
    for file in folder.glob("gauge_livesum_*.db"):
        pid = int(file.stem.rpartition("_")[2])
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)
