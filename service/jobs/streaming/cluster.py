"""Runs a stage's tasks on a Dask cluster."""

import pickle
import pkgutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import cache
from typing import Any

import tensorops
from tensorops.ops.cancellation import Abandoned, check_cancelled
from tensorops.ops.engine import Engine
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.errors import LimitExceeded, TensorOpsError, Unavailable
from tensorops.service.jobs.failures import Unusable
from tensorops.service.jobs.streaming.running import Tasks, tile_engine

VERSION = tensorops.__version__

_TIMEOUT = 5  # seconds to wait for the scheduler, or for it to have a worker; other jobs wait meanwhile
_POLL = 0.05
_COUNT_INTERVAL = 1.0  # seconds between counts of the workers


class DaskExecutor:
    """Dask decides where each task runs, and runs it again if its worker dies."""

    def __init__(self, scheduler: str) -> None:
        self._scheduler = scheduler

    def run(self, tasks: Tasks, numbers: Sequence[int], on_done: Callable[[], None]) -> None:
        import distributed

        if not numbers:
            return
        try:
            with distributed.Client(self._scheduler, timeout=_TIMEOUT, set_as_default=False) as client:
                _require_tensorops(client)
                try:
                    _run_all(client, tasks, numbers, on_done)
                except Exception as error:
                    if not isinstance(error, Abandoned | TensorOpsError | OSError):
                        _require_tensorops(client)  # A worker may have joined since.
                    raise
        except distributed.KilledWorker:
            raise LimitExceeded("a chunk kept stopping the Dask workers that ran it; give them more memory") from None
        except (OSError, CancelledError) as error:
            raise Unavailable(f"the Dask scheduler cannot be reached ({type(error).__name__})") from error


def _require_tensorops(client: Any) -> None:
    """A worker that cannot unpickle its task may quit without a word. The scheduler unpickles tasks too."""
    probe = (pkgutil.resolve_name, f"{__name__}:VERSION")
    found = {f"worker {at}": answer for at, answer in client.run(*probe, on_error="return").items()}
    try:
        found["scheduler"] = client.run_on_scheduler(*probe)
    except ImportError as error:
        found["scheduler"] = error
    for name, answer in found.items():
        if isinstance(answer, ImportError | str) and answer != VERSION:
            problem = f"has tensorops {answer}" if isinstance(answer, str) else f"cannot import tensorops ({answer})"
            raise Unusable(f"the Dask {name} {problem}; install tensorops {VERSION} there")


def _run_all(client: Any, tasks: Tasks, numbers: Sequence[int], on_done: Callable[[], None]) -> None:
    # Made by a task, it can be made again if lost. Scattered data could not.
    shared = client.submit(_load, pickle.dumps(tasks), pure=False)
    waiting = set(client.map(_run_one, numbers, tasks=shared, pure=False))
    counted = had_workers = time.monotonic()
    while waiting:
        check_cancelled()
        for future in [future for future in waiting if future.done()]:
            future.result()
            waiting.remove(future)
            on_done()
        if client.status != "running":
            raise ConnectionError
        if waiting and time.monotonic() - counted > _COUNT_INTERVAL:
            counted = time.monotonic()
            if client.nthreads():
                had_workers = counted
            elif counted - had_workers > _TIMEOUT:
                raise Unavailable("the Dask scheduler has no workers")
        time.sleep(_POLL)


def _load(pickled: bytes) -> Any:
    """A worker's threads all import this module first. If some began with another, they could meet it half run."""
    return pickle.loads(pickled)


def _run_one(number: int, tasks: Tasks) -> None:
    tasks.run(number, _engine())


@cache
def _engine() -> Engine:
    return tile_engine(EngineSettings())
