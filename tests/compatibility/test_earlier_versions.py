"""What each release stored still opens, and its calls get the same answers. A later version may only add fields."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from support import backing
from support.folders import assert_accounted, sql
from support.servers import in_process, serving_a_record, variables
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
        assert {(each["version"], each["current"]) for each in http.get("/v1/programs").json()["programs"]} == {
            (1, True)
        }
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
from tensorops.service.store.database import postgres, sqlite

def dying(query, left):
    return lambda *arguments: os.kill(os.getpid(), 9) if next(left, None) is None else query(*arguments)

for statements in range(3, 10_000, 7):
    if not (child := os.fork()):
        left = iter(range(statements))
        for kind in (sqlite.Connection, postgres._Transaction):
            kind.query = dying(kind.query, left)
        Worker(Settings(), "", threading.Event())
        os._exit(0)
    if (status := os.waitpid(child, 0)[1]) != 9:
        print(statements)
        sys.exit(bool(status))
"""


def migrate_under_kills(**settings):
    """Each try is killed some statements later than the one before, until one ends."""
    assert (
        int(subprocess.check_output([sys.executable, "-c", DYING], env=os.environ | variables(settings), timeout=300))
        > 50
    )


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "d496776"])
def test_a_migration_that_is_killed_anywhere_goes_on(tmp_path, release):
    copy = shutil.copytree(Path(__file__).with_name(release), tmp_path / "killed")
    migrate_under_kills(data_dir=copy / "data")
    test_a_recorded_version(copy / "calls.jsonl", tmp_path)


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with backing.Postgres(tmp_path_factory.mktemp("postgres") / "log") as running:
        yield running


@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.parametrize(
    "dump", sorted(Path(__file__).parent.glob("*/database.sql.gz")), ids=lambda path: path.parent.name
)
def test_what_a_release_kept_in_postgresql_outlasts_a_migration_that_is_killed(dump, postgres, tmp_path):
    copy, name = shutil.copytree(dump.parent, tmp_path / "copy"), dump.parent.name.rpartition("-")[2]
    postgres.query(f"CREATE DATABASE {name}")
    postgres.query(gzip.decompress(dump.read_bytes()), database=name)
    settings = {"data_dir": copy / "data", "database_url": backing.with_database(postgres.url, name)}
    settings |= {"shared_store": name == "store"} | ({} if name == "queue" else {"object_store": str(copy / "objects")})
    migrate_under_kills(**settings)
    with in_process(allow_root=[str(copy / "root")], job_retention=1e10, **settings) as http:
        for entry in json.loads(gzip.decompress((copy / "answers.json.gz").read_bytes())):
            assert within(entry["answer"], http.request(**entry["call"]).json()) == entry["answer"], entry["call"][
                "url"
            ]
        assert_accounted(partial(postgres.query, database=name))
        for job in http.get("/v1/jobs").json()["jobs"]:
            http.delete(f"/v1/jobs/{job['id']}")
    assert [path.name for folder in ("objects", "data/jobs") for path in copy.glob(f"{folder}/0*")] == []
