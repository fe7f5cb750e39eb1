"""Replicas on real PostgreSQL and S3."""

import contextlib
import os
import shutil
import signal
from itertools import count
from pathlib import Path

import numpy as np
import psycopg
import pytest

from support import backing
from support.folders import opened
from support.histories import Scalars, Tables, is_linearizable, record
from support.servers import Server, in_process, refusal, wait_for
from tensorops import errors
from tensorops.client import Client
from tensorops.schemas.tensors import Tensor
from tensorops.service.cli import main
from tensorops.service.settings import Settings
from tensorops.service.store.tensors.contents import Stored
from tensorops.service.store.tensors.residents import Resident

pytestmark = [pytest.mark.slow, pytest.mark.servers]

LARGE = np.arange(2**19, dtype=np.int32).reshape(-1, 64)
RELEASED = Path(__file__).parent.parent / "compatibility/0.1.0/data"
numbers = count()


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("services")
    with backing.Postgres(folder / "postgres.log") as postgres, backing.s3(folder) as fs:
        yield postgres, fs


@pytest.fixture
def shared(services):
    """The settings of a new, empty store."""
    postgres, name = services[0], f"store{next(numbers)}"
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return {
        "shared_store": True,
        "database_url": f"{postgres.url.rpartition('/')[0]}/{name}",
        "object_store": f"s3://bucket/{name}",
    }


@pytest.fixture
def replica(shared, tmp_path):
    """Each call starts one in this process, and gives its httpx client and our own."""
    with contextlib.ExitStack() as stack:

        def start(name, **settings):
            http = stack.enter_context(in_process(data_dir=tmp_path / name, **shared | settings))
            return http, stack.enter_context(Client(str(http.base_url), retries=0))

        yield start


def objects(services, shared):
    return services[1].find(f"{shared['object_store']}/files")


@pytest.mark.parametrize("scenario", [Scalars, Tables])
def test_the_history_across_replicas_is_that_of_one_request_at_a_time(services, shared, tmp_path, scenario):
    def kill_a_replica():
        one.kill()
        one.start(until="/healthz")

    def restart_postgres():
        services[0].kill()
        services[0].start()

    with Server(tmp_path / "one", **shared) as one, Server(tmp_path / "two", **shared) as two:
        histories = record(scenario, [one.url, two.url], 50, [kill_a_replica, restart_postgres])
    assert is_linearizable(scenario, histories)


def test_each_replica_sees_the_others_changes_at_once(services, shared, replica):
    (http, one), (_, two) = replica("one"), replica("two")
    for writer, reader, factor in ((one, two, 2), (two, one, 3)):
        writer.put_program("scale", {"inputs": {"w": LARGE[:40] * factor}, "expr": "w[1, 0]"})
        assert (reader.run_program("scale", {})["output"], reader.list_programs()[0]["name"]) == (64 * factor, "scale")
        writer.put_tensor("table", LARGE * factor)
        reader.patch_tensor("table", add=1, rows=[1, 1])
        writer.patch_tensors({"table": {"append": LARGE[:400]}})
        assert reader.get_tensor("table", "1::8192, 0").tolist() == [64 * factor + 2, 64]
    one.put_tensor("empty", np.empty((0, 3)))
    assert two.get_tensor("empty").shape == (0, 3)
    assert (one.swap_tensor("table", 7, idempotency_key="k") == two.swap_tensor("table", 7, idempotency_key="k")).all()
    assert [each["name"] for each in two.list_tensors("ta")] == ["table"]
    assert http.get("/v2/models/scale").is_success
    assert {"name": "scale", "version": "1", "state": "READY"} in http.post("/v2/repository/index").json()
    refusal(http.post("/v1/programs/a%00b/run", json={}), "not_found")
    for name in ("table", "empty"):
        two.delete_tensor(name)
    two.delete_program("scale")
    refusal(http.post("/v1/programs/scale/run", json={}), "not_found")
    wait_for(lambda: len(objects(services, shared)) == 1)  # the reply of the swap


def test_the_quota_is_of_the_whole_store(replica):
    (_, one), (_, two) = (replica(name, max_resident_bytes=LARGE.nbytes + 4096) for name in ("one", "two"))
    one.put_tensor("table", LARGE)
    with pytest.raises(errors.StorageFull):
        two.patch_tensor("table", append=LARGE[:20])
    two.delete_tensor("table")
    one.put_tensor("other", LARGE)


def test_the_cache_is_bounded_and_a_damaged_copy_is_fetched_again(replica, tmp_path):
    (_, one), (_, two) = replica("one"), replica("two", store_cache_bytes=2 * LARGE.nbytes)
    for number in range(5):
        one.put_tensor(f"t{number}", LARGE + number)
    for file in (tmp_path / "one/cache").iterdir():
        with file.open("r+b") as opened:
            opened.write(b"\xff")
    for client in (one, two, two):
        assert [client.get_tensor(f"t{number}")[0, 0] for number in range(5)] == [*range(5)]
    assert len(list((tmp_path / "two/cache").iterdir())) == 2


def test_a_damaged_object_is_never_served(services, shared, replica):
    replica("one")[1].put_tensor("table", LARGE)
    services[1].pipe_file(*objects(services, shared), (LARGE + 1).tobytes())
    assert "damaged" in refusal(replica("two")[0].get("/v1/tensors/table"), "unavailable")


def test_a_job_that_stores_runs_on_another_folders_worker(replica):
    _, one = replica("one", run_jobs=False)
    one.put_tensor("table", LARGE)
    job = one.submit_job([{"op": "negative", "inputs": [{"ref": "table"}], "outputs": [{"store": "negated"}]}])
    replica("two")
    assert one.wait_for_job(job["id"], 60)["state"] == "succeeded"
    assert (one.get_tensor("negated") == -LARGE).all()


@pytest.mark.parametrize("outage", ["stopped", "hung"])
def test_calls_that_need_nothing_stored_go_on_without_the_database(services, shared, replica, outage):
    postgres, (http, client) = services[0], replica("one", deadline=2)
    client.put_tensor("total", 1)
    with psycopg.connect(postgres.url) as connection:
        processes = [postgres.process.pid, *(pid for (pid,) in connection.execute("SELECT pid FROM pg_stat_activity"))]

    def send(number):
        for pid in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    postgres.kill() if outage == "stopped" else send(signal.SIGSTOP)
    try:
        for _ in range(2):
            assert http.get("/v1/tensors/total").status_code in (503, 504)
        assert client.evaluate("sum(x + 1)", x=LARGE) == (LARGE + 1).sum()
        inputs = [{"name": "x", "datatype": "INT32", "shape": [1], "data": [-3]}]
        assert http.post("/v2/models/numpy.abs/infer", json={"inputs": inputs}).json()["outputs"][0]["data"] == [3]
        wait_for(lambda: http.get("/readyz?exclude=jobs").is_success)
        if outage == "stopped":
            assert http.post("/v2/models/abs/infer", json={"inputs": inputs}).is_success
            assert http.post("/v1/ops/abs", json={"inputs": [1]}, headers={"idempotency-key": "k"}).is_success
            assert "database" in refusal(http.get("/readyz"), "unavailable")
            assert (http.get("/metrics").is_success, replica("late")[1].call("abs", -1)) == (True, 1)
    finally:
        postgres.start() if outage == "stopped" else send(signal.SIGCONT)
    assert wait_for(lambda: http.get("/v1/tensors/total").json().get("data")) == 1


def test_behind_a_pooler_in_transaction_mode(services, tmp_path):
    with backing.pgbouncer(services[0], tmp_path / "log") as url:
        settings = {"shared_store": True, "database_url": url, "object_store": str(tmp_path / "objects")}
        with in_process(data_dir=tmp_path / "data", **settings) as http, Client(str(http.base_url)) as client:
            client.put_tensor("table", LARGE)
            for _ in range(8):
                client.patch_tensor("table", add=1, rows=[0])
            assert client.get_tensor("table", "0, 0") == 8


def test_an_upload_that_is_never_committed_is_deleted_and_no_other_object_is(services, shared, tmp_path, monkeypatch):
    services[1].pipe_file(neighbour := f"{shared['object_store']}/files/{'0' * 32}", b"of another store")
    monkeypatch.setattr(Settings, "orphan_age", -1)
    with opened(tmp_path, **shared) as tensors, tensors.storage.blobs.create() as blob:
        blob.write([LARGE.tobytes()])
        tensors.storage.blobs.persist([blob])
        assert len(objects(services, shared)) == 2
        tensors.storage.blobs.tidy()
        assert objects(services, shared) == [neighbour.removeprefix("s3://")]
        late = Resident("late", 1, Tensor.of(LARGE), None, Stored.whole(blob.name, 1, blob.size))
        with pytest.raises(errors.Unavailable, match="it was deleted"):
            tensors.storage.insert("tensors", late.row("default") | {"blob": blob})


def test_a_data_folder_moves_in(shared, replica, tmp_path, capsys):
    def share(folder):
        flags = ["--database-url", shared["database_url"], "--object-store", shared["object_store"]]
        return main(["share", "--data-dir", str(folder), *flags]), "".join(capsys.readouterr())

    def everything(http):
        again = http.post(
            "/v1/ops/add_", json={"inputs": [{"ref": "int32"}, 1]}, headers={"idempotency-key": "recorded"}
        )
        paths = [f"/v1/tensors/{each['name']}?encoding=b64" for each in http.get("/v1/tensors").json()["tensors"]]
        runs = [http.post(f"/v1/programs/{name}/run", json={"inputs": [[1, 2]]}) for name in ("blend", "model", "big")]
        return [reply.raise_for_status().json() for reply in (again, *map(http.get, paths), *runs)]

    folder = shutil.copytree(RELEASED, tmp_path / "data")
    with in_process(data_dir=folder, run_jobs=False) as http, Client(str(http.base_url)) as client:
        client.put_tensor("table", LARGE)
        client.patch_tensor("table", set=-1, rows=[5])
        client.put_program("big", {"inputs": {"x": None, "w": LARGE}, "expr": "x + sum(w)"})
        expected = everything(http)
        assert "stop it first" in share(folder)[1]
    assert "unfinished jobs (1)" in share(folder)[1]
    with in_process(data_dir=folder, run_jobs=False) as http, Client(str(http.base_url)) as client:
        client.cancel_job(client.list_jobs()[0]["id"])
    assert (share(folder)[0], share(folder)[1][:16]) == (0, "Copied 0 tensors")
    http, client = replica("one")
    assert everything(http) == expected
    assert client.put_tensor("deleted", 0)["version"] > 1
    client.patch_tensor("table", set=0, rows=[0])
    assert "other tensors named 'default/table'" in share(folder)[1]
