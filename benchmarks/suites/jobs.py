"""Jobs on SQLite: many small items and files, a raster stack against dask.array and xarray, and a search."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import msgpack
import numpy as np

from benchmarks.harness.memory import peak_private_bytes, peak_resident_bytes, private_bytes
from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.servers import launch
from benchmarks.servers.connection import LOOPBACK, Connection, request
from benchmarks.workloads import KI, MI
from tensorops.client import Client

_NO_DATA = 65535
_MASKED = f"where(stack != {_NO_DATA}, astype(stack, float32), nan)"
_SIDE = 8 * KI
_DASK_CHUNKS = {"dask/days": (1, 4 * KI, _SIDE), "dask/columns": (-1, 32, _SIDE), "dask/auto": "auto"}


def measure(run: Run) -> Iterator[Row]:
    yield from _small_items(run)
    yield from _small_files(run)
    yield from _raster(run)
    yield from _median(run)
    yield from _search(run)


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


class _Jobs:
    """A server whose worker has started."""

    def __init__(self, client: Client, server: int) -> None:
        self.client, self._server = client, server
        self.seconds({"op": "abs", "inputs": [1]})
        (self._worker,) = _children(server, b"workers.worker")

    def seconds(self, item: dict[str, Any]) -> float:
        """From submitting to the end."""
        start = perf_counter()
        self.last = self.client.wait_for_job(self.client.submit_job([item])["id"])
        if self.last["state"] != "succeeded":
            raise Missing(f"the job failed: {self.last['reason']}")
        return perf_counter() - start

    def with_memory(self, item: dict[str, Any], memory: Figures) -> float:
        times: list[float] = []
        peak = peak_private_bytes(self._worker, lambda: times.append(self.seconds(item)))
        decoders = (pid for parent in (self._server, self._worker) for pid in _children(parent, b"decoder_process"))
        memory.add(OURS, peak + private_bytes(self._server) + sum(map(peak_resident_bytes, decoders)))
        memory.add("limit", KI * MI)
        return times[0]

    def keep_awake(self, turn: Callable[[], float]) -> float:
        """A worker that has been idle for minutes ends, so a long turn of a peer's is done beside small jobs."""
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(turn)
            while wait([future], 60).not_done:
                self.seconds({"op": "abs", "inputs": [1]})
            return future.result()


def _children(parent: int, command: bytes) -> list[int]:
    children = [pid for task in Path(f"/proc/{parent}/task").glob("*/children") for pid in task.read_text().split()]
    return [int(pid) for pid in children if command in Path(f"/proc/{pid}/cmdline").read_bytes()]


@contextmanager
def started_jobs(run: Run, root: Path) -> Iterator[_Jobs]:
    with launch.tensorops(run, "--allow-root", root) as server, Client(f"{LOOPBACK}:{server.port}") as client:
        yield _Jobs(client, server.pid)


def _small_files(run: Run) -> Iterator[Row]:
    if not run.wants(case := "a program over 1,000 small files of 16 KiB"):
        return
    folder, rng, turns = run.folder(), np.random.default_rng(0), itertools.count()
    (folder / "in").mkdir()
    for number in range(1000):
        np.save(folder / f"in/{number:04}.npy", rng.random((64, 64), np.float32))
    os.sync()

    def loop() -> float:
        start = perf_counter()
        (out := folder / f"numpy-{next(turns)}").mkdir()
        for path in sorted((folder / "in").glob("*.npy")):
            with (out / path.name).open("wb") as file:
                np.save(file, np.load(path) * 2 + 1)
                file.flush()
                os.fsync(file.fileno())
        return perf_counter() - start

    with started_jobs(run, folder) as jobs:
        jobs.client.put_program("scale", {"expr": "x * 2 + 1"})

        def ours() -> float:
            outputs = [{"uri": f"ours-{next(turns)}/{{stem}}.npy"}]
            return jobs.seconds({"program": "scale", "each": {"x": "in/*.npy"}, "outputs": outputs})

        figures = interleave(Figures(case), {OURS: ours, "numpy": loop}, run.rounds)
    mine, theirs = (sorted(next(folder.glob(f"{name}-*")).iterdir()) for name in ("ours", "numpy"))
    if [*map(Path.read_bytes, mine)] != [*map(Path.read_bytes, theirs)]:
        raise Missing("the files differ from NumPy's")
    yield figures.within("numpy", times=2)


def _median(run: Run) -> Iterator[Row]:
    """The quick stack has as many days as the full one, since the time for each element depends on that."""
    days, shape = 80, (_SIDE // 8 if run.quick else _SIDE, _SIDE)
    size = f"{days * shape[0] * shape[1] * 2 / (KI * MI):g} GiB of uint16"
    kinds = {
        f"median over time, {size}": ("median(stack, axis=0)", False),
        f"masked median over time, {size}": (f"nanmedian({_MASKED}, axis=0)", True),
    }
    folder = run.folder()
    for case, (expr, is_masked) in kinds.items():
        if not run.wants(case):
            continue
        if not (folder / "stack.npy").exists():
            _write_stack(folder / "stack.npy", days, shape)
        memory = Figures(f"{case}, private memory of server and worker", "B")
        with started_jobs(run, folder) as jobs:
            turns = {
                OURS: partial(jobs.with_memory, _over_the_stack(expr), memory),
                "xarray": partial(jobs.keep_awake, partial(_with_xarray, folder, is_masked=is_masked)),
            }
            figures = interleave(Figures(case), turns, 1)
        if not np.array_equal(np.load(folder / "ours.npy"), np.load(folder / "xarray.npy"), equal_nan=True):
            raise Missing("the two medians differ")
        yield figures.beats("xarray", by=2)
        yield memory.within("limit", times=1)
    (folder / "stack.npy").unlink(missing_ok=True)


def _with_xarray(folder: Path, *, is_masked: bool) -> float:
    """On Dask's threads, in chunks that have all of the time axis, so that nothing is rechunked."""
    import dask.array as da
    import xarray as xr

    start = perf_counter()
    chunked = da.from_array(_Uncopied(np.load(folder / "stack.npy", mmap_mode="r")), (-1, 16, -1), name=False)
    stack = xr.DataArray(chunked, dims=("time", "y", "x"))
    with warnings.catch_warnings(action="ignore"):
        np.save(folder / "xarray.npy", (stack.where(stack != _NO_DATA) if is_masked else stack).median("time").values)
    return perf_counter() - start


def _search(run: Run) -> Iterator[Row]:
    gib = 1 if run.quick else 10
    if not run.wants(case := f"top 10 of table @ query, {gib} GiB of float32"):
        return
    folder, rng, width = run.folder(), np.random.default_rng(0), 256
    block, query = rng.standard_normal((64 * KI, width), np.float32), rng.standard_normal(width, np.float32)
    scales = 1 + rng.permutation(16 * gib).astype(np.float32) / 1024
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(scales) * len(block), width)}
    with (folder / "table.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines((block * scale).data for scale in scales)
        file.flush()
        os.fsync(file.fileno())

    def read() -> float:
        start, buffer = perf_counter(), bytearray(16 * MI)
        with (folder / "table.npy").open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        return perf_counter() - start

    item = {"expr": "top_k(table @ query, k=10)", "inputs": {"table": {"uri": "table.npy"}, "query": query}}
    with started_jobs(run, folder) as jobs:
        figures = interleave(Figures(case), {OURS: partial(jobs.seconds, item), "reading": read}, run.rounds)
        found = jobs.client.get_job_result(jobs.last["id"], 0)["indices"]
    if not np.array_equal(found, np.argsort(-np.outer(scales, block @ query), axis=None, stable=True)[:10]):
        raise Missing("the rows are not NumPy's")
    (folder / "table.npy").unlink()
    yield figures.within("reading", times=1.5)


def _over_the_stack(expr: str) -> dict[str, Any]:
    return {
        "expr": expr,
        "inputs": {"stack": {"uri": "stack.npy"}},
        "outputs": [{"uri": "ours.npy", "overwrite": True}],
    }


def _raster(run: Run) -> Iterator[Row]:
    days = 8 if run.quick else 80
    if not run.wants(case := f"masked mean over time, {days // 8} GiB of uint16"):
        return
    folder = run.folder()
    _write_stack(folder / "stack.npy", days)
    memory = Figures(f"{case}, private memory of server and worker", "B")
    with started_jobs(run, folder) as jobs:
        ours = partial(jobs.with_memory, _over_the_stack(f"nanmean({_MASKED}, axis=0)"), memory)
        turns = {OURS: ours, **{name: partial(_with_dask, folder, chunks) for name, chunks in _DASK_CHUNKS.items()}}
        figures = interleave(Figures(case), turns, 1 if run.quick else 2)
    if not np.allclose(np.load(folder / "ours.npy"), np.load(folder / "dask.npy"), rtol=1e-6, equal_nan=True):
        raise Missing("the two means differ")
    (folder / "stack.npy").unlink()
    yield figures.beats("dask", by=2)
    yield memory.within("limit", times=1)


def _write_stack(path: Path, days: int, shape: tuple[int, int] = (_SIDE, _SIDE)) -> None:
    """A fifth of it is no data. Each day is the first, shifted: random numbers would take longer than the benchmark."""
    rng = np.random.default_rng(0)
    pixels = shape[0] * shape[1]
    first = rng.integers(0, 10_000, pixels + days, np.uint16)
    first[rng.integers(0, 5, first.size, np.uint8) == 0] = _NO_DATA
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<u2", "fortran_order": False, "shape": (days, *shape)})
        file.writelines(first[day : day + pixels].data for day in range(days))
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
