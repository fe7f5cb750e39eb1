"""Mask a uint16 raster stack and average it over time, as a job that streams.

    tensorops serve --allow-root FOLDER &
    python examples/raster_job.py FOLDER [DAYS] [SIDE]

With 500 days of side 8,400, the stack is 70 GB. The service's memory does not grow with it.
"""

import os
import sys
from pathlib import Path

import numpy as np

from tensorops.client import Client

NO_DATA = 65535
folder = Path(sys.argv[1]).resolve()
days, side = (
    int(sys.argv[position]) if len(sys.argv) > position else default for position, default in ((2, 24), (3, 600))
)

stack = np.lib.format.open_memmap(folder / "stack.npy", "w+", np.uint16, (days, side, side))
rng = np.random.default_rng(0)
for day in stack:
    day[...] = np.where(rng.random(day.shape) < 0.2, NO_DATA, rng.integers(0, 10_000, day.shape))
stack.flush()

item = {
    "expr": "nanmean(where(stack != no_data, astype(stack, dtype='float32'), nan), axis=0)",
    "inputs": {"stack": {"uri": str(folder / "stack.npy")}, "no_data": NO_DATA},
    "outputs": [{"uri": str(folder / "mean.npy"), "overwrite": True}],
}
with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
    job = client.wait_for_job(client.submit_job([item])["id"])
    written = client.get_job_result(job["id"], 0)["output"]

first_row = np.load(written["uri"], mmap_mode="r")[0]
assert np.allclose(first_row, np.ma.masked_equal(stack[:, 0], NO_DATA).mean(axis=0))
print(f"{job['state']}: {written['dtype']} {written['shape']} at {written['uri']}")
