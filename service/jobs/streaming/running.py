"""Doing the tasks of each stage, on this machine's threads or through another executor."""

import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Protocol

import numpy as np

import tensorops
from tensorops.ops.backends import Backend
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.cancellation import checkpoint
from tensorops.ops.engine import Engine
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.plan import make_plan
from tensorops.ops.planning.regions import Box, cut
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.tensors import Shape, raw_bytes
from tensorops.service.jobs.storage import Place, own_storage
from tensorops.service.jobs.streaming.sources import Chunks, InMemory, Source, combined
from tensorops.service.jobs.streaming.stages import UNBOUNDED, Stage, finishing


@dataclass(frozen=True)
class Tasks:
    """All that it takes to do a stage's tasks, anywhere."""

    order: Sequence[Value]
    """Every value, operands first. Pickled in this order, a long chain does not recurse."""
    stage: Stage
    sources: Mapping[Value, Source]
    folder: Place

    def run(self, number: int, backend: Backend) -> None:
        stage = self.stage
        tiles = (self._compute(box, backend) for box in stage.tiles(number))
        totals = next(tiles)
        with np.errstate(all="ignore"):
            for parts in tiles:
                pairs = zip(stage.results, totals, parts, strict=True)
                totals = [combined(result.params["how"], total, part) for result, total, part in pairs]
            arrays = [
                np.asarray(total, result.dtype.numpy) for total, result in zip(totals, stage.results, strict=True)
            ]
        with own_storage():
            (self.folder / str(number)).write(map(raw_bytes, arrays))

    def _compute(self, box: Box, backend: Backend) -> list[Array]:
        checkpoint()
        part = cut(self.stage.computed, box, self.sources)
        run = backend.compile(make_plan(finishing(self.stage, part.values), UNBOUNDED))
        arrays = run({number: self.sources[value].read(needed) for number, (value, needed) in enumerate(part.reads)})
        if self.stage.kind is Structural.NONZERO:
            arrays[0] += np.array([span.start for span in box])
        return arrays


class Executor(Protocol):
    def run(self, tasks: Tasks, numbers: Sequence[int], on_done: Callable[[], None]) -> None: ...


class LocalExecutor:
    """One task on each thread, so that reading and computing overlap."""

    def __init__(self, settings: EngineSettings) -> None:
        self._backend = Engine(settings.model_copy(update={"threads": 1})).devices
        self._threads = Threads(settings.kernel_threads)

    def run(self, tasks: Tasks, numbers: Sequence[int], on_done: Callable[[], None]) -> None:
        def do(number: int) -> None:
            tasks.run(number, self._backend)
            on_done()

        self._threads.map(do, numbers, at_once=tasks.stage.at_once)


def run_stages(
    stages: Sequence[Stage],
    inputs: Mapping[Value, Source],
    results: Sequence[Value],
    work: Place,
    executor: Executor,
    report: Callable[[float], None],
) -> list[Source]:
    """Do every task that no earlier attempt has finished, and give the results to be read."""
    sources = dict(inputs)
    finished: dict[Value, Source] = {}
    order = in_dependency_order(results)
    # Chunks from another version, another division or other contents must not be taken for ours.
    division = [(stage.tile, [result.dtype for result in stage.results]) for stage in stages]
    identity = (tensorops.__version__, division, [source.stamp for source in inputs.values()])
    work /= hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    progress = _Progress(sum(math.prod(stage.domain) for stage in stages), report)
    for number, stage in enumerate(stages):
        folder = work / str(number)
        with own_storage():
            done = folder.listing()
        missing = [task for task in range(stage.tasks) if str(task) not in done]
        share = math.prod(stage.domain) / stage.tasks
        progress.add(share * (stage.tasks - len(missing)))
        executor.run(Tasks(order, stage, sources, folder), missing, partial(progress.add, share))
        (sources if stage.kind else finished).update(zip(stage.results, _written(stage, folder), strict=True))
    known = sources | finished
    return [
        known[result] if result.size or result in known else InMemory(np.empty(result.shape, result.dtype.numpy))
        for result in results
    ]


class _Progress:
    def __init__(self, total: int, report: Callable[[float], None]) -> None:
        self._total, self._done, self._report = total, 0.0, report
        self._lock = threading.Lock()

    def add(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            self._report(min(self._done / self._total, 1))


def _written(stage: Stage, folder: Place) -> Iterator[Source]:
    files = [
        [folder / str(box * stage.tasks_per_box + share) for share in range(stage.tasks_per_box)]
        for box in range(stage.boxes)
    ]
    if stage.kind is Structural.NONZERO:
        rank = len(stage.domain)
        with own_storage():
            sizes = folder.listing()
        ends = accumulate((sizes[str(task)] // (8 * rank) for task in range(stage.tasks)), initial=0)
        coordinates = Chunks(DType.INT64, [list(ends), [0, rank]], files)
        yield _Transposed(coordinates) if stage.results[0].params["axis_first"] else coordinates
        return
    edges = [
        [0, 1] if axis in stage.reduced else [0, *(span.stop for span in spans)]
        for axis, spans in enumerate(stage.spans)
    ]
    before = accumulate((result.dtype.itemsize for result in stage.results), initial=0)
    for result, bytes_before in zip(stage.results, before, strict=False):
        yield Chunks(result.dtype, edges, files, bytes_before, result.params.get("how", "add"))


@dataclass(frozen=True)
class _Transposed:
    source: Source
    grain = None
    stamp = ""

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> Shape:
        return self.source.shape[::-1]

    def read(self, box: Box) -> Array:
        return self.source.read(box[::-1]).T
