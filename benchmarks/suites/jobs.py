"""Jobs on SQLite: a raster stack against plain dask.array on the same cores, and many small items."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import msgpack
import numpy as np

from benchmarks.harness.memory import peak_private_bytes, private_bytes
from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.servers import launch
from benchmarks.servers.connection import LOOPBACK, Connection, request
from benchmarks.workloads import KI, MI
from tensorops.client import Client

_NO_DATA = 65535
_SIDE = 8 * KI
_DASK_CHUNKS = {"dask/days": (1, 4 * KI, _SIDE), "dask/columns": (-1, 32, _SIDE), "dask/auto": "auto"}


def measure(run: Run) -> Iterator[Row]:
    yield from _small_items(run)
    yield from _raster(run)


def _small_items(run: Run) -> Iterator[Row]:
    count = 10_000 if run.quick else 50_000
    if not run.wants(case := f"{count:,} small items, from submitting to the end"):
        return
    x = np.arange(16, dtype=np.float32)
    items = [
        {"op": "add", "inputs": [{"dtype": "float32", "shape": [16], "data": (x + n).tobytes()}, 1]}
        for n in range(count)
    ]
    message = request("POST", "/v1/jobs", msgpack.packb({"items": items}), {"Content-Type": "application/msgpack"})
    figures = Figures(case, "requests/s")
    with launch.tensorops(run) as server, Client(f"{LOOPBACK}:{server.port}") as client, figures.attempt(OURS):
        for _ in range(2):
            start = perf_counter()
            with Connection(server.port) as connection:
                job = msgpack.unpackb(connection.send(message).body)["id"]
            state = client.wait_for_job(job)["state"]
            figures.add(OURS, count / (perf_counter() - start))
            figures.add("floor", 2000)
            if state != "succeeded" or (client.get_job_result(job, count - 1)["output"] != x + count).any():
                raise Missing("the job gave a wrong result")
    yield figures.beats("floor", by=1)


def _raster(run: Run) -> Iterator[Row]:
    days = 8 if run.quick else 80
    if not run.wants(case := f"masked mean over time, {days // 8} GiB of uint16"):
        return
    folder = run.folder()
    _write_stack(folder / "stack.npy", days)
    item = {
        "expr": f"nanmean(where(stack != {_NO_DATA}, astype(stack, float32), nan), axis=0)",
        "inputs": {"stack": {"uri": "stack.npy"}},
        "outputs": [{"uri": "ours.npy", "overwrite": True}],
    }
    memory = Figures(f"{case}, private memory of server and worker", "B")
    with launch.tensorops(run, "--allow-root", folder) as server, Client(f"{LOOPBACK}:{server.port}") as client:
        client.wait_for_job(client.submit_job([{"op": "abs", "inputs": [1]}])["id"])
        (worker,) = (
            int(pid) for task in Path(f"/proc/{server.pid}/task").glob("*/children") for pid in task.read_text().split()
        )

        def ours() -> float:
            start = perf_counter()
            job = client.submit_job([item])["id"]
            memory.add(OURS, peak_private_bytes(worker, partial(client.wait_for_job, job)) + private_bytes(server.pid))
            memory.add("limit", KI * MI)
            client.get_job_result(job, 0)
            return perf_counter() - start

        turns = {OURS: ours, **{name: partial(_with_dask, folder, chunks) for name, chunks in _DASK_CHUNKS.items()}}
        figures = interleave(Figures(case), turns, 1 if run.quick else 2)
    if not np.allclose(np.load(folder / "ours.npy"), np.load(folder / "dask.npy"), rtol=1e-6, equal_nan=True):
        raise Missing("the two means differ")
    (folder / "stack.npy").unlink()
    yield figures.beats("dask", by=2)
    yield memory.within("limit", times=1)


def _write_stack(path: Path, days: int) -> None:
    """A fifth of it is no data. Each day is the first, shifted: random numbers would take longer than the benchmark."""
    rng = np.random.default_rng(0)
    first = rng.integers(0, 10_000, _SIDE * _SIDE + days, np.uint16)
    first[rng.integers(0, 5, first.size, np.uint8) == 0] = _NO_DATA
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<u2", "fortran_order": False, "shape": (days, _SIDE, _SIDE)}
        )
        file.writelines(first[day : day + _SIDE * _SIDE].data for day in range(days))
        file.flush()
        os.fsync(file.fileno())  # so that writing it back does not disturb what is timed


def _with_dask(folder: Path, chunks: object) -> float:
    import dask.array as da

    start = perf_counter()
    mapped = np.load(folder / "stack.npy", mmap_mode="r")
    stack = da.from_array(_Uncopied(mapped), chunks, name=False)
    np.save(
        folder / "dask.npy", da.nanmean(da.where(stack != _NO_DATA, stack.astype(np.float32), np.nan), axis=0).compute()
    )
    return perf_counter() - start


class _Uncopied:
    """Given a NumPy array, `from_array` would first copy all of it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return np.asarray(self._array[index])
