"""A folder of JPEGs, each of its own size, through ResNet-18 into one table; against Pillow and onnxruntime."""

import runpy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness.environments import ROOT
from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave
from benchmarks.harness.workers import Worker
from benchmarks.servers import launch
from benchmarks.servers.connection import LOOPBACK
from benchmarks.suites.models import fetched
from tensorops.client import Client
from tensorops.ops.machine import usable_cores

_PEER, _MODEL = "Pillow and onnxruntime", "resnet18.onnx"
_LOOP = "benchmarks.libraries.photographs:loop"
_CHECKED = 20
_FOLDERS = {"300 to 1,200": (400, 300, 1200), "2,000 to 4,000": (80, 2000, 4000)}


def measure(run: Run) -> Iterator[Row]:
    for sides, (count, shortest, longest) in _FOLDERS.items():
        count //= 4 if run.quick else 1
        if run.wants(case := f"{count} photographs with sides of {sides}, from submitting to the table"):
            photos = _write_photos(run.folder(), count, shortest, longest)
            yield _classifying(run, Figures(case), photos).beats(_PEER, by=1)


def _classifying(run: Run, figures: Figures, photos: list[Path]) -> Figures:
    import pyarrow.parquet as pq

    folder, model = photos[0].parent, fetched(_MODEL) / _MODEL
    with (
        launch.tensorops(run, "--allow-root", folder) as server,
        Client(f"{LOOPBACK}:{server.port}") as client,
        Worker("photographs", {"OMP_NUM_THREADS": usable_cores()}) as peer,
    ):
        client.put_program("model", model)
        client.put_program("classify", runpy.run_path(str(ROOT / "examples/classify_photos.py"))["CLASSIFY"])
        peer.load("loop", _LOOP, model, photos)
        peer.load("unrounded", _LOOP, model, photos[:_CHECKED], True)
        _job_seconds(client)  # The worker starts, and kernels are compiled.
        expected, table = peer.result("unrounded"), pq.read_table(folder / "labels.parquet")[:_CHECKED].to_pydict()
        has_our_labels = table["label"] == expected.argmax(1).tolist()
        if not (has_our_labels and np.allclose(table["probability"], expected.max(1), rtol=1e-3)):
            raise Missing("the labels differ from the loop's")
        turns = {OURS: partial(_job_seconds, client), _PEER: lambda: peer.once("loop")[0]}
        return interleave(figures, turns, run.rounds)


def _job_seconds(client: Client) -> float:
    photos, table = {"uri": "*.jpg", "mode": "RGB"}, {"uri": "labels.parquet", "overwrite": True}
    start = perf_counter()
    job = client.submit_job([{"program": "classify", "each": {"photo": photos}, "outputs": [table]}])
    if (job := client.wait_for_job(job["id"]))["state"] != "succeeded":
        raise Missing(f"the job failed: {job['reason']}")
    return perf_counter() - start


def _write_photos(folder: Path, count: int, shortest: int, longest: int) -> list[Path]:
    """Parts of one picture that has detail at every scale, and so compresses about as a photograph does."""
    from PIL import Image

    rng, scene = np.random.default_rng(0), None
    for cells in (longest // 4**level for level in range(5)):
        layer = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8)).resize((longest, longest))
        scene = Image.blend(scene, layer, 0.4) if scene else layer
    photos = [folder / f"{number:04}.jpg" for number in range(count)]
    for path, size in zip(photos, rng.integers(shortest, longest + 1, (count, 2)), strict=True):
        corner = rng.integers(0, longest + 1 - size)
        scene.crop((*corner, *(corner + size))).save(path, quality=90)
    return photos
