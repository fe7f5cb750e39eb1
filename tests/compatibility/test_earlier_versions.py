"""What each release stored still opens, and its calls get the same answers. A later version may only add fields."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from support.folders import assert_accounted, sql
from support.servers import serving_a_record
from support.tensors import array_of
from tensorops.service.cli import main

# Where a release's answer was wrong, the right one. NumPy's exp(1), sin(1) and cos(2) are not the nearest float32.
CORRECTED = {
    f"/v1/ops/tflite.{name}": getattr(np, name)([[1.0, 2.0], [3.0, 4.0]]).astype(np.float32).tolist()
    for name in ("exp", "sin", "cos")
}


def within(recorded, answer):
    """The answer, less any fields that the record does not have."""
    if isinstance(recorded, dict) and isinstance(answer, dict):
        return {key: within(value, answer[key]) for key, value in recorded.items() if key in answer}
    if isinstance(recorded, list) and isinstance(answer, list) and len(recorded) == len(answer):
        return list(map(within, recorded, answer))
    return answer


@pytest.mark.parametrize(
    "record", sorted(Path(__file__).parent.glob("*/calls.jsonl")), ids=lambda path: path.parent.name
)
def test_a_recorded_version(record, tmp_path):
    with serving_a_record(record.parent, shutil.copytree(record.with_name("data"), tmp_path / "data")) as http:
        queued, finished = (job["id"] for job in http.get("/v1/jobs").json()["jobs"])
        assert http.get(f"/v1/jobs/{queued}?wait=60").json()["state"] == "succeeded"
        assert array_of(http.get(f"/v1/jobs/{finished}/results/1").json()["outputs"][0]).tolist() == [7] * 66000
        for entry in map(json.loads, record.read_text().splitlines()):
            reply = http.request(**entry["call"])
            if entry["call"]["url"] in CORRECTED:
                entry["answer"]["outputs"][0]["data"] = CORRECTED[entry["call"]["url"]]
            assert (reply.status_code, within(entry["answer"], reply.json())) == (entry["status"], entry["answer"]), (
                entry["call"]
            )
    for folder in (tmp_path / "data", shutil.copytree(record.with_name("data"), tmp_path / "as it was")):
        assert main(["verify", "--data-dir", str(folder)]) == 0
    for name in ("store.db", "jobs.db"):
        assert_accounted(partial(sql, tmp_path / "data" / name))


DYING = """
import os, sys, threading
from tensorops.service.jobs.workers.worker import Worker
from tensorops.service.settings import Settings
from tensorops.service.store.database.sqlite import Connection

def dying(query, left):
    return lambda *arguments: os.kill(os.getpid(), 9) if next(left, None) is None else query(*arguments)

for statements in range(3, 10_000, 7):
    if not (child := os.fork()):
        Connection.query = dying(Connection.query, iter(range(statements)))
        Worker(Settings(data_dir=sys.argv[1]), "", threading.Event())
        os._exit(0)
    if not os.waitpid(child, 0)[1]:
        sys.exit(print(statements))
"""


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "d496776"])
def test_a_migration_that_is_killed_anywhere_goes_on(tmp_path, release):
    copy = shutil.copytree(Path(__file__).with_name(release), tmp_path / "killed")
    assert int(subprocess.check_output([sys.executable, "-c", DYING, copy / "data"], timeout=300)) > 50
    test_a_recorded_version(copy / "calls.jsonl", tmp_path)
