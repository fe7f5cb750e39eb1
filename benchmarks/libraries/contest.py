"""Setting libraries against each other on a workload."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial

from benchmarks.everyday import Graph, require_close
from benchmarks.harness.environments import PEERS
from benchmarks.harness.equality import require_equal
from benchmarks.harness.rows import OURS, Figures
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.harness.workers import Worker
from benchmarks.libraries import GPU_COPY, LIBRARIES, MEMORY_PASS
from benchmarks.workloads import Workload
from tensorops.ops.machine import usable_cores


class Contest(ExitStack):
    """A worker for each library, started when it is first needed."""

    def __init__(self, run: Run, peers_variables: Mapping[str, object] | None = None) -> None:
        super().__init__()
        self._run, self._peers_variables = run, peers_variables or {}
        self._workers: dict[str, Worker] = {}

    def race(self, case: str, workload: Workload, libraries: Iterable[str]) -> Figures:
        """Every variant of these libraries on one workload."""
        entries = {
            library + suffix: (library, function, workload)
            for library in libraries
            for suffix, function in LIBRARIES[library].variants.items()
        }
        return self._time(case, entries)

    def race_graph(self, case: str, graph: Graph, peers: Iterable[str], ours: str = "everyday") -> Figures:
        """Results that round are held to ours within a tolerance, since no two libraries give the same bits."""
        figures, turns, results = Figures(case), {}, {}
        for library in (OURS, *peers):
            with figures.attempt(library):
                worker = self.load(library, library, ours if library == OURS else "everyday", graph)
                results[library] = worker.result(library)
                require_close(results[library], results.get(OURS, results[library]))
                turns[library] = partial(worker.turn, library, self._run.seconds)
        return self._take_turns(figures, turns)

    def compare(self, case: str, workloads: dict[str, Workload], library: str = OURS, function: str = "hot") -> Figures:
        """One library on several workloads."""
        return self._time(case, {name: (library, function, workload) for name, workload in workloads.items()})

    def load(self, name: str, library: str, function: str, workload: Workload | Graph) -> Worker:
        if library not in self._workers:
            self._workers[library] = self.enter_context(Worker(LIBRARIES[library].environment, self._tuning(library)))
        worker = self._workers[library]
        worker.load(name, f"benchmarks.libraries.{LIBRARIES[library].module}:{function}", workload)
        return worker

    def _time(self, case: str, entries: dict[str, tuple[str, str, Workload]]) -> Figures:
        figures = Figures(case)
        turns: dict[str, Callable[[], float]] = {}
        for name, (library, function, workload) in entries.items():
            with figures.attempt(name):
                worker = self.load(name, library, function, workload)
                if library not in (MEMORY_PASS, GPU_COPY):
                    require_equal(worker.once(name)[1], workload.fingerprint())
                turns[name] = partial(worker.turn, name, self._run.seconds)
        return self._take_turns(figures, turns)

    def _take_turns(self, figures: Figures, turns: dict[str, Callable[[], float]]) -> Figures:
        interleave(figures, turns, self._run.rounds)
        for worker in self._workers.values():
            if worker.popen.poll() is None:
                worker.clear()
        return figures

    def _tuning(self, library: str) -> dict[str, object]:
        if library == OURS:
            return dict(self._run.tensorops_variables())
        return {
            "OMP_NUM_THREADS": usable_cores(),
            "OMP_PROC_BIND": "true",  # Two spinning threads that wake on one core would stall each other.
            "NUMEXPR_MAX_THREADS": usable_cores(),
            "THP_MEM_ALLOC_ENABLE": 1,  # huge pages for torch, as NumPy and tensorops ask for them
            "TORCHINDUCTOR_CACHE_DIR": PEERS / "torch-kernels",
            "TORCHINDUCTOR_COMPILE_THREADS": 1,
            "JAX_PLATFORMS": "cpu",
            **self._peers_variables,
        }
