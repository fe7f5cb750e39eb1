"""Runs the tasks of each stage, on local threads or through another executor. Each tile is one call to the engine."""

import hashlib
import math
import pickle
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

import tensorops
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.graph import Call, Graph, Node, Output
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.op import Op
from tensorops.ops.planning.regions import cut_each
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.messages import about
from tensorops.schemas.tensors import Tensor, raw_bytes
from tensorops.service.jobs.files.archives import Zipped
from tensorops.service.jobs.files.library_arrays import decoded_pieces
from tensorops.service.jobs.files.sources import InMemory, RawFile, Source, is_one_block
from tensorops.service.jobs.streaming.stages import Build, Needs, Stage
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath


@dataclass(frozen=True)
class Tasks:
    """A stage with its inputs and its folder. It can be pickled, to run on another machine."""

    order: Sequence[Value]
    """Every value, operands first. Pickled in this order, a long chain does not recurse."""
    stage: Stage
    sources: Mapping[Value, Source]
    folder: StoragePath

    def run(self, number: int, engine: Engine) -> None:
        with np.errstate(all="ignore"):
            arrays = self.stage.run(number, partial(self._evaluate, engine))
        with storage_errors():
            (self.folder / str(number)).write(map(raw_bytes, arrays))

    def _evaluate(self, engine: Engine, needs: Needs, build: Build | None, given: Sequence[Array]) -> list[Array]:
        check_cancelled()
        if build is None and all(value in self.sources for value, _ in needs):
            return [self.sources[value].read(box) for value, box in needs]
        part = cut_each(needs, self.sources)
        inputs = [self.sources[value].read(needed) for value, needed in part.reads]
        more = [
            Value(Structural.INPUT, (), DType.of(array.dtype), array.shape, {"name": name})
            for name, array in enumerate(given, len(inputs))
        ]
        call = _call(build([*part.values, *more]) if build else part.values, [*inputs, *given])
        return [output.tensor.values for output in engine.run(call)]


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
    changes = {"threads": 1, "max_result_bytes": sys.maxsize, "max_nodes": sys.maxsize}
    return Engine(settings.model_copy(update=changes))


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


def _unpacked(source: Source, place: StoragePath) -> Source:
    """What can only be decoded whole is decoded once, into a file that tasks can read parts of."""
    if isinstance(source, Zipped):
        return source.unpacked(place)
    if not is_one_block(source):
        return source
    layout = Layout(source.dtype.numpy, source.shape, 0)
    with storage_errors(), closing(decoded_pieces(source)) as pieces:
        if not place.exists():
            place.write(map(raw_bytes, pieces), layout.nbytes)
    return RawFile(place, layout)


def run_stages(
    stages: Sequence[Stage],
    inputs: Mapping[Value, Source],
    results: Sequence[Value],
    work: StoragePath,
    executor: Executor,
    report: Callable[[float], None],
    between_tasks: Callable[[], None],
) -> list[Source]:
    """Do every task that no earlier attempt has finished, and give the results to be read."""
    order = in_dependency_order(results)
    # Chunks from another version, another division or other contents must not be taken for ours.
    division = [
        (type(stage).__name__, stage.domain, stage.tile, stage.leaves_per_task, *(each.dtype for each in stage.results))
        for stage in stages
    ]
    identity = (tensorops.__version__, division, [source.fingerprint for source in inputs.values()])
    work /= hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    sources = {leaf: _unpacked(each, work / f"input-{number}") for number, (leaf, each) in enumerate(inputs.items())}
    total, completed, lock = sum(math.prod(stage.domain) for stage in stages), 0.0, threading.Lock()

    def advance(elements: float) -> None:
        nonlocal completed
        with lock:
            completed += elements
            report(min(completed / total, 1))

    def on_done(elements: float) -> None:
        advance(elements)
        between_tasks()

    for number, stage in enumerate(stages):
        folder = work / str(number)
        with storage_errors():
            done = folder.listing()
        missing = [task for task in range(stage.tasks) if str(task) not in done]
        share = math.prod(stage.domain) / stage.tasks
        advance(share * (stage.tasks - len(missing)))
        executor.run(Tasks(order, stage, sources, folder), missing, partial(on_done, share))
        sources.update(zip(stage.results, stage.written(folder), strict=True))
    return [
        sources[result] if result.size or result in sources else InMemory(np.empty(result.shape, result.dtype.numpy))
        for result in results
    ]
