"""What each release stored still opens, and its calls get the same answers. A later version may only add fields."""

import json
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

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
    assert main(["verify", "--data-dir", str(tmp_path / "data")]) == 0


DYING = """
import os, sqlite3, sys
from pathlib import Path
from tensorops.service.store.database import Database

def connect(*arguments, real=sqlite3.connect, left=iter(range(int(sys.argv[2]))), **options):
    connection = real(*arguments, **options)
    connection.set_trace_callback(lambda statement: next(left, None) is None and os.kill(os.getpid(), 9))
    return connection

sqlite3.connect = connect
Database(Path(sys.argv[1]), sync=True)
"""


@pytest.mark.slow
def test_a_migration_that_is_killed_anywhere_is_done_again(tmp_path):
    record = Path(__file__).parent / "0.1.0/calls.jsonl"
    folder = shutil.copytree(record.with_name("data"), tmp_path / "killed/data")
    statuses = []
    for statements in count(3, 11):
        statuses.append(subprocess.run([sys.executable, "-c", DYING, folder, str(statements)]).returncode)
        if statuses[-1] != -9:
            break
    assert (len(statuses) > 5, statuses[-1]) == (True, 0)
    test_a_recorded_version(Path(shutil.copy(record, folder.parent)), tmp_path)
