"""Many callers of one model or one resident table, each a thread with the client; and what a profile costs."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from time import perf_counter

import numpy as np

from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from benchmarks.harness.workers import Worker
from benchmarks.models import Call
from benchmarks.servers import launch
from benchmarks.servers.connection import LOOPBACK
from benchmarks.suites.models import ORT, fetched
from tensorops.client import Client
from tensorops.ops.machine import usable_cores

CALLERS = 32
_LENGTHS = range(4, 17)
_SEARCH = {"inputs": {"query": None, "table": {"ref": "table"}}, "expr": "top_k(table @ query, k=10)"}


def measure(run: Run) -> Iterator[Row]:
    with launch.tensorops(run) as server, ExitStack() as stack:
        clients = [stack.enter_context(Client(f"{LOOPBACK}:{server.port}")) for _ in range(CALLERS)]
        for file, target in (("bert.onnx", 1.5), ("minilm.onnx", None), ("bert-dynamic.onnx", None))[run.quick :]:
            if run.wants(case := f"{CALLERS} callers, {file}, 4 to 16 tokens"):
                yield _encoding(run, case, file, clients).beats(ORT, by=target)
        for rows in (200_000, 20_000):
            if run.wants(case := f"{CALLERS} callers, the top 10 of {rows:,} x 384"):
                yield _searching(run, case, rows, clients).beats("one caller", by=4)
        for call in (Call("minilm.onnx"), Call("minilm.onnx", 1, 128), Call("bert.onnx"), Call("resnet18.onnx")):
            if run.wants(
                case := f"a profile of {call.file}" + f", {call.tokens} tokens" * ("input_ids" in call.inputs())
            ):
                clients[0].put_program("profiled", fetched(call.file) / call.file)
                plain = partial(clients[0].run_program, "profiled", call.inputs())
                turns = {OURS: partial(turn, partial(plain, profile=True), 0.1), "without": partial(turn, plain, 0.1)}
                yield interleave(Figures(case), turns, 8 * run.rounds).within("without", times=1.05)


def _encoding(run: Run, case: str, file: str, clients: Sequence[Client]) -> Figures:
    figures, calls, rng = Figures(case, "requests/s"), [Call(file, 1, n) for n in _LENGTHS], np.random.default_rng(0)
    clients[0].put_program("encoder", fetched(file) / file)
    inputs = [call.inputs() for call in calls]
    turns = {OURS: partial(_rate, clients, lambda client: client.run_program("encoder", rng.choice(inputs)), 4)}
    turns[OURS]()
    with Worker("onnxruntime", {"OMP_NUM_THREADS": usable_cores()}) as worker, figures.attempt(ORT):
        worker.load(ORT, "benchmarks.libraries.onnxruntime:in_turn", calls, fetched(file))
        turns[ORT] = lambda: len(calls) / worker.turn(ORT, 1)
        interleave(figures, turns, run.rounds)
    return figures


def _searching(run: Run, case: str, rows: int, clients: Sequence[Client]) -> Figures:
    table = np.random.default_rng(0).standard_normal((rows, 384), np.float32)
    clients[0].put_tensor("table", table)
    clients[0].put_program("search", _SEARCH)

    def search(client: Client) -> object:
        return client.run_program("search", [table[clients.index(client)]])

    turns = {OURS: partial(_rate, clients, search, 2), "one caller": partial(_rate, clients[:1], search, 1)}
    turns[OURS]()
    return interleave(Figures(case, "requests/s"), turns, run.rounds)


def _rate(clients: Sequence[Client], call: Callable[[Client], object], seconds: float) -> float:
    def keep_calling(client: Client) -> int:
        count = 0
        while perf_counter() < start + seconds:
            call(client)
            count += 1
        return count

    with ThreadPoolExecutor(len(clients)) as pool:
        start = perf_counter()
        return sum(pool.map(keep_calling, clients)) / (perf_counter() - start)
