"""The data folder when it is full, damaged or of no use to this machine."""

import os
import sqlite3
import subprocess
from contextlib import closing

import msgpack
import numpy as np
import pytest

from support.folders import opened
from support.servers import MSGPACK, in_process, refusal, tensorops_command, wait_for
from support.tensors import npy_bytes, wire
from tensorops import errors
from tensorops.service.store.folder.backup import remove_leftovers

NPY = {"content-type": "application/x-npy"}


def put_program(http, name, nbytes):
    definition = {"expr": "sum(w)", "inputs": {"w": wire(np.ones(nbytes, np.uint8))}}
    return http.put(f"/v1/programs/{name}", content=msgpack.packb(definition), headers=MSGPACK)


def database_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("store.db*"))


def change_database(folder, script):
    with closing(sqlite3.connect(folder / "store.db")) as connection:
        connection.executescript(script)


def test_programs_and_tensors_share_the_quota(tmp_path):
    with in_process(data_dir=tmp_path, max_resident_bytes=2**20) as http:
        assert "TENSOROPS_MAX_RESIDENT_BYTES" in refusal(put_program(http, "p", 2**21), "storage_full")
        refusal(http.get("/v1/programs/p"), "not_found")
        assert [put_program(http, name, 700_000).status_code for name in "ppq"] == [200, 200, 507]
        tensor = np.ones(700_000, np.uint8)
        refusal(http.put("/v1/tensors/t", content=npy_bytes(tensor), headers=NPY), "storage_full")
        refusal(http.put("/v1/tensors/t", content=msgpack.packb(wire(tensor)), headers=MSGPACK), "storage_full")
        http.delete("/v1/programs/p")
        assert http.put("/v1/tensors/t", content=npy_bytes(tensor), headers=NPY).is_success
        refusal(put_program(http, "p", 700_000), "storage_full")


@pytest.mark.parametrize("auto_vacuum", ["INCREMENTAL", "NONE"], ids=["new folder", "earlier folder"])
def test_a_deleted_program_s_space_is_freed(tmp_path, auto_vacuum):
    with opened(tmp_path):
        pass
    change_database(tmp_path, f"PRAGMA auto_vacuum = {auto_vacuum}; VACUUM")
    with in_process(data_dir=tmp_path, sync=False) as http:
        for name, nbytes in (("a", 2**22), ("b", 2**22), ("kept", 5000)):
            assert put_program(http, name, nbytes).is_success
        for name in "ab":
            http.delete(f"/v1/programs/{name}")
        assert database_bytes(tmp_path) < 2**20
        assert http.post("/v1/programs/kept/run", json={}).json()["outputs"][0]["data"] == 5000


@pytest.mark.parametrize("table", ["tensors", "programs", "replies", "totals"])
@pytest.mark.slow
def test_damaged_pages_make_the_service_unready_and_lose_no_file(tmp_path, table, caplog):
    def use(http, size=1):
        return [
            http.put("/v1/tensors/t", json=[1], headers={"idempotency-key": "k"}),
            http.get("/v1/tensors/t"),
            http.put("/v1/programs/p", json={"expr": "x"}),
            http.post("/v1/programs/p/run", json={"inputs": [1]}),
            http.put("/v1/tensors/u", json=[1] * size),
        ]

    with in_process(data_dir=tmp_path, sync=False) as http:
        assert all(reply.is_success for reply in use(http))
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        find = "SELECT (rootpage - 1) * page_size, page_size FROM sqlite_master, pragma_page_size WHERE name = ?"
        offset, size = connection.execute(find, [f"tensorops_{table}"]).fetchone()
    with (tmp_path / "store.db").open("r+b") as file:
        os.pwrite(file.fileno(), b"\xa5" * size, offset)

    with in_process(data_dir=tmp_path, sync=False) as http:
        wait_for(lambda: "store.db is damaged" in http.get("/readyz").text)
        refused = [reply for reply in use(http, 999) if not reply.is_success]
        assert refused
        assert all("damaged" in refusal(reply, "unavailable") for reply in refused)
        assert http.post("/v1/ops/add", json={"inputs": [1, 2]}).is_success
        assert http.get("/metrics").is_success
        wait_for(lambda: "upkeep failed" in caplog.text)
    assert len(list((tmp_path / "files").iterdir())) == 2
    assert "Traceback" not in caplog.text


def test_rows_that_make_no_sense_are_damage_too(tmp_path):
    with in_process(data_dir=tmp_path, sync=False) as http:
        http.put("/v1/tensors/t", json=[1])
        http.put("/v1/programs/p?activate=false", json={"expr": "x"})  # so that it is not loaded yet
        change_database(
            tmp_path,
            "UPDATE tensorops_tensors SET shape = '[1'; UPDATE tensorops_programs SET entry = '', body = x'c1'",
        )
        for path in ("/v1/tensors/t", "/v1/tensors", "/v1/programs/p@1", "/v1/programs"):
            assert "damaged" in refusal(http.get(path), "unavailable")
        assert "damaged" in refusal(http.post("/v1/programs/p@1/run", json={"inputs": [1]}), "unavailable")
        assert http.put("/v1/tensors/t", json=[2]).is_success
        assert http.delete("/v1/programs/p").is_success


@pytest.mark.slow
def test_a_damaged_header_ends_the_start_with_one_line(tmp_path):
    (tmp_path / "store.db").write_bytes(b"\xa5" * 8192)
    command = tensorops_command("serve", "--port", 0, "--data-dir", tmp_path)
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, "store.db is damaged" in line) == (3, True)


@pytest.mark.parametrize("length", [0, 4096, 2**19])
def test_a_mapped_file_that_is_cut_short_is_never_touched(server, length):
    files = server.data_dir / "files"
    before = set(files.iterdir())
    server.http.put("/v1/tensors/cut", content=npy_bytes(np.ones(2**20, np.uint8)), headers=NPY)
    (file,) = set(files.iterdir()) - before
    assert server.http.post("/v1/ops/sum", json={"inputs": [{"ref": "cut"}]}).is_success
    os.truncate(file, length)
    assert "damaged" in refusal(server.http.post("/v1/ops/sum", json={"inputs": [{"ref": "cut"}]}), "unavailable")
    assert server.http.delete("/v1/tensors/cut").is_success


def test_what_was_in_a_folder_before_is_never_swept(tmp_path):
    for name in ("files", "backup"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine").touch()
    for _ in range(2):
        with pytest.raises(errors.Unavailable, match="files/ is not empty"), opened(tmp_path):
            pass
    (tmp_path / "files/mine").unlink()
    with opened(tmp_path) as tensors:
        tensors.storage.blobs.sweep()
        remove_leftovers(tmp_path)
    assert (tmp_path / "backup/mine").exists()


def test_an_old_sqlite_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 33, 0))
    with (
        pytest.raises(errors.Unavailable, match=r"needs SQLite 3\.35 or later, and this Python has 3\.33\.0"),
        opened(tmp_path),
    ):
        pass
