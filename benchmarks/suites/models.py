"""Real models as stored programs, through the client and the service, against onnxruntime in its caller's process."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.everyday import require_close
from benchmarks.harness.environments import PEERS, python
from benchmarks.harness.processes import Process
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from benchmarks.harness.workers import Worker
from benchmarks.models import MINILM, QUANTIZED_MINILM, RESNET, Call
from benchmarks.servers import launch
from benchmarks.servers.connection import LOOPBACK
from tensorops.client import Client
from tensorops.ops.machine import usable_cores

PEER = "onnxruntime"
FOLDER = PEERS / "model-files"
CASES = {
    "MiniLM, 1 x 16 tokens": (Call(MINILM, 1, 16), 2),
    "MiniLM, 8 x 128 tokens": (Call(MINILM, 8, 128), 1.3),
    "quantised MiniLM, 1 x 16 tokens": (Call(QUANTIZED_MINILM, 1, 16), None),
    "quantised MiniLM, 8 x 128 tokens": (Call(QUANTIZED_MINILM, 8, 128), None),
    "ResNet-18, 1 image": (Call(RESNET, 1), 2),
    "ResNet-18, 8 images": (Call(RESNET, 8), 2),
}
_COMPILING_SECONDS = 5
_NEW_LENGTHS = 8  # in each round


def measure(run: Run) -> Iterator[Row]:
    with launch.tensorops(run) as server, Client(f"{LOOPBACK}:{server.port}") as client:
        for case, (call, target) in CASES.items():
            if run.wants(case):
                yield _race(run, client, case, call).within(PEER, times=target)
        if run.wants(case := "MiniLM, what a new length costs more"):
            yield _new_lengths(run, client, case).within("limit", times=1)


def fetched() -> Path:
    if not (FOLDER / RESNET).exists():
        with Process([python("models"), "-m", "benchmarks.models", FOLDER], {}) as process:
            if process.popen.wait():
                raise process.failure("the models could not be fetched")
    return FOLDER


def _store(client: Client, call: Call) -> None:
    client.put_program(call.file, fetched() / call.file)
    turn(partial(client.run_program, call.file, call.inputs()), _COMPILING_SECONDS)


def _race(run: Run, client: Client, case: str, call: Call) -> Figures:
    figures, ours = Figures(case), partial(client.run_program, call.file, call.inputs())
    with figures.attempt(OURS), Worker(PEER, {"OMP_NUM_THREADS": usable_cores()}) as worker:
        _store(client, call)
        worker.load(PEER, "benchmarks.libraries.onnxruntime:model", call, FOLDER)
        if call.file != QUANTIZED_MINILM:  # One rounding that differs moves all that follows; the tests bound that.
            require_close(*ours().values(), worker.result(PEER))
        seconds = 5 * run.seconds
        interleave(figures, {OURS: partial(turn, ours, seconds), PEER: partial(worker.turn, PEER, seconds)}, run.rounds)
    return figures


def _new_lengths(run: Run, client: Client, case: str) -> Figures:
    def seconds(call: Call) -> float:
        inputs, start = call.inputs(), time.perf_counter()
        client.run_program(MINILM, inputs)
        return time.perf_counter() - start

    figures = Figures(case)
    with figures.attempt(OURS):
        _store(client, Call(MINILM, 1, 16))
        for number in range(run.rounds):
            calls = [Call(MINILM, 1, 17 + number + run.rounds * step) for step in range(_NEW_LENGTHS)]
            figures.add(OURS, median(seconds(call) - seconds(call) for call in calls))
            figures.add("limit", 0.05)
    return figures
