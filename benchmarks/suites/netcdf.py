"""A mean over daily NetCDF files of 721 x 1,440 cells, against xarray's open_mfdataset on Dask, in each engine."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.harness.workers import Worker
from benchmarks.suites.jobs import started_jobs

_DAYS = 31
_PACKED = {"dtype": "int16", "scale_factor": np.float32(0.01), "add_offset": np.float32(280), "_FillValue": -32768}
_COMPRESSED = {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": (1, 721, 1440)}
_KINDS: dict[str, dict[str, Any]] = {
    "packed and compressed": {"engine": "h5netcdf", "encoding": {"t": _PACKED | _COMPRESSED}},
    "float32": {"engine": "h5netcdf"},
    "float32 in NetCDF 3": {"engine": "scipy"},
}


def measure(run: Run) -> Iterator[Row]:
    for kind, options in _KINDS.items():
        if run.wants(case := f"mean of {_DAYS} daily files, {kind}"):
            yield from _mean(run, case, options)


def _mean(run: Run, case: str, options: dict[str, Any]) -> Iterator[Row]:
    import xarray as xr

    folder = run.folder()
    _write_days(folder, range(_DAYS), options)
    item = {
        "expr": "nanmean(t, axis=[0, 1])",
        "inputs": {"t": {"uri": "day*.nc", "array": "t", "stack": True}},
        "outputs": [{"uri": "ours.nc", "overwrite": True}],
    }
    memory = Figures(f"{case}, ten times as many, private memory of server, worker and decoders", "B")
    with started_jobs(run, folder) as jobs, Worker("xarray", {}) as peer:
        turns = {OURS: partial(jobs.seconds, item)}
        for engine in ("netcdf4", options["engine"]):
            peer.load(name := f"xarray/{engine}", "benchmarks.libraries.xarray:mean_of_days", folder, engine)
            turns[name] = partial(lambda name: peer.once(name)[0], name)
        for turn in turns.values():
            turn()
        figures = interleave(Figures(case), turns, run.rounds)
        ours, theirs = (xr.load_dataarray(folder / f"{name}.nc") for name in ("ours", "xarray"))
        if not (ours.coords.equals(theirs.coords) and np.allclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True)):
            raise Missing("the two means differ")
        if not run.quick:
            _write_days(folder, range(_DAYS, 10 * _DAYS), options)
            jobs.with_memory(item, memory)
    for path in folder.glob("*.nc"):
        path.unlink()
    yield figures.beats("xarray", by=1)
    if not run.quick:
        yield memory.within("limit", times=1)


def _write_days(folder: Path, days: range, options: dict[str, Any]) -> None:
    """Smooth with some noise, and missing in patches, as a field of temperatures is."""
    import xarray as xr

    lat, lon, rng = np.linspace(90, -90, 721), np.arange(1440) / 4, np.random.default_rng(days.start)
    field = (250 + 50 * np.cos(np.radians(lat))[:, None] + rng.normal(0, 0.3, (721, 1440))).astype(np.float32)
    field[rng.random((721, 36)).repeat(40, axis=1) < 0.2] = np.nan
    for day in days:
        coordinates = {"time": [np.datetime64("2024-01-01", "ns") + np.timedelta64(day, "D")], "lat": lat, "lon": lon}
        data = xr.Dataset({"t": (list(coordinates), np.roll(field, 7 * day, axis=1)[None])}, coordinates)
        data.to_netcdf(folder / f"day{day:03}.nc", **options)
    os.sync()
