"""xarray, on Dask's threads."""

from pathlib import Path

import numpy as np
import xarray as xr

from benchmarks.harness.prepared import Prepared


def mean_of_days(folder: Path, engine: str) -> Prepared:
    def call() -> np.ndarray:
        with xr.open_mfdataset(f"{folder}/day*.nc", engine=engine) as days:
            (mean := days.t.mean("time").compute()).to_netcdf(folder / "xarray.nc", engine="netcdf4")
        return mean.values

    return Prepared(call)
