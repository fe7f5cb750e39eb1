"""Leases, fencing, retries and retention."""

import time
from contextlib import closing

import numpy as np
import pytest

from support.jobs import Bench
from support.servers import wait_for
from tensorops import errors
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.service import extras
from tensorops.service.jobs.items import checking
from tensorops.service.jobs.queue.leases import Outcome
from tensorops.service.jobs.workers import turns
from tensorops.service.jobs.workers.admission import Admission
from tensorops.service.settings import Settings

ADD = {"op": "add", "inputs": [[1], 2]}


def test_a_silent_worker_s_items_are_taken_over_and_its_late_report_is_ignored(tmp_path):
    with closing(Bench(tmp_path, "silent", job_lease=0.05)) as silent, closing(Bench(tmp_path, "other")) as other:
        job, stale = silent.submit(ADD), silent.leases.take()
        assert other.leases.take() is None
        fresh = wait_for(lambda: other.leases.recover() or other.leases.take())
        assert not silent.leases.renew(stale, 0.5)
        assert not silent.leases.finish(stale, [Outcome(0, 5, error=b"wrong")])
        other.worker._serve(fresh)
        assert other.manager.result(job, 0)["outputs"][0]["data"].tolist() == [3]


def test_an_item_that_keeps_stopping_its_worker_fails_alone(bench):
    job = bench.submit(ADD, ADD, ADD)
    while lease := bench.leases.take():
        if any(item["position"] == 1 and item["attempts"] <= bench.settings.job_attempts for item in lease.items):
            bench.leases.recover(own=True)  # as the next worker does when this one has died
        else:
            bench.worker._serve(lease)
    assert bench.manager.jobs.get(job).progress.model_dump() == {"done": 2, "failed": 1, "total": 3, "fraction": 1}
    with pytest.raises(errors.LimitExceeded, match="TENSOROPS_JOB_ATTEMPTS"):
        bench.manager.result(job, 1)


def test_an_attempt_that_dies_after_its_effects_does_not_repeat_or_trip_on_them(bench, monkeypatch):
    job = bench.submit({"expr": "x, x", "inputs": {"x": [1]}, "outputs": [{"store": "kept"}, {"uri": "out.npy"}]})
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patched.setattr(bench.leases, "finish", lambda *_: 1 / 0)
        bench.work()
    bench.leases.recover(own=True)
    bench.work()
    assert bench.manager.result(job, 0)["outputs"][0]["version"] == bench.manager.tensors.get("kept").version == 1
    assert np.load(bench.root / "out.npy").tolist() == [1]


@pytest.mark.parametrize("size", [3, 500_000])
def test_an_output_that_replaces_its_own_input_is_applied_once(bench, monkeypatch, size):
    outputs = [{"uri": "x.npy", "overwrite": True}, {"store": "doubled"}]
    job = bench.submit(
        {
            "expr": "x + 0.5, x * 2, max(x)",
            "inputs": {"x": bench.saved("x.npy", np.ones(size, int))},
            "outputs": outputs,
        }
    )
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patched.setattr(bench.leases, "finish", lambda *_: 1 / 0)
        bench.work()
    bench.leases.recover(own=True)
    bench.work()
    assert bench.manager.result(job, 0)["outputs"][2]["data"] == 1
    assert (np.load(bench.root / "x.npy") == 1.5).all()
    assert (bench.manager.tensors.get("doubled").tensor.array == 2).all()


def test_a_failed_job_of_the_first_release_cannot_be_retried(bench):
    job = bench.submit({"op": "take", "inputs": [[1], [5]]})
    bench.work()
    bench.sql("UPDATE tensorops_jobs SET input_bytes = NULL")
    with pytest.raises(errors.Conflict, match="no longer kept"):
        bench.manager.retry(job)


def test_jobs_take_turns(bench):
    first, second = bench.submit(*[ADD] * 600), bench.submit(ADD)
    assert [bench.leases.take().job for _ in range(3)] == [first, second, first]


def test_quick_large_items_share_a_lease_and_one_that_streams_gets_its_own(bench, monkeypatch):
    monkeypatch.setattr(checking, "_SMALL_WORK", 0)
    monkeypatch.setattr(turns, "_LONGEST", 1e6)
    monkeypatch.setattr(bench.worker, "_cores", Threads(1))  # so that they begin in order
    inputs = [bench.saved(f"{n}.npy", np.full(size, n)) for n, size in enumerate([9, 9, 9, 300_000])]
    job, leased = bench.submit(*({"expr": "sum(x)", "inputs": {"x": x}} for x in inputs)), []
    while lease := bench.leases.take():
        leased.append([item["position"] for item in lease.items])
        bench.worker._serve(lease)
    assert leased == [[0], [1, 2, 3], [3]]
    assert [bench.manager.result(job, n)["outputs"][0]["data"] for n in range(4)] == [0, 9, 18, 900_000]


def test_items_side_by_side_keep_to_one_item_s_memory():
    admission, running, most = Admission(None, 10), [], []

    def run(nbytes):
        with admission.admit(nbytes):
            running.append(nbytes)
            time.sleep(0.001)
            most.append(list(running))
            running.remove(nbytes)

    Threads(4).map(run, [6, 4, 6, 99] * 4)
    assert all(sum(sizes) <= 10 or sizes == [99] for sizes in most)


def test_a_job_that_stores_waits_for_a_worker_of_its_own_folder(tmp_path):
    url = f"sqlite:///{tmp_path}/shared.db"
    with (
        closing(Bench(tmp_path, database_url=url)) as here,
        closing(Bench(tmp_path, database_url=url, data_dir=tmp_path / "b")) as there,
    ):
        large = here.submit({"expr": "arange(100000)"})
        here.submit({**ADD, "outputs": [{"store": "kept"}]})
        there.work()
        assert here.manager.result(large, 0)["outputs"][0]["data"][-1] == 99999
        assert here.leases.take() is not None


def test_retention_by_age(bench, tmp_path):
    finished = bench.submit({"expr": "arange(100000)"})
    bench.work()
    waiting = bench.submit(ADD)
    assert bench.kept() == {finished, waiting}
    bench.settings.job_retention = 1e-6
    assert bench.kept() == {waiting}
    assert not list((tmp_path / "data/jobs/files").iterdir())


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr(extras.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(errors.Unavailable, match=r"pip install .*\[postgres,s3,dask\]"):
        extras.require_extras(Settings(database_url="postgresql://db", allow_root=["s3://b"], dask_scheduler="tcp://s"))
