"""PostgreSQL, S3 and Dask as operators set them up, rightly and wrongly."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from support import backing
from support.jobs import Bench
from support.servers import Process, free_port, in_process, refusal, wait_for
from support.tensors import npy_bytes
from tensorops import errors
from tensorops.service.jobs.streaming import cluster

pytestmark = [pytest.mark.slow, pytest.mark.servers]

ADD = {"op": "add", "inputs": [[1], 2]}


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with backing.Postgres(tmp_path_factory.mktemp("postgres") / "log") as running:
        yield running


def test_a_user_who_may_not_create_tables(tmp_path, postgres):
    postgres.query("CREATE DATABASE closed", "CREATE USER guest")
    with in_process(data_dir=tmp_path, database_url=f"postgresql://guest@127.0.0.1:{postgres.port}/closed") as http:
        assert "needs CREATE" in refusal(http.post("/v1/jobs", json={"items": [ADD]}), "unavailable")


@pytest.mark.parametrize("has_tables", [False, True])
def test_a_read_only_database(tmp_path, postgres, has_tables):
    name = f"frozen_{has_tables}".lower()
    url = f"postgresql://test@127.0.0.1:{postgres.port}/{name}"
    postgres.query(f"CREATE DATABASE {name}")
    if has_tables:
        Bench(tmp_path, database_url=url).close()
    postgres.query(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with in_process(data_dir=tmp_path / "data", database_url=url) as http:
        assert "read-only" in refusal(http.post("/v1/jobs", json={"items": [ADD]}), "unavailable")
        postgres.query(f"ALTER DATABASE {name} SET default_transaction_read_only = off")
        wait_for(lambda: http.get("/v1/jobs").is_success and http.post("/v1/jobs", json={"items": [ADD]}).is_success)


def test_a_database_whose_default_is_repeatable_read(tmp_path, postgres):
    postgres.query(
        "CREATE DATABASE strict", "ALTER DATABASE strict SET default_transaction_isolation = 'repeatable read'"
    )
    url = backing.with_database(postgres.url, "strict")
    with closing(Bench(tmp_path, database_url=url)) as bench, ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            assert {job.state for job in pool.map(bench.manager.cancel, [bench.submit(ADD)] * 4)} == {"cancelled"}


def test_a_version_is_copied_once_for_the_workers_of_other_folders(tmp_path, postgres):
    postgres.query("CREATE DATABASE copies")
    shared = {"database_url": backing.with_database(postgres.url, "copies"), "object_store": str(tmp_path / "objects")}
    with (
        closing(Bench(tmp_path, max_resident_bytes=5_000_000, **shared)) as here,
        closing(Bench(tmp_path, data_dir=tmp_path / "there", **shared)) as there,
    ):

        def store(value):
            here.run({"expr": f"full(250000, {value})", "outputs": [{"store": "t"}]})

        store(1)
        here.put_program("total", {"expr": "sum(x)"})
        item = {"program": "total", "inputs": [{"ref": "t"}]}
        jobs = [here.submit(item) for _ in range(5)]
        assert len(list((tmp_path / "objects/files").iterdir())) == 1
        there.work()
        assert [here.manager.result(job, 0)["outputs"][0]["data"] for job in jobs] == [250000] * 5
        assert not list((tmp_path / "objects/files").iterdir())
        here.manager.queue.quota = 2_500_000
        with pytest.raises(errors.StorageFull):
            here.submit(item)
        assert not here.manager._in_store.jobs()


def test_one_replica_gathers_the_rows_that_another_computed(tmp_path, postgres):
    import pyarrow.parquet as pq

    postgres.query("CREATE DATABASE gathered")
    url = backing.with_database(postgres.url, "gathered")
    with (
        closing(Bench(tmp_path, "here", database_url=url)) as here,
        closing(Bench(tmp_path, "there", database_url=url, data_dir=tmp_path / "there")) as there,
    ):
        here.saved("a.npy", 1)
        (here.root / "b.npy").write_bytes(b"junk")
        job = here.submit({"expr": "-x", "each": {"x": "*.npy"}, "outputs": [{"uri": "all.parquet"}]})
        here.worker._serve(here.leases.take())
        assert there.finish(job).state == "failed"
        here.saved("b.npy", 2)
        there.manager.retry(job)
        assert here.finish(job).state == "succeeded"
        assert pq.read_table(here.root / "all.parquet")["output"].to_pylist() == [-1, -2]


def test_a_url_with_two_hosts(tmp_path, postgres):
    url = f"postgresql://test@127.0.0.1:{free_port()},127.0.0.1:{postgres.port}/postgres"
    with closing(Bench(tmp_path, database_url=url)) as bench:
        assert bench.run(ADD)[0]["data"].tolist() == [3]


def test_pgbouncer_in_transaction_mode(tmp_path, postgres):
    with (
        backing.pgbouncer(postgres, tmp_path / "log") as pooler,
        closing(Bench(tmp_path, "one", database_url=pooler.url)) as one,
        closing(Bench(tmp_path, "two", database_url=pooler.url, data_dir=tmp_path / "two")) as two,
    ):
        for bench in [one, two] * 10:
            assert bench.run(ADD)[0]["data"].tolist() == [3]
        one.manager.delete(job := one.submit(ADD))
        failed = one.finish(one.submit({"op": "take", "inputs": [[1], [5]]}))
        assert two.manager.retry(failed.id).state == "queued"
        two.worker._serve(two.leases.take(beside=job))
        assert "out of range" in failed.reason == one.state(failed.id).reason
        assert two.manager.cancel(two.submit(ADD)).state == "cancelled"
        two.manager.sweep()
        assert job not in one.kept()


def test_fetched_results_give_way_in_postgresql(tmp_path, postgres):
    postgres.query("CREATE DATABASE tight")
    with closing(
        Bench(tmp_path, database_url=postgres.url.replace("/postgres", "/tight"), job_retention_bytes=1)
    ) as bench:
        job = bench.finish(bench.submit(ADD, {"op": "take", "inputs": [[1], [5]]})).id
        bench.fetch(job, state="failed")
        bench.manager.retry(job)
        bench.finish(job)
        bench.fetch(job, limit=1)
        with pytest.raises(errors.StorageFull):
            bench.submit(ADD)
        assert bench.kept() == {job}
        bench.fetch(job)
        assert {bench.submit(ADD)} == bench.kept()


def test_no_job_reaches_an_object_store_in_s3(tmp_path):
    with (
        backing.s3(tmp_path) as fs,
        closing(Bench(tmp_path, object_store="s3://bucket/ours.zarr/c/", allow_root=["s3://bucket"])) as bench,
    ):
        for key in ("ours.zarr/c/x.npy", "ours.zarr/c2/x.npy"):
            fs.pipe(f"bucket/{key}", npy_bytes(np.ones(1)))
        for item in (
            {"expr": "x", "inputs": {"x": {"uri": "ours.zarr/c/x.npy"}}},
            {"expr": "x", "each": {"x": "s3://bucket/ours.zarr/c/*"}},
            {"expr": "1", "outputs": [{"uri": "ours.zarr/c/new.npy"}]},
            {"expr": "1", "outputs": [{"uri": "ours.zarr", "overwrite": True}]},
        ):
            with pytest.raises(errors.Forbidden, match="own storage"):
                bench.submit(item)
        for pattern in ("*/**", "*/*/*.npy"):
            entries, _ = bench.manager.results(bench.submit({"expr": "x", "each": {"x": pattern}}), 0, 9)
            assert [entry["file"] for entry in entries] == ["ours.zarr/c2/x.npy"]


def test_a_result_of_over_half_a_gigabyte_in_the_database(tmp_path, postgres):
    with closing(Bench(tmp_path, database_url=postgres.url)) as bench:
        data = bench.run({"expr": "full([560000000], 7, uint8)"})[0]["data"]
        assert (data.size, data.min(), data.max()) == (560_000_000, 7, 7)


def test_s3_credentials_that_reach_only_the_store_s_prefix(tmp_path, monkeypatch):
    with backing.s3(tmp_path):
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "limited")
        with closing(Bench(tmp_path, object_store="s3://bucket/jobs")) as bench:
            with pytest.raises(PermissionError):
                bench.manager.work.fs.ls("bucket")
            bench.manager.queue.require_reachable()
            assert bench.run({"expr": "arange(100000)"})[0]["data"][-1] == 99999
        with closing(Bench(tmp_path, object_store="s3://bucket/other")) as bench, pytest.raises(errors.Unavailable):
            bench.manager.queue.require_reachable()


@pytest.mark.parametrize(
    ("lacking", "state", "said"),
    [
        (None, "running", "the Dask scheduler has no workers"),
        ("worker", "failed", "cannot import tensorops"),
        ("scheduler", "failed", "the Dask scheduler cannot import tensorops"),
    ],
)
def test_a_dask_cluster_that_cannot_work(tmp_path, monkeypatch, caplog, lacking, state, said):
    monkeypatch.setattr(cluster, "_TIMEOUT", 2)
    port = free_port()
    address, quiet = (
        f"tcp://127.0.0.1:{port}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    with ExitStack() as stack:

        def start(role, *flags, until):
            hide = "import sys; sys.modules['tensorops'] = None; " * (role == lacking)
            command = [
                sys.executable,
                "-P",
                "-c",
                f"{hide}from dask.__main__ import main; main()",
                role,
                *flags,
                *quiet,
            ]
            process = stack.enter_context(Process(command, tmp_path / f"{role}.log", cwd=tmp_path))
            wait_for(lambda: until in process.log.read_text())

        start("scheduler", "--port", port, until="Scheduler at")
        if lacking:
            start("worker", address, "--no-nanny", "--local-directory", tmp_path, until="Registered to")
        bench = stack.enter_context(closing(Bench(tmp_path, dask_scheduler=address)))
        job = bench.submit({"op": "sum", "inputs": [bench.saved("x.npy", np.ones(200_000))]})
        assert bench.run(ADD)[0]["data"].tolist() == [3]
        seen = bench.manager.jobs.get(job)
        assert seen.state == state
        assert said in seen.reason
        assert said in caplog.text
