"""Jobs stay within the disk and the quota, and can always be removed."""

import shutil
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from support.jobs import Bench
from tensorops import errors
from tensorops.schemas.limits import MIB
from tensorops.service.jobs.queue.tables import items
from tensorops.service.store.paths import StoragePath

ADD = {"op": "add", "inputs": [[1], 2]}
IN_A_ROW, IN_A_FILE = {"expr": "arange(7000)"}, {"expr": "arange(100000)"}
DISK = 8 * MIB


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and "partial" not in path.name)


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
    with bench.manager.connections.reading() as connection:
        assert [row.result for row in connection.execute(items.select())] == [b""] * 2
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
        patched.setattr(bench.manager.store, "_in_batches", lambda *_: None)
        bench.manager.delete(job)
    bench.manager.sweep()
    with bench.manager.connections.reading() as connection:
        assert not connection.execute(items.select()).all()


def test_cancelling_frees_what_the_job_would_have_read(bench):
    job = bench.submit({"op": "abs", "inputs": [np.arange(50_000).tolist()]})
    assert used(bench.settings.data_dir / "jobs")
    bench.manager.cancel(job)
    assert not used(bench.settings.data_dir / "jobs")


def test_a_running_job_counts_toward_the_quota(tmp_path):
    with closing(Bench(tmp_path, job_retention_bytes=2_000_000)) as bench:
        _, newer = bench.submit(IN_A_FILE), bench.submit(IN_A_FILE)
        bench.work()
        job = bench.submit(*[IN_A_FILE] * 5, {"expr": "arange(300000)"}, ADD)
        bench.worker._serve(bench.leases.take())
        bench.manager.tidy()
        assert set(bench.manager.store.states()) == {newer, job}
        ended = bench.finish(job)
        assert (ended.progress.done, ended.progress.failed) == (4, 3)
        assert "TENSOROPS_JOB_RETENTION_BYTES" in ended.reason


def test_an_upload_of_terabytes_stays_within_s3_s_number_of_parts(monkeypatch):
    monkeypatch.setattr(StoragePath, "fs", fs := mock.MagicMock())
    StoragePath("s3://bucket/out.npy").upload([], size := 4 * 2**40)
    assert size / fs.open.call_args.kwargs["block_size"] < 10_000
