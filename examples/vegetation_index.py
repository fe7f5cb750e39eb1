"""A vegetation index from two GeoTIFF bands, written with their georeferencing.

    tensorops serve --allow-root FOLDER &
    python examples/vegetation_index.py FOLDER/red.tif FOLDER/nir.tif FOLDER/ndvi.tif

The bands stream by their tiles. Where either has no data, the index is NaN.
"""

import os
import sys
from pathlib import Path

from tensorops.client import Client

red, nir, ndvi = ({"uri": str(Path(name).resolve())} for name in sys.argv[1:])
item = {
    "expr": "(astype(nir, float32) - red) / (astype(nir, float32) + red)",
    "inputs": {"red": red, "nir": nir},
    "outputs": [ndvi],
}
with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
    job = client.wait_for_job(client.submit_job([item])["id"])
    written = client.get_job_result(job["id"], 0)["output"]
print(f"{job['state']}: {written['dtype']} {written['shape']} at {written['uri']}")
