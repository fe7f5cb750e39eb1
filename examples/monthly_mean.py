"""A monthly mean over daily NetCDF files, as a job that streams.

    tensorops serve --allow-root FOLDER &
    python examples/monthly_mean.py FOLDER 2024-02

FOLDER has a file for each day, such as 2024-02-01.nc, with the variable t(time, lat, lon).
"""

import os
import sys
from pathlib import Path

from tensorops.client import Client

folder, month = Path(sys.argv[1]).resolve(), sys.argv[2]
item = {
    "expr": "nanmean(t, axis=[0, 1])",  # over the files, and the times in each
    "inputs": {"t": {"uri": f"{folder}/{month}-*.nc", "array": "t", "stack": True}},
    "outputs": [{"uri": f"{folder}/mean-{month}.nc", "attrs": {"cell_methods": "time: mean"}}],
}
with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
    job = client.wait_for_job(client.submit_job([item])["id"])
    print(client.get_job_result(job["id"], 0)["output"]["uri"])
