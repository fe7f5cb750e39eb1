"""Runs the tasks of each stage, on local threads or through another executor. Each tile is one call to the engine."""

import hashlib
import math
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Protocol

import numpy as np

import tensorops
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.cancellation import checkpoint
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.graph import Call, Graph, Node, Output
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.op import Op
from tensorops.ops.planning.regions import Box, cut
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.messages import about
from tensorops.schemas.tensors import Shape, Tensor, raw_bytes
from tensorops.service.jobs.storage import StoragePath, own_storage
from tensorops.service.jobs.streaming.sources import Chunks, InMemory, Source, combined
from tensorops.service.jobs.streaming.stages import Stage, tile_results


@dataclass(frozen=True)
class Tasks:
    """A stage with its inputs and its folder. It can be pickled, to run on another machine."""

    order: Sequence[Value]
    """Every value, operands first. Pickled in this order, a long chain does not recurse."""
    stage: Stage
    sources: Mapping[Value, Source]
    folder: StoragePath

    def run(self, number: int, engine: Engine) -> None:
        stage = self.stage
        tiles = (self._compute(box, engine) for box in stage.tiles(number))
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

    def _compute(self, box: Box, engine: Engine) -> list[Array]:
        checkpoint()
        part = cut(self.stage.computed, box, self.sources)
        inputs = [self.sources[value].read(needed) for value, needed in part.reads]
        arrays = [output.tensor.values for output in engine.run(_call(tile_results(self.stage, part.values), inputs))]
        if self.stage.kind is Structural.NONZERO:
            arrays[0] += np.array([span.start for span in box])
        return arrays


def _call(results: Sequence[Value], inputs: Sequence[Array]) -> Call:
    """A call of one op that lowers to these values. Tiles with the same primitives and shapes share a cached plan."""
    numbers = {value: number for number, value in enumerate(in_dependency_order(results))}
    steps = [
        (value.primitive, [*map(numbers.get, value.operands)], value.dtype, value.shape, value.params, value.gpu)
        for value in numbers
    ]
    key = hashlib.sha256(pickle.dumps((steps, [*map(numbers.get, results)]))).digest()
    op = Op("tile", lambda: results, "", operands=(), dtype=lambda _: (), evidence="", outputs=None)
    graph = Graph((Node("tile", op, (), {}, about("")),), (Output("tile"),), key)
    return Call(graph, dict(enumerate(map(Tensor.of, inputs))))


def tile_engine(settings: EngineSettings) -> Engine:
    """It has one thread, since tasks run side by side, and no limit on size, since `divide` has bounded the tiles."""
    return Engine(settings.model_copy(update={"threads": 1, "max_result_bytes": sys.maxsize, "max_nodes": sys.maxsize}))


class Executor(Protocol):
    def run(self, tasks: Tasks, numbers: Sequence[int], on_done: Callable[[], None]) -> None: ...


class LocalExecutor:
    """One task on each thread, so that reading and computing overlap."""

    def __init__(self, settings: EngineSettings) -> None:
        self._engine, self._threads = tile_engine(settings), Threads(settings.kernel_threads)

    def run(self, tasks: Tasks, numbers: Sequence[int], on_done: Callable[[], None]) -> None:
        def do(number: int) -> None:
            tasks.run(number, self._engine)
            on_done()

        self._threads.map(do, numbers, at_once=tasks.stage.at_once)


def run_stages(
    stages: Sequence[Stage],
    inputs: Mapping[Value, Source],
    results: Sequence[Value],
    work: StoragePath,
    executor: Executor,
    report: Callable[[float], None],
) -> list[Source]:
    """Do every task that no earlier attempt has finished, and give the results to be read."""
    sources = dict(inputs)
    finished: dict[Value, Source] = {}
    order = in_dependency_order(results)
    # Chunks from another version, another division or other contents must not be taken for ours.
    division = [(stage.tile, [result.dtype for result in stage.results]) for stage in stages]
    identity = (tensorops.__version__, division, [source.fingerprint for source in inputs.values()])
    work /= hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    total, completed, lock = sum(math.prod(stage.domain) for stage in stages), 0.0, threading.Lock()

    def advance(elements: float) -> None:
        nonlocal completed
        with lock:
            completed += elements
            report(min(completed / total, 1))

    for number, stage in enumerate(stages):
        folder = work / str(number)
        with own_storage():
            done = folder.listing()
        missing = [task for task in range(stage.tasks) if str(task) not in done]
        share = math.prod(stage.domain) / stage.tasks
        advance(share * (stage.tasks - len(missing)))
        executor.run(Tasks(order, stage, sources, folder), missing, partial(advance, share))
        (sources if stage.kind else finished).update(zip(stage.results, _written(stage, folder), strict=True))
    known = sources | finished
    return [
        known[result] if result.size or result in known else InMemory(np.empty(result.shape, result.dtype.numpy))
        for result in results
    ]


def _written(stage: Stage, folder: StoragePath) -> Iterator[Source]:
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
    block_shape = None
    fingerprint = ""

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> Shape:
        return self.source.shape[::-1]

    def read(self, box: Box) -> Array:
        return self.source.read(box[::-1]).T
