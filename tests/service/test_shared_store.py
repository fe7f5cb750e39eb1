"""Replicas on real PostgreSQL and S3."""

import contextlib
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from support import backing, chaos
from support.changes import apply, patching, putting
from support.folders import opened
from support.histories import Scalars, Tables
from support.servers import Server, in_process, refusal, wait_for
from support.tensors import npy_bytes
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
        for _ in range(2):  # A new SeaweedFS holds up its second write until it is 15 s old.
            fs.pipe("bucket/first", b"object")
        yield postgres, fs


@pytest.fixture
def shared(services):
    """The settings of a new, empty store."""
    postgres, name = services[0], f"store{next(numbers)}"
    return chaos.new_store(postgres, name)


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


@pytest.mark.parametrize(("scenario", "seed"), [(Scalars, 0), (Tables, 1)])
def test_under_pauses_kills_and_restarts(services, shared, tmp_path, scenario, seed):
    """Between them, the two runs have every kind of upset."""
    upsets = chaos.schedule(0)[seed::2]
    chaos.run(*services, shared, tmp_path, scenario, upsets)


STOPPING_IN_A_COMMIT = """
import pathlib, signal
from tensorops.service.store.tensors.changes import _Group

def set_committing(group, is_committing, real=_Group.set_committing):
    if is_committing and "stuck" in group.versions and (mark := pathlib.Path(__file__).with_name("mark")).exists():
        mark.unlink()
        signal.raise_signal(signal.SIGSTOP)  # After os.kill, this thread would run on for a moment, and might commit.
    real(group, is_committing)

_Group.set_committing = set_committing
"""


def test_a_replica_that_stops_in_a_commit_holds_only_its_name_and_not_for_long(services, shared, replica, tmp_path):
    def add(http, name, key):
        return http.post("/v1/ops/add_", json={"inputs": [{"ref": name}, 1]}, headers={"idempotency-key": key})

    (tmp_path / "sitecustomize.py").write_text(STOPPING_IN_A_COMMIT)
    with backing.pgbouncer(services[0], tmp_path / "log", 4) as pooler, ThreadPoolExecutor(1) as pool:
        pooled = {"database_url": backing.with_database(pooler.url, shared["database_url"].rpartition("/")[2])}
        (http, client), stopping = replica("two", deadline=2, **pooled), Server(tmp_path / "one", **shared | pooled)
        stopping.env["PYTHONPATH"] = str(tmp_path)
        with stopping:
            client.put_tensor("stuck", 0)
            (tmp_path / "mark").touch()
            late = pool.submit(add, stopping.http, "stuck", "first")
            wait_for(lambda: not (tmp_path / "mark").exists())
            client.put_tensor("other", LARGE)
            assert (add(http, "other", "other").status_code, client.get_tensor("stuck")) == (200, 0)
            assert "another change" in refusal(add(http, "stuck", "second"), "unavailable")
            wait_for(lambda: add(http, "stuck", "second").is_success, 15)
            stopping.process.send_signal(signal.SIGCONT)
            refusal(late.result(), "unavailable")
            assert add(stopping.http, "stuck", "first").json()["outputs"][0]["version"] == 3
            assert client.get_tensor("stuck") == 2


def test_a_hung_object_store_holds_up_only_what_needs_it(services, shared, replica):
    def write_large(number):
        if number % 2:
            return http.put(
                f"/v1/tensors/t{number}", content=npy_bytes(LARGE), headers={"content-type": "application/x-npy"}
            )
        return http.post("/v1/run", json={"expr": "arange(100000)", "outputs": [{"store": f"t{number}"}]})

    http, client = replica("one", deadline=2)
    client.put_tensor("small", 0)
    wait_for(lambda: http.get("/readyz").is_success)
    with services[1].server.paused(), ThreadPoolExecutor(13) as pool:
        writes, ready = [pool.submit(write_large, number) for number in range(12)], pool.submit(http.get, "/readyz")
        while not all(write.done() for write in writes):
            client.call("add_", {"ref": "small"}, 1)
        for reply in (*writes, ready):
            assert "waiting for the object store" in refusal(reply.result(), "unavailable")
    database = shared["database_url"].rpartition("/")[2]
    wait_for(lambda: not services[0].query("SELECT 1 FROM tensorops_garbage WHERE deletions > 1", database=database))
    assert ([each["name"] for each in client.list_tensors()], objects(services, shared)) == (["small"], [])


def test_what_the_quota_refuses_is_never_uploaded(services, shared, replica):
    http, client = replica("one", max_resident_bytes=2**19)
    for refused in (
        lambda: client.put_tensor("t", LARGE),
        lambda: client.put_program("p", {"inputs": {"w": LARGE}, "expr": "w"}),
        lambda: client.submit_job([{"op": "abs", "inputs": [LARGE]}]),
    ):
        with pytest.raises(errors.StorageFull):
            refused()
    refusal(http.post("/v1/run", json={"expr": "arange(100000)", "outputs": [{"store": "t"}]}), "storage_full")
    assert not objects(services, shared)


def test_replicas_that_write_at_once_stay_within_the_quota(replica):
    def put(number):
        return replicas[number % 2].put(f"/v1/tensors/t{number}", json=[0] * 500).status_code

    replicas = [replica(name, max_resident_bytes=25_000)[0] for name in ("one", "two")]
    with ThreadPoolExecutor(16) as pool:
        assert Counter(pool.map(put, range(32))) == {200: 5, 507: 27}


def test_a_database_in_sql_ascii(services, replica):
    services[0].query("CREATE DATABASE ascii ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    _, client = replica("one", database_url=backing.with_database(services[0].url, "ascii"), run_jobs=False)
    client.put_tensor("t", [1, 2])
    assert client.evaluate("sum(t)", t={"ref": "t"}) == 3
    assert client.get_job(client.submit_job([{"expr": "1"}], name="März")["id"])["name"] == "März"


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


def test_a_new_tensor_that_grows_within_its_commit_is_stored_at_its_own_size(services, shared, tmp_path):
    """The commit is also the database's first use, so its tables are made while a name is claimed."""
    with opened(tmp_path / "one", **shared) as one, opened(tmp_path / "two", **shared) as two:
        apply(one, putting(LARGE), patching(append=[7] * 64), patching(add=1, rows=[len(LARGE)]))
        assert np.array_equal(two.get("t").tensor.values, [*LARGE, [8] * 64])
    assert [*map(services[1].size, objects(services, shared))] == [LARGE.nbytes]


def test_an_object_with_zeros_after_its_end_is_read_whole(services, shared, replica):
    replica("one")[1].put_tensor("table", LARGE)
    services[1].pipe_file(*objects(services, shared), LARGE.tobytes() + bytes(2**17))
    assert np.array_equal(replica("two")[1].get_tensor("table"), LARGE)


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
    ending = contextlib.ExitStack()
    if outage == "stopped":
        postgres.kill()
        ending.callback(postgres.start)
    else:
        ending.enter_context(postgres.paused())
    with ending:
        for reply in (http.get("/v1/tensors/total"), http.put("/v1/tensors/total", json=2), http.get("/v1/jobs")):
            assert "database" in refusal(reply, "unavailable")
        assert ("database" in refusal(http.get("/readyz"), "unavailable"), http.get("/metrics").is_success) == (
            True,
            True,
        )
        assert client.evaluate("sum(x + 1)", x=LARGE) == (LARGE + 1).sum()
        inputs = [{"name": "x", "datatype": "INT32", "shape": [1], "data": [-3]}]
        assert http.post("/v2/models/numpy.abs/infer", json={"inputs": inputs}).json()["outputs"][0]["data"] == [3]
        wait_for(lambda: http.get("/readyz?exclude=jobs").is_success)
        if outage == "stopped":
            assert http.post("/v2/models/abs/infer", json={"inputs": inputs}).is_success
            assert http.post("/v1/ops/abs", json={"inputs": [1]}, headers={"idempotency-key": "k"}).is_success
            assert replica("late")[1].call("abs", -1) == 1
    assert wait_for(lambda: http.get("/v1/tensors/total").json().get("data")) == 1


def test_behind_a_pooler_in_transaction_mode(services, tmp_path):
    with backing.pgbouncer(services[0], tmp_path / "log") as pooler:
        settings = {"shared_store": True, "database_url": pooler.url, "object_store": str(tmp_path / "objects")}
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
        for _ in range(2):
            client.put_program("big", {"expr": "-x"}, activate=False)
        client.delete_program("big@3")
        versions = client.list_versions("big")
        expected = everything(http)
        assert "stop it first" in share(folder)[1]
    assert "unfinished jobs (1)" in share(folder)[1]
    with in_process(data_dir=folder, run_jobs=False) as http, Client(str(http.base_url)) as client:
        client.cancel_job(client.list_jobs()[0]["id"])
    assert (share(folder)[0], share(folder)[1][:16]) == (0, "Copied 0 tensors")
    http, client = replica("one")
    assert everything(http) == expected
    assert client.list_versions("big") == versions
    assert client.put_tensor("deleted", 0)["version"] > 1
    client.patch_tensor("table", set=0, rows=[0])
    assert "other tensors named 'default/table'" in share(folder)[1]
    assert client.put_program("big", {"expr": "x"})["version"] == 4
    assert "other programs named 'default/big'" in share(folder)[1]
