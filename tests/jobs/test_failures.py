"""A transient failure is tried again, with its reason, a bounded number of times. A permanent one fails the item."""

import errno
import json
import os
import time
from contextlib import closing

import numcodecs
import numpy as np
import pytest
import zarr

from support.jobs import Bench
from tensorops import errors
from tensorops.service.jobs import failures
from tensorops.service.jobs.queue import leases
from tensorops.service.jobs.streaming import running
from tensorops.service.store.blobs import checksums
from tensorops.service.store.files.paths import StoragePath

ADD = {"op": "add", "inputs": [[1], 2]}
LARGE = {"expr": "arange(100000)"}


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(failures, "pause_after", lambda *_: 0)


def break_writes(monkeypatch, number):
    """Gives the list of the writes that were tried."""
    tried = []

    def write(place, *_):
        tried.append(place)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(StoragePath, "write", write)
    monkeypatch.setattr(checksums.Running, "add", write)
    return tried


def test_an_item_waits_with_its_reason_while_others_go_on(bench, monkeypatch):
    job, other = bench.submit(ADD, LARGE, ADD), bench.submit(ADD)
    with monkeypatch.context() as patched:
        tried = break_writes(patched, errno.EIO)
        bench.work()
    waiting = bench.manager.jobs.get(job)
    assert (waiting.state, waiting.progress.done, len(tried)) == ("running", 2, 1)
    assert waiting.reason == "storage cannot be used: Input/output error"
    assert bench.manager.jobs.get(other).state == "succeeded"
    with pytest.raises(errors.NotReady):
        bench.manager.result(job, 1)
    later = time.time() + bench.settings.job_lease
    monkeypatch.setattr(time, "time", lambda: later)
    ended = bench.finish(job)
    assert (ended.state, ended.reason) == ("succeeded", None)
    assert bench.manager.result(job, 1)["outputs"][0]["data"][-1] == 99999


@pytest.mark.parametrize(
    ("number", "tries", "error", "said"),
    [(errno.EIO, 5, errors.Unavailable, "Input/output error; gave up"), (errno.ENOSPC, 1, errors.StorageFull, "full")],
)
def test_an_item_that_cannot_write_ends(bench, monkeypatch, no_pauses, number, tries, error, said):
    job, tried = bench.submit(LARGE), break_writes(monkeypatch, number)
    ended = bench.finish(job)
    assert (ended.state, len(tried)) == ("failed", tries)
    assert said in ended.reason
    with pytest.raises(error, match=said):
        bench.manager.result(job, 0)


def test_progress_starts_the_count_again(bench, monkeypatch, no_pauses):
    bench.settings.job_attempts, failed, run = 2, set(), running.Tasks.run

    def failing_once_each(tasks, number, backend):
        if number in (2, 4, 6) and number not in failed:
            failed.add(number)
            raise errors.Unavailable("for a moment")
        run(tasks, number, backend)

    monkeypatch.setattr(running.Tasks, "run", failing_once_each)
    bench.worker._executor._threads.map = lambda do, numbers, at_once: list(map(do, numbers))
    job = bench.submit({"expr": "x + 1", "inputs": {"x": bench.saved("x.npy", np.zeros(200_000))}})
    assert (bench.finish(job).state, len(failed)) == ("succeeded", 3)


def test_results_that_the_database_keeps_refusing_fail(bench, monkeypatch):
    job, finish = bench.submit({"expr": "arange(1000)"}, ADD), bench.leases.finish

    def refusing(lease, outcomes):
        if any(outcome.result_bytes > 5000 for outcome in outcomes):
            raise errors.Unavailable("out of memory")
        return finish(lease, outcomes)

    monkeypatch.setattr(bench.leases, "finish", refusing)
    ended = bench.finish(job)
    assert (ended.progress.done, ended.progress.failed) == (1, 1)
    assert ended.reason.startswith("out of memory")


def test_a_job_whose_data_folder_is_gone_fails(tmp_path, monkeypatch, no_pauses):
    url = f"sqlite:///{tmp_path}/shared.db"
    monkeypatch.setattr(leases, "_SHORTEST_LIFE", 0)
    with closing(Bench(tmp_path, database_url=url, job_lease=0.05)) as before:
        job = before.submit({**ADD, "outputs": [{"store": "kept"}]}, ADD)
    with closing(Bench(tmp_path, database_url=url, data_dir=tmp_path / "empty")) as after:
        ended = after.finish(job)
        assert (ended.state, ended.progress.done) == ("failed", 1)
        assert "the data folder that accepted the job" in ended.reason
        assert after.manager.tensors.describe("kept") is None


class TestDamagedZarr:
    def total(self, bench):
        return bench.run({"op": "sum", "inputs": [{"uri": "x.zarr"}]})

    @pytest.mark.parametrize("size", [10, 20_000], ids=["at submission", "in the worker"])
    @pytest.mark.parametrize("codec", ["gzip", "bz2", "zlib", "lzma", "zstd", "lz4", "blosc"])
    def test_chunks(self, bench, codec, size):
        compressor = numcodecs.get_codec({"id": codec})
        zarr.create_array(
            bench.root / "x.zarr", data=np.ones(size), chunks=(size,), zarr_format=2, compressors=compressor
        )
        chunk = bench.root / "x.zarr/0"
        for damaged in (chunk.read_bytes()[:7], b"\x01\0\0\0 is not what was written" * 3):
            chunk.write_bytes(damaged)
            with pytest.raises(errors.InvalidTensor, match=r"a chunk of the Zarr array 'x.zarr' is damaged"):
                self.total(bench)

    @pytest.mark.parametrize(
        "change",
        [
            {"chunks": [0]},
            {"chunks": [-1]},
            {"chunks": [2, 2]},
            {"fill_value": 999},
            {"shape": "4"},
            {"dtype": "<U3", "fill_value": ""},
            {"dtype": "|O", "filters": [{"id": "vlen-utf8"}], "fill_value": ""},
            {"compressor": {"id": "unheard-of"}},
            {"zarr_format": None},
        ],
        ids=str,
    )
    def test_metadata(self, bench, change):
        zarr.create_array(bench.root / "x.zarr", data=np.ones(4, np.uint8), zarr_format=2)
        path = bench.root / "x.zarr/.zarray"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        with pytest.raises(errors.InvalidTensor):
            self.total(bench)

    @pytest.mark.filterwarnings(
        "ignore:The codec `vlen-utf8`", "ignore:The dtype `StringDType"
    )  # older releases of Zarr
    def test_strings(self, bench):
        zarr.create_array(bench.root / "x.zarr", shape=(2,), dtype=str)
        with pytest.raises(errors.InvalidTensor, match="not real numbers"):
            self.total(bench)

    @pytest.mark.parametrize("name", ["c/0", "zarr.json"])
    @pytest.mark.parametrize("is_linked", [False, True])
    def test_a_pipe_in_place_of_a_file(self, bench, name, is_linked):
        zarr.create_array(bench.root / "x.zarr", data=np.ones(4))
        (path := bench.root / "x.zarr" / name).unlink()
        os.mkfifo(bench.root / "pipe" if is_linked else path)
        if is_linked:
            path.symlink_to(bench.root / "pipe")
        with pytest.raises(errors.InvalidTensor, match="not an ordinary file"):
            self.total(bench)


@pytest.mark.parametrize("length", [0, 300_000])
def test_a_damaged_result_is_not_blamed_on_the_request(bench, length):
    job = bench.submit({"expr": "arange(50000)"})
    bench.work()
    os.truncate(*bench.manager.queue.blobs.folder.iterdir(), length)
    with pytest.raises(errors.Unavailable, match="stored data is damaged"):
        bench.manager.result(job, 0)
