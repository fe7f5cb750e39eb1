"""Jobs stay within the disk and the quota, and can always be removed."""

import re
import shutil
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from support.jobs import Bench
from support.servers import Server, refusal, wait_for
from tensorops import errors
from tensorops.schemas.limits import MIB
from tensorops.service.jobs.queue.jobs import Jobs
from tensorops.service.store.files import s3

ADD = {"op": "add", "inputs": [[1], 2]}
IN_A_ROW, IN_A_FILE = {"expr": "arange(7000)"}, {"expr": "arange(100000)"}
DISK = 8 * MIB


def used(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not re.search("partial|reserve", path.name))
    return sum(path.stat().st_size for path in files)


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (DISK, None, DISK - used(tmp_path)))


@pytest.mark.parametrize("many", [[IN_A_ROW] * 200, [IN_A_FILE] * 12], ids=["rows", "files"])
def test_results_stop_short_of_filling_the_disk_and_deleting_frees_it(bench, tmp_path, small_disk, many):
    job = bench.submit(*many)
    ended = bench.finish(job)
    assert ended.progress.done > 0 < ended.progress.failed
    assert "the disk is full" in ended.reason
    assert 2 * MIB < used(tmp_path) < DISK
    bench.manager.delete(job)
    assert used(tmp_path) < MIB


def test_once_there_is_no_room_even_for_errors_the_rest_fail_without_taking_any(bench, monkeypatch):
    job = bench.submit(ADD, ADD)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (DISK, None, DISK // 8))
    assert "the disk is full" in bench.finish(job).reason
    with pytest.raises(errors.StorageFull):
        bench.manager.result(job, 1)
    assert [error for (error,) in bench.sql("SELECT error FROM tensorops_items")] == [b""] * 2
    with pytest.raises(errors.StorageFull):
        bench.submit(ADD)


@pytest.mark.parametrize("uri", ["out.npy", "out.zarr"])
def test_an_output_larger_than_the_disk_fails_and_leaves_nothing(bench, tmp_path, small_disk, uri):
    with pytest.raises(errors.StorageFull):
        bench.run({"expr": "arange(2000000)", "outputs": [{"uri": uri}]})
    assert used(tmp_path) < MIB


def test_the_sweep_finishes_an_interrupted_deletion(bench, monkeypatch):
    job = bench.submit(ADD, ADD)
    with monkeypatch.context() as patched:
        patched.setattr(Jobs, "_in_batches", lambda *_: None)
        bench.manager.delete(job)
    bench.manager.sweep()
    assert bench.sql("SELECT 1 FROM tensorops_items"), "they might have been those of a job on its way in"
    monkeypatch.setattr(type(bench.settings), "orphan_age", 0)
    bench.manager.sweep()
    assert not bench.sql("SELECT 1 FROM tensorops_items")


def test_cancelling_frees_what_the_job_would_have_read(bench):
    job = bench.submit({"op": "abs", "inputs": [np.arange(50_000).tolist()]})
    assert used(bench.settings.data_dir / "jobs")
    bench.manager.cancel(job)
    assert not used(bench.settings.data_dir / "jobs")


def test_a_running_job_counts_toward_the_quota(tmp_path):
    with closing(Bench(tmp_path, job_retention_bytes=2_000_000)) as bench:
        bench.fetch(bench.finish(bench.submit(IN_A_FILE)).id)
        job = bench.submit(*[IN_A_FILE] * 5, {"expr": "arange(300000)"}, ADD)
        bench.worker._serve(bench.leases.take())
        assert bench.kept() == {job}
        ended = bench.finish(job)
        assert (ended.progress.done, ended.progress.failed) == (4, 3)
        assert "TENSOROPS_JOB_RETENTION_BYTES" in ended.reason


@pytest.fixture
def tight(tmp_path):
    """Its quota has room for one result `IN_A_FILE`, and not for two."""
    with closing(Bench(tmp_path, job_retention_bytes=1_000_000)) as bench:
        yield bench


def require_full(bench):
    with pytest.raises(errors.StorageFull, match="fetch all of a job's results or delete it"):
        bench.submit(ADD)


def test_fetched_results_go_first_and_then_new_jobs_are_refused(tight):
    unread, fetched = tight.submit(IN_A_FILE), tight.submit(IN_A_FILE)
    tight.work()
    require_full(tight)
    assert tight.kept() == {unread, fetched}
    tight.fetch(fetched)
    new = tight.submit({**IN_A_FILE, "encoding": "b64"})
    assert tight.kept() == {unread, new}
    tight.work()
    require_full(tight)
    tight.manager.delete(new)
    tight.submit(ADD)
    assert tight.manager.result(unread, 0)["outputs"][0]["data"][-1] == 99999


def test_a_job_is_fetched_once_each_of_its_results_is(tight):
    job = tight.submit(ADD, IN_A_FILE, IN_A_FILE)
    tight.fetch(job)  # None is ready.
    tight.work()
    for page in ({"limit": 2}, {"limit": 2}, {"start": 1, "limit": 1}, {"state": "failed"}):
        tight.fetch(job, **page)
        assert tight.kept() == {job}
    tight.fetch(job, start=2)
    assert not tight.kept()


def test_outputs_that_went_elsewhere_need_no_fetching_and_their_job_stays(tmp_path):
    with closing(Bench(tmp_path, job_retention_bytes=1)) as bench:
        elsewhere = [{**ADD, "outputs": [output]} for output in ({"uri": "out.npy"}, {"store": "kept"})]
        job = bench.finish(bench.submit(*elsewhere)).id
        bench.fetch(job)
        mixed = bench.finish(bench.submit(ADD, elsewhere[1])).id
        bench.fetch(mixed, limit=1)
        assert bench.kept() == {job}


def test_a_failed_job_goes_last_and_what_a_retry_gives_is_unread(tight):
    failed = tight.submit(IN_A_FILE, {"op": "take", "inputs": [[1], tight.saved("i.npy", [5])]})
    newer = tight.submit(IN_A_FILE)
    tight.work()
    for job in (failed, newer):
        tight.fetch(job)
    assert tight.kept() == {failed}
    as_it_failed, _ = tight.manager.results(failed, 0, 2)
    tight.saved("i.npy", [0])
    tight.manager.retry(failed)
    other = tight.submit(IN_A_FILE)
    tight.work()
    tight.manager.record_fetched(failed, as_it_failed)
    assert tight.kept() == {failed, other}
    tight.fetch(failed, start=1)
    assert tight.kept() == {other}


@pytest.mark.slow
def test_only_a_whole_download_counts_as_fetching(tmp_path):
    def submit(item):
        return server.http.post("/v1/jobs", json={"items": [item]})

    with Server(tmp_path, job_retention_bytes=1000) as server:
        http, url = server.http, submit({"expr": "zeros(33554432, dtype=int8), 1"}).headers["location"]
        assert http.get(f"{url}?wait=60").json()["state"] == "succeeded"
        assert http.head(f"{url}/results/0", headers={"accept": "application/msgpack"}).is_success
        refusal(http.get(f"{url}/results/0", headers={"accept": "application/x-npy"}), "invalid_request")
        for _ in range(20):  # The service may learn of it between two writes, or from one.
            with server.connect() as connection:
                connection.sendall(f"GET {url}/results/0 HTTP/1.1\r\naccept: application/msgpack\r\n\r\n".encode())
                assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: server.metric('requests_total{op="get_result"') == 22)
        for path, accept in [("/0", "application/msgpack"), ("", "application/json"), ("/0", "application/json")]:
            refusal(submit(ADD), "storage_full")
            assert http.get(f"{url}/results{path}", headers={"accept": accept}).is_success
            url = submit(IN_A_FILE).raise_for_status().headers["location"]
            http.get(f"{url}?wait=60")


def test_the_sweep_leaves_what_another_queue_has_in_the_same_object_store(tmp_path, monkeypatch):
    store = tmp_path / "objects"
    with (
        closing(Bench(tmp_path, object_store=str(store))) as one,
        closing(Bench(tmp_path, object_store=str(store), data_dir=tmp_path / "other")) as other,
    ):
        finished = other.finish(other.submit(IN_A_FILE)).id
        orphan, job = (bench.submit(ADD) for bench in (one, other))
        for each in (orphan, job):
            (store / each / "work").mkdir(parents=True)
        one.manager.jobs.remove(orphan)
        monkeypatch.setattr(type(one.settings), "orphan_age", 0)
        one.manager.sweep()
        one.manager.queue.blobs.tidy()
        assert {path.name for path in store.iterdir()} == {job, "files"}
        assert len(list((store / "files").iterdir())) == 1
        assert other.manager.result(finished, 0)["outputs"][0]["data"][-1] == 99999


@pytest.mark.parametrize(
    ("size", "stated", "sent"),
    [
        (0, 0, [0]),
        (7, 0, [7]),
        (8, 0, [None, 8, None]),
        (21, 21, [None, 8, 8, 5, None]),
        (21, 99_990, [None, 11, 10, None]),
    ],
)
def test_an_upload_is_one_request_or_else_few_and_equal_parts(monkeypatch, size, stated, sent):
    monkeypatch.setattr(s3, "_SMALLEST_PART", 8)
    monkeypatch.setattr(s3, "call", call := mock.MagicMock())
    content = bytes(range(size))
    s3.upload("s3://bucket/out.npy", [content[:3], content[3:20], content[20:]], stated)
    bodies = [each.kwargs.get("Body") for each in call.call_args_list]
    assert [None if body is None else len(body) for body in bodies] == sent
    assert b"".join(filter(None, bodies)) == content


def test_rows_that_are_still_in_the_log_count_toward_the_disk(bench, tmp_path, small_disk):
    for count in (50, 200):
        ended = bench.finish(bench.submit(*[IN_A_ROW] * count))
    assert "the disk is full" in ended.reason
    assert used(tmp_path) < DISK
