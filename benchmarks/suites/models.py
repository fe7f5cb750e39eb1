"""Real models as stored programs, through the client and the service, against peers in their caller's process.

Where a case says so, tensorops is in process too. A quick run leaves out the larger files, unless they are asked for.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from timeit import timeit
from typing import NamedTuple

import numpy as np

from benchmarks.harness.environments import PEERS, PROJECT, python
from benchmarks.harness.memory import resident_bytes
from benchmarks.harness.prepared import first
from benchmarks.harness.processes import Process
from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from benchmarks.harness.workers import Worker
from benchmarks.models import RECIPES, Call
from benchmarks.servers import launch
from benchmarks.servers.connection import LOOPBACK
from examples.generate import put_generator
from tensorops.client import Client
from tensorops.errors import TensorOpsError
from tensorops.ops.engine import Engine
from tensorops.ops.importers import definition_at
from tensorops.ops.machine import usable_cores
from tensorops.ops.planning.memory import peak_bytes
from tensorops.ops.programs import Program
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.requests import ProgramRequest

FOLDER = PEERS / "model-files"
ORT, OPENVINO, LITERT, FLOAT = "onnxruntime", "OpenVINO", "LiteRT", "tensorops in float32"


class Kind(NamedTuple):
    peers: tuple[str, ...]
    target: float | None
    """For each case, against the first peer."""
    mean_target: float | None
    calls: list[Call]


_TEXT = ((1, 12), (1, 500), (8, 128))
_IMAGES = ("dinov2", "resnet18", "resnet50", "mobilenetv2", "mobilenetv3", "efficientnet")
KINDS = {
    "float32": Kind((ORT, OPENVINO), 0.75, 1, [
        *(Call("minilm.onnx", *shape) for shape in _TEXT),
        *(Call("bert.onnx", *shape) for shape in _TEXT[:2]),
        *(Call(f"{name}.onnx") for name in ("whisper", *_IMAGES)),
        Call("resnet18.onnx", 8),
    ]),
    "int8": Kind((ORT, OPENVINO), 0.7, 0.9, [
        *(Call(f"{name}-dynamic.onnx", *shape) for name in ("minilm", "bert") for shape in _TEXT[:2]),
        *(Call(f"{name}-qdq.onnx") for name in ("resnet18", "resnet50", "mobilenetv2")),
    ]),
    "new lengths": Kind((ORT,), 0.9, None, [
        Call(f"{name}.onnx", tokens=13, new_lengths=4) for name in ("minilm", "bert")
    ]),
    "generation": Kind((ORT,), 0.75, None, [
        Call(f"{name}.onnx", generated=64) for name in ("distilgpt2", "smollm2")
    ]),
    "generation in one call": Kind((ORT,), 1, None, [
        Call(f"{name}.onnx", generated=64, in_one_call=True) for name in ("distilgpt2", "smollm2")
    ]),
    "other kinds": Kind((ORT,), 0.5, 0.8, [
        Call("gru.onnx", tokens=100), Call("piper.onnx", tokens=41, new_lengths=2),
        *(Call(f"rows_{name}.onnx", 500) for name in ("forest", "boosted")),
        *(Call(f"minilm_{name}.onnx", tokens=tokens) for name in ("fused", "4bit") for tokens in (12, 128)),
    ]),
    "in process": Kind((LITERT,), 0.5, None, [Call(file) for file in RECIPES if file.endswith(".tflite")]),
}  # fmt: skip
_TINY = Kind((ORT,), None, None, [Call("layers.onnx")])
_RESTARTED = (Call("minilm.onnx"), Call("resnet50.onnx"))
_ARENAS = (Call("minilm.onnx", 1, 500), *(Call(f"{name}.onnx") for name in ("resnet50", "mobilenetv2", "efficientnet")))
_LARGE = ("bert", "smollm2", "whisper", "resnet50", "efficientnet", "mobilenetv1")


def measure(run: Run) -> Iterator[Row]:
    with _Service(run) as service:
        for name, kind in KINDS.items():
            races = []
            for call in kind.calls:
                if _wanted(run, case := f"{name}, {_title(call)}", call):
                    races.append(figures := _race(run, None if LITERT in kind.peers else service, case, call, kind))
                    yield figures.beats(kind.peers[0], by=kind.target)
                    yield from (figures.beats(peer) for peer in kind.peers[1:])
                    if name == "int8":
                        yield figures.beats(FLOAT, by=1)
            if kind.mean_target and len(races) == len(kind.calls):
                yield from _means(name, kind, races)
    if run.wants(case := "in process, three layers"):
        figures = _race(run, None, case, *_TINY.calls, _TINY)
        for ours, theirs in zip(figures.rounds.get(OURS, ()), figures.rounds.get(ORT, ()), strict=False):
            figures.add("difference", max(ours - theirs, 1e-7))  # The plot's scale has no place for 0.
            figures.add("limit", 15e-6)
        yield figures.within("limit", times=1, ours="difference", label=f"time over {ORT}'s")
    for call in _RESTARTED:
        if _wanted(run, case := f"after a restart, {_title(call)}", call):
            yield from _restart(run, case, call)
    for call in _ARENAS:
        if _wanted(run, case := f"arena, {_title(call)}", call):
            yield _arena(case, call)


def fetched(*files: str) -> Path:
    """The folder, with at least these files in it."""
    for file in files:
        if not (FOLDER / file).exists():
            environment, _, *sources = RECIPES[file]
            fetched(*(source for source in sources if source in RECIPES))
            with Process([python(environment), "-m", "benchmarks.models", FOLDER / file], {}) as process:
                if process.popen.wait():
                    raise process.failure(f"{file} could not be made")
    return FOLDER


class _Service(ExitStack):
    def __init__(self, run: Run, *flags: object, **settings: object) -> None:
        super().__init__()
        self.server = self.enter_context(launch.tensorops(run, *flags, max_body_bytes=2**30, **settings))
        self.client = self.enter_context(Client(f"{LOOPBACK}:{self.server.port}"))
        self._stored: set[str] = set()

    def bound(self, call: Call) -> Callable[[], object]:
        if call.in_one_call:
            inputs = {"prompt": call.inputs()["input_ids"][0], "count": call.generated}
            return lambda: [self.client.run_program(f"{call.file}.generate", inputs)["output"][None]]
        return call.on(lambda inputs: self.client.run_program(call.file, inputs).values())

    def warm(self, call: Call) -> Callable[[], object]:
        """Stored, and called until there is nothing left to compile. New lengths stay unseen."""
        if call.file not in self._stored:
            self.client.put_program(call.file, fetched(call.file) / call.file)
            self._stored.add(call.file)
        if call.in_one_call:
            put_generator(self.client, call.file, choice="argmax(scores)")
        practice = Call(call.file) if call.new_lengths else call._replace(generated=min(call.generated, 4))
        for _ in range(2):
            turn(self.bound(practice), 0.2)
            self.server.wait_until_idle()
        return self.bound(call)

    def once(self, call: Callable[[], object]) -> float:
        """What the call leaves the server to compile does not spill into a peer's turn."""
        seconds = timeit(call, number=1)
        self.server.wait_until_idle()
        return seconds


@contextmanager
def _attempt(figures: Figures, name: str) -> Iterator[None]:
    with figures.attempt(name):
        try:
            yield
        except TensorOpsError as refusal:
            raise Missing(str(refusal)) from None


def _wanted(run: Run, case: str, call: Call) -> bool:
    return not (run.quick and not run.only and call.file.startswith(_LARGE)) and run.wants(case)


def _title(call: Call) -> str:
    if call.generated:
        return f"{call.file}, {call.generated} tokens"
    if call.new_lengths:
        return f"{call.file}, {call.new_lengths} calls"
    text = f" x {call.tokens} tokens" if "input_ids" in call.inputs() else ""
    return f"{call.file}, batch {call.batch}{text}"


def _race(run: Run, service: _Service | None, case: str, call: Call, kind: Kind) -> Figures:
    """Without a service, tensorops has a worker like the peers."""
    figures, turns, results = Figures(case), {}, {}
    # A call that is many runs is timed once in each turn. So all get the same new lengths, too.
    seconds, once = 2 * run.seconds, bool(call.generated or call.new_lengths)
    with ExitStack() as workers:
        for name in (OURS, *kind.peers):
            with _attempt(figures, name):
                if service and name == OURS:
                    ours = service.warm(call)
                    results[name] = first(ours())
                    turns[name] = partial(service.once, ours) if once else partial(turn, ours, seconds)
                    continue
                variables = run.tensorops_variables() if name == OURS else {"OMP_NUM_THREADS": usable_cores()}
                worker = workers.enter_context(Worker(PROJECT if name == OURS else name.lower(), variables))
                worker.load(name, f"benchmarks.libraries.{name.lower()}:model", call, fetched(call.file))
                results[name] = worker.result(name)
                turns[name] = partial(_once, worker, name) if once else partial(worker.turn, name, seconds)
                _require_near(results[name], results.get(OURS, results[name]), call)
        if kind is KINDS["int8"]:
            with _attempt(figures, FLOAT):
                original = call._replace(file=f"{call.file.partition('-')[0]}.onnx")
                turns[FLOAT] = partial(turn, service.warm(original), seconds)
        return interleave(figures, turns, run.rounds)


def _once(worker: Worker, name: str) -> float:
    return worker.once(name)[0]


def _require_near(found: np.ndarray, ours: np.ndarray, call: Call) -> None:
    """Tokens must be equal. In int8 one rounding that differs moves all that follows, so only nonsense is caught."""
    tolerance = 0 if call.generated else 0.5 if "-" in call.file else 1e-3
    ours = ours.astype(np.float64)
    if found.shape != ours.shape or not np.linalg.norm(found - ours) <= tolerance * np.linalg.norm(ours):
        raise Missing("its result is not that of tensorops")


def _means(name: str, kind: Kind, races: list[Figures]) -> Iterator[Row]:
    figures = Figures(f"{name}, geometric mean")
    for who in (OURS, *kind.peers):
        if all(who in race.rounds for race in races):
            figures.rounds[who] = list(map(geometric_mean, zip(*(race.rounds[who] for race in races), strict=True)))
    yield figures.beats(kind.peers[0], by=kind.mean_target)
    yield from (figures.beats(peer) for peer in kind.peers[1:])


def _arena(case: str, call: Call) -> Row:
    """The parts of a concatenation that is written in place count only as the whole, and outputs not at all."""
    engine, figures = Engine(EngineSettings(backend="reference")), Figures(case, "B")
    program = Program(definition_at(fetched(call.file) / call.file, TRUSTED, None), TRUSTED)
    plan = engine.prepare(
        program.call(ProgramRequest(inputs=call.inputs()), partial(read_input, limits=TRUSTED), TRUSTED)
    ).plan
    parts = {part for step in plan.steps if step.is_in_place for part in step.operands}
    in_arena = {value for value, place in plan.memory.places.items() if not place.output} - parts
    figures.add(OURS, plan.memory.arena_bytes)
    figures.add("live tensors", peak_bytes(plan.steps, in_arena))
    return figures.within("live tensors", times=1.5)


def _restart(run: Run, case: str, call: Call) -> Iterator[Row]:
    """Memory is what is resident, mapped files included, over that of a server with nothing stored."""
    times, memory = Figures(f"{case}: first call"), Figures(f"{case}: memory", "B")
    start = partial(_Service, run, "--data-dir", run.folder(), cache_dir=run.kernel_cache())
    with _attempt(times, OURS):
        with start() as service:
            service.server.wait_until_idle()
            empty = resident_bytes(service.server.pid)
            service.warm(call)
        for _ in range(1 if run.quick else 3):
            with start() as service:
                service.client.is_ready()  # opens the connection
                ours = service.bound(call)
                times.add(OURS, timeit(ours, number=1))
                times.add("the next", timeit(ours, number=1))
                turn(ours, 0.5)
                memory.add(OURS, resident_bytes(service.server.pid) - empty)
                memory.add("the file", sum(path.stat().st_size for path in FOLDER.glob(f"{call.file}*")))
    yield times.within("the next", times=2)
    yield memory.within("the file", times=1.3)
