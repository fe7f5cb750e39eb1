"""Whatever is killed in the middle of a job, it ends with the bytes of an undisturbed run."""

import io
import json
import os
import signal
from contextlib import ExitStack, closing

import numpy as np
import pytest

from support import backing
from support.jobs import RASTER, Bench, slow_input, slow_item, wait_until_under_way
from support.servers import Process, Server, tensorops_command, variables, wait_for
from support.tensors import assert_same_bits, npy_bytes
from tensorops import errors, ops
from tensorops.client import Client

pytestmark = pytest.mark.slow

CHUNKED = {"job_memory_bytes": 2**24, "job_lease": 2}
SMALL = [{"op": "add", "inputs": [[number], 1]} for number in range(600)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A root with the slow item's input, and the two outputs that an undisturbed run of it gives."""
    root = tmp_path_factory.mktemp("root")
    x, expected = slow_input()
    np.save(root / "x.npy", x)
    with Server(root / "server", "--allow-root", root, **CHUNKED) as server, Client(server.url) as client:
        job = client.submit_job([slow_item("x.npy", "calm.npy")])["id"]
        assert client.wait_for_job(job, 120)["state"] == "succeeded"
        assert_same_bits(np.load(root / "calm.npy"), expected)
        return root, expected, client.get_job_result(job, 0)["output_1"]


def assert_undisturbed(client, job, written, data):
    ended = client.wait_for_job(job, 180)
    first, *rest = client.list_job_results(job)
    assert ended["state"] == "succeeded", first
    assert_same_bits(np.load(written()), data[1])
    assert_same_bits(first["output_1"], data[2])
    assert [result["output"].item() for result in rest] == list(range(1, len(rest) + 1))


def test_killing_the_worker_and_then_the_server(tmp_path, data):
    root = data[0]
    with Server(tmp_path, "--allow-root", root, **CHUNKED) as server, Client(server.url) as client:
        job = client.submit_job([slow_item("x.npy", "killed.npy"), *SMALL])["id"]
        reached = wait_until_under_way(client, job, 0.05 / 601)
        entries = map(json.loads, server.log.read_text().splitlines())
        os.kill(next(entry["pid"] for entry in entries if entry["message"] == "running jobs"), signal.SIGKILL)
        wait_for(lambda: server.log.read_text().count("running jobs") == 2)
        wait_until_under_way(client, job, reached + 0.1 / 601)
        server.process.kill()  # The server alone: its worker must notice and go too.
        server.process.wait()
        server.http.close()
        assert not (root / "killed.npy").exists()
        server.start()
        assert_undisturbed(client, job, lambda: root / "killed.npy", data)


def small_files(root, rng):
    for number in range(1000):
        np.save(root / f"{number}.npy", rng.random((64, 64), np.float32))
    return {"program": "square", "each": {"x": "*.npy"}}, ["{stem}.npy"]


def median(root, rng):
    np.save(root / "stack.npy", rng.integers(0, 65536, (20, 600, 1000), np.uint16))
    return {"expr": RASTER.replace("nanmean", "nanmedian"), "inputs": {"stack": {"uri": "stack.npy"}}}, ["median.npy"]


def search(root, rng):
    np.save(root / "table.npy", rng.random((400_000, 32), np.float32))
    inputs = {"table": {"uri": "table.npy"}, "query": rng.random(32)}
    return {"expr": "top_k(sin(table) @ query, k=10)", "inputs": inputs}, ["values.npy", "indices.npy"]


def test_killing_the_server_gives_the_same_bytes(tmp_path):
    (root := tmp_path / "root").mkdir()
    with Server(tmp_path, "--allow-root", root, **CHUNKED) as server, Client(server.url) as client:
        client.put_program("square", {"expr": "x @ x"})

        def submit(item, names, folder):
            return client.submit_job([{**item, "outputs": [{"uri": f"{folder}/{name}"} for name in names]}])["id"]

        for case in (small_files, median, search):
            work, killed, calm = case(root, np.random.default_rng(0)), *(root / case.__name__ / n for n in "ab")
            wait_until_under_way(client, job := submit(*work, killed))
            server.kill()
            server.start()
            assert [client.wait_for_job(each, 120)["state"] for each in (job, submit(*work, calm))] == ["succeeded"] * 2
            written, expected = ({path.name: path.read_bytes() for path in out.iterdir()} for out in (killed, calm))
            assert written == expected != {}, case.__name__


@pytest.fixture(scope="module")
def s3(tmp_path_factory, data):
    with backing.s3(tmp_path_factory.mktemp("s3")) as fs:
        fs.put_file(str(data[0] / "x.npy"), "bucket/in/x.npy")
        yield fs


@pytest.mark.servers
def test_replicas_share_postgresql_and_s3_through_a_dead_worker_and_a_restart(tmp_path, data, s3):
    with ExitStack() as stack:
        postgres = stack.enter_context(backing.Postgres(tmp_path / "postgres.log"))
        shared = {
            "database_url": postgres.url,
            "object_store": "s3://bucket/jobs",
            "allow_root": "s3://bucket/in",
            **CHUNKED,
        }
        first, second = (stack.enter_context(Server(tmp_path / name, run_jobs=False, **shared)) for name in "ab")
        submitter, reader = (stack.enter_context(Client(server.url)) for server in (first, second))
        command = tensorops_command("worker", "--data-dir", tmp_path / "workers")
        doomed = stack.enter_context(Process(command, tmp_path / "doomed.log", variables(shared)))

        job = submitter.submit_job([slow_item("x.npy", "s3://bucket/in/out.npy"), *SMALL])["id"]
        reached = wait_until_under_way(reader, job, 0.05 / 601)
        doomed.kill()
        first.kill()
        for name in ("one", "two"):
            stack.enter_context(Process(command, tmp_path / f"{name}.log", variables(shared)))
        wait_until_under_way(reader, job, reached + 0.1 / 601)
        postgres.kill()
        assert second.http.get("/readyz").status_code == second.http.get(f"/v1/jobs/{job}").status_code == 503
        assert reader.call("add", 1, 2) == 3
        postgres.start()
        assert_undisturbed(reader, job, lambda: io.BytesIO(s3.cat_file("bucket/in/out.npy")), data)
        reader.delete_job(job)
        assert not s3.du("bucket/jobs")


@pytest.mark.servers
def test_killing_a_dask_worker(tmp_path, data):
    root = data[0]
    with (
        backing.dask_cluster(tmp_path) as (address, workers),
        Server(tmp_path, "--allow-root", root, "--dask-scheduler", address, **CHUNKED) as server,
        Client(server.url) as client,
    ):
        job = client.submit_job([slow_item("x.npy", "dask.npy")])["id"]
        wait_until_under_way(client, job)
        workers[0].kill()
        assert_undisturbed(client, job, lambda: root / "dask.npy", data)
        assert "Receive client connection" in (tmp_path / "scheduler.log").read_text()


@pytest.mark.servers
def test_npy_and_zarr_in_s3(tmp_path, s3):
    stack = np.random.default_rng(0).integers(0, 65536, (6, 300, 400), np.uint16)
    s3.pipe_file("bucket/in/stack.npy", npy_bytes(np.asfortranarray(stack.astype(">u2"))))
    with (
        Server(tmp_path, "--allow-root", "s3://bucket/in", job_memory_bytes=2**22) as server,
        Client(server.url) as client,
    ):

        def run(expr, uri, *outputs):
            job = client.submit_job([{"expr": expr, "inputs": {"stack": {"uri": uri}}, "outputs": outputs}])["id"]
            client.wait_for_job(job, 120)
            return client.get_job_result(job, 0)["output"]

        run("stack[:2] * 0", "stack.npy", {"uri": "s3://bucket/in/copy.zarr"})
        with pytest.raises(errors.Conflict):
            run("stack", "stack.npy", {"uri": "copy.zarr"})
        run("stack", "stack.npy", {"uri": "copy.zarr", "overwrite": True})
        assert_same_bits(run(RASTER, "s3://bucket/in/copy.zarr"), ops.evaluate(RASTER, stack=stack))
        for outside in ("s3://bucket/inner/x.npy", "s3://bucket/in/../jobs/x.npy", "../x.npy", "s3://other/in/x.npy"):
            with pytest.raises(errors.Forbidden):
                run("stack", outside)
        with pytest.raises(errors.NotFound):
            run("stack", "nothing.npy")


@pytest.mark.servers
def test_gathering_parquet_files_in_s3(tmp_path, s3):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def put(name, rows):
        pq.write_table(pa.table({"a": np.arange(rows), "b": np.ones(rows, np.int8)}), file := io.BytesIO())
        s3.pipe(f"bucket/tables/in/{name}.parquet", file.getvalue())

    def gathered():
        return pq.read_table(pa.BufferReader(s3.cat("bucket/tables/all.parquet")))["output"].to_pylist()

    put("large", 20_000)
    s3.pipe("bucket/tables/in/small.parquet", b"PAR1 and no more")
    each = {"x": {"uri": "in/*.parquet", "array": ["b", "a"]}}
    with closing(Bench(tmp_path, allow_root=["s3://bucket/tables"])) as bench:
        job = bench.submit({"expr": "max(x, axis=0)", "each": each, "outputs": [{"uri": "all.parquet"}]})
        assert (bench.finish(job).state, gathered()) == ("failed", [[1, 19_999]])
        put("small", 3)
        bench.manager.retry(job)
        assert (bench.finish(job).state, gathered()) == ("succeeded", [[1, 19_999], [1, 2]])


@pytest.mark.servers
def test_a_replica_that_comes_back_with_an_empty_folder(tmp_path):
    with backing.Postgres(tmp_path / "postgres.log") as postgres:
        shared = {"database_url": postgres.url, "job_lease": 0.5}
        with Server(tmp_path / "before", run_jobs=False, **shared) as server, Client(server.url) as client:
            client.put_tensor("t", [1])
            items = [{**SMALL[0], "outputs": [{"store": "kept"}]}, {"op": "abs", "inputs": [{"ref": "t"}]}, SMALL[1]]
            job = client.submit_job(items)["id"]
        with Server(tmp_path / "after", **shared) as server, Client(server.url) as client:
            ended = client.wait_for_job(job, 120)
            assert (ended["state"], ended["progress"]["done"]) == ("failed", 1)
            assert "the data folder that accepted the job" in ended["reason"]
            assert not client.list_tensors()
