"""All that a namespace keeps counts toward its quota, for at least what it takes on disk."""

import contextlib
import re
import socket
from functools import partial

import numpy as np
import pytest

from support.folders import assert_accounted, sql
from support.servers import in_process, refusal, teams, wait_for
from support.tensors import npy_bytes
from tensorops import errors
from tensorops.client import Client
from tensorops.schemas.limits import MIB
from tensorops.service.store.storage import ROW_BYTES

QUOTA = 5 * MIB
LARGE = np.zeros((1024, 1024), np.int32)
TOTAL = {"op": "sum", "inputs": [{"ref": "t"}]}


@pytest.fixture
def team(tmp_path):
    """The httpx client and our own of a namespace with the quota. Its jobs stay queued."""
    (headers,) = teams(tmp_path / "keys.json", team={"max_bytes": QUOTA})
    with in_process(data_dir=tmp_path / "data", keys_file=tmp_path / "keys.json", run_jobs=False, sync=False) as http:
        http.headers.update(headers)
        with Client(str(http.base_url), api_key="team", retries=0) as client:
            yield http, client
    for name in ("store.db", "jobs.db"):
        assert_accounted(partial(sql, tmp_path / "data" / name))


def on_disk(tmp_path):
    total = 0
    for path in tmp_path.glob("data/**/files/*"):
        with contextlib.suppress(FileNotFoundError):  # The service may be removing it.
            total += path.stat().st_blocks * 512
    return total


def counted(http):
    return float(re.search("\ntensorops_resident_bytes (.*)", http.get("/metrics").text)[1])


def test_with_no_quota_at_all_nothing_is_stored(tmp_path):
    with in_process(data_dir=tmp_path, max_resident_bytes=0) as http:
        refusal(http.put("/v1/tensors/t", json=[]), "storage_full")
        refusal(
            http.put("/v1/tensors/t", content=npy_bytes(np.ones(0)), headers={"content-type": "application/x-npy"}),
            "storage_full",
        )
        refusal(http.put("/v1/programs/p", json={"expr": "x"}), "storage_full")
        assert not list((tmp_path / "files").iterdir())


@pytest.mark.slow
def test_small_things_count_and_give_it_all_back(team, tmp_path):
    http, client = team
    for number in range(20):
        http.put(f"/v1/tensors/t{number}", json=[1] * number)
        http.put(f"/v1/programs/p{number}", json={"expr": "x"})
    job = http.post("/v1/jobs", json={"items": [{"program": "p0", "inputs": [{"ref": "t1"}]}] * 300}).json()["id"]
    assert counted(http) > on_disk(tmp_path) + 340 * 256
    for number in range(20):
        http.delete(f"/v1/tensors/t{number}")
        http.delete(f"/v1/programs/p{number}")
    client.delete_job(job)
    names = sum(ROW_BYTES + len(f"teamp{number}") for number in range(20))  # They keep their highest versions.
    assert (counted(http), on_disk(tmp_path)) == (names, 0)


def test_jobs_share_a_version_which_counts_until_the_last_lets_go(team, tmp_path):
    _, client = team
    client.put_tensor("t", LARGE)
    jobs = [client.submit_job([TOTAL])["id"] for _ in range(14)]
    assert on_disk(tmp_path) == LARGE.nbytes
    client.delete_tensor("t")
    for job in jobs:
        with pytest.raises(errors.StorageFull, match="5,242,880 that the namespace has"):
            client.put_tensor("t", LARGE[:400])
        client.cancel_job(job)
    client.put_tensor("t", LARGE)
    assert on_disk(tmp_path) == LARGE.nbytes


def test_queued_items_and_tensors_leave_each_other_only_the_rest(team, tmp_path):
    _, client = team
    item = {"op": "abs", "inputs": [LARGE[:400]]}
    jobs = [client.submit_job([item])["id"] for _ in range(3)]
    for refused in (lambda: client.submit_job([item]), lambda: client.put_tensor("t", LARGE[:200])):
        with pytest.raises(errors.StorageFull):
            refused()
    assert on_disk(tmp_path) < QUOTA
    for job in jobs:
        client.delete_job(job)
    client.put_tensor("t", LARGE)
    with pytest.raises(errors.StorageFull):
        client.submit_job([item, item])


def adding(number):
    """A program with 1 MiB of weights."""
    return {"inputs": {"x": None, "w": np.full(MIB, number, np.uint8)}, "expr": "x + w[0]"}


def kept(client):
    return [each["version"] for each in client.list_versions("p")]


def test_replaced_versions_give_way_to_any_write_but_not_in_vain(team):
    _, client = team
    for number in (1, 2, 3):
        client.put_program("p", adding(number))
    client.put_program("p", adding(4), activate=False)
    client.activate_program("p", 1)
    with pytest.raises(errors.StorageFull):
        client.put_tensor("t", LARGE)
    assert kept(client) == [1, 2, 3, 4]
    client.put_tensor("t", LARGE[:300])
    assert kept(client) == [1, 3, 4]
    client.submit_job([{"op": "abs", "inputs": [LARGE[:600]]}])
    assert kept(client) == [1, 4]


def test_a_program_that_fits_only_once_can_be_replaced(team):
    http, client = team
    client.put_tensor("t", LARGE[:900])
    for number in (1, 2):
        client.put_program("p", adding(number))
    assert (kept(client), counted(http) <= QUOTA) == ([2], True)
    with pytest.raises(errors.StorageFull):
        client.put_program("p", adding(3), activate=False)


def test_at_a_full_quota_rows_still_change(team):
    http, client = team
    client.put_tensor("t", np.zeros((1270, 1024), np.int32))
    client.submit_job([{"expr": "1"}])
    for _ in range(12):
        client.patch_tensor("t", add=1, slice=":80")
    assert (client.get_tensor("t", "79, 0"), counted(http) <= QUOTA + MIB) == (12, True)


def test_uploads_in_progress_stay_within_it_too(team, tmp_path):
    http, _ = team
    content = npy_bytes(np.zeros(9 * MIB // 2, np.uint8))
    head = "PUT /v1/tensors/slow HTTP/1.1\r\nauthorization: Bearer team\r\ncontent-type: application/x-npy"
    with contextlib.closing(socket.create_connection(("127.0.0.1", http.base_url.port))) as slow:
        slow.sendall(f"{head}\r\ncontent-length: {len(content)}\r\n\r\n".encode() + content[:-1])
        wait_for(lambda: on_disk(tmp_path))
        refusal(http.put("/v1/tensors/t", content=content, headers={"content-type": "application/x-npy"}), "overloaded")
    wait_for(lambda: not on_disk(tmp_path))
