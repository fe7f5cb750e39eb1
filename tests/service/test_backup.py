"""Checksums, `tensorops verify` and `tensorops backup`. test_history.py takes backups under load."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from support.folders import opened, sql
from support.jobs import Bench
from support.servers import in_process, refusal, wait_for
from tensorops.client import Client
from tensorops.schemas.errors import Unavailable
from tensorops.service.cli import main
from tensorops.service.store.files.locks import locked

RELEASED = Path(__file__).parent.parent / "compatibility/0.1.0/data"
LARGE = np.arange(2**19, dtype=np.int32).reshape(-1, 64)
SWAP = {"url": "/v1/tensors/swapped/swap", "json": 0, "headers": {"idempotency-key": "swap"}}


@pytest.fixture
def command(capsys):
    return lambda *words: (main([*map(str, words)]), "".join(capsys.readouterr()))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    with in_process(data_dir=folder) as http, Client(str(http.base_url)) as client:
        client.put_tensor("small", [1, 2, 3])
        client.put_tensor("swapped", LARGE[:999])
        http.post(**SWAP)
        client.put_tensor("large", LARGE)
        client.put_program("scale", {"inputs": {"w": LARGE[:99]}, "expr": "sum(w)"})
        # While this is read, no checkpoint takes the patches away.
        with locked(folder / "locks/checkpoint", "a checkpoint"):
            client.patch_tensor("large", set=-1, rows=[5])
            client.patch_tensor("large", set=LARGE[:400] + 1, slice="1000:1400")
            return shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "data")


def flip(folder, table, column, where):
    """One bit in the middle of a file that a row names, or of a value in the row."""
    ((found,),) = sql(folder / "store.db", f"SELECT {column} FROM tensorops_{table} WHERE {where}")
    content = bytearray(found if column == "body" else (folder / "files" / found).read_bytes())
    content[len(content) // 2] ^= 1
    if column == "body":
        sql(folder / "store.db", f"UPDATE tensorops_{table} SET body = ? WHERE {where}", content)
    else:
        (folder / "files" / found).write_bytes(content)


def total_of(name):
    return {"url": "/v1/ops/sum", "json": {"inputs": [{"ref": name}]}}


@pytest.mark.parametrize(
    ("place", "named", "call"),
    [
        (("tensors", "blob", "name = 'small'"), "tensor 'small'", total_of("small")),
        (("tensors", "blob", "name = 'large'"), "tensor 'large'", total_of("large")),
        (("patches", "body", "blob IS NULL"), "tensor 'large'", total_of("large")),
        (("patches", "blob", "blob IS NOT NULL"), "tensor 'large'", total_of("large")),
        (("programs", "weights", "true"), "program 'scale'", {"url": "/v1/programs/scale/run", "json": {}}),
        (("programs", "body", "true"), "program 'scale'", {"url": "/v1/programs/scale/run", "json": {}}),
        (("replies", "blob", "blob NOT NULL"), "Idempotency-Key", SWAP),
    ],
    ids=lambda given: "-".join(given[:2]) if isinstance(given, tuple) else "",
)
@pytest.mark.slow
def test_a_flipped_bit_is_named_and_never_served(filled, tmp_path, command, place, named, call):
    flip(folder := shutil.copytree(filled, tmp_path / "data"), *place)
    status, printed = command("verify", "--data-dir", folder)
    assert (status, printed.count("damaged: "), named in printed) == (1, 1, True)
    with in_process(data_dir=folder) as http:
        assert "damaged" in refusal(http.post(**call), "unavailable")
        assert http.get("/v1/tensors/swapped").is_success
        assert http.put("/v1/tensors/large", json=1).is_success


@pytest.mark.parametrize("change", ["DELETE FROM tensorops_blobs", "UPDATE tensorops_blobs SET sums = x''"])
def test_what_has_no_checksums_is_not_intact(filled, tmp_path, command, change):
    sql((folder := shutil.copytree(filled, tmp_path / "data")) / "store.db", change)
    assert command("verify", "--data-dir", folder)[1].count("damaged: ") == 5
    with in_process(data_dir=folder) as http:
        for name in ("small", "large"):
            assert "damaged" in refusal(http.post(**total_of(name)), "unavailable")
            assert http.delete(f"/v1/tensors/{name}").is_success


@pytest.mark.slow
def test_a_backup_is_a_data_folder_with_everything(filled, tmp_path, command):
    source, expected = shutil.copytree(filled, tmp_path / "data"), LARGE.copy()
    expected[5], expected[1000:1400] = -1, LARGE[:400] + 1
    with in_process(data_dir=source, run_jobs=False) as http, Client(str(http.base_url)) as client:
        job = client.submit_job([{"op": "negative", "inputs": [{"ref": "large"}]}])["id"]
        assert command("backup", tmp_path / "copy", "--data-dir", source) == (0, f"{tmp_path / 'copy'} is intact.\n")
        client.patch_tensor("large", set=0, slice=":")
        client.delete_job(job)
        reply = http.post(**SWAP).content
    assert not (source / ".backup-links").exists()
    with in_process(data_dir=tmp_path / "copy") as http, Client(str(http.base_url)) as client:
        assert (client.get_tensor("large") == expected).all()
        assert client.run_program("scale", {})["output"] == LARGE[:99].sum()
        assert http.post(**SWAP).content == reply
        assert client.wait_for_job(job)["state"] == "succeeded"
        assert (client.get_job_result(job, 0)["output"] == -expected).all()


@pytest.mark.parametrize(
    ("settings", "named", "verified"),
    [
        ({"object_store": "~/objects"}, "the object store", 0),
        ({"database_url": "sqlite:///~/queue.db"}, "the job queue", 1),
    ],
)
def test_nothing_outside_the_folder_is_left_out_unasked(tmp_path, command, monkeypatch, settings, named, verified):
    monkeypatch.setenv("HOME", str(tmp_path))
    with closing(Bench(tmp_path, **settings)) as bench:
        bench.run({"expr": "arange(100000)"})
    folder = ("--data-dir", tmp_path / "data")
    status, printed = command("backup", tmp_path / "copy", *folder)
    assert (status, named in printed, "--folder-only" in printed, (tmp_path / "copy").exists()) == (
        1,
        True,
        True,
        False,
    )
    assert command("verify", *folder)[0] == verified
    status, printed = command("backup", tmp_path / "copy", *folder, "--folder-only")
    assert (status, f"not copied: {named}" in printed) == (0, True)
    assert command("verify", "--data-dir", tmp_path / "copy")[0] == verified
    for result in tmp_path.glob("objects/files/*"):
        result.unlink()
    assert command("verify", *folder)[0] == 1


def test_a_folder_without_a_note_goes_by_the_settings_and_by_its_traces(tmp_path, command):
    def backup(*flags):
        return command("backup", tmp_path / "copy", "--data-dir", folder, *flags)[1]

    with opened(folder := tmp_path / "data"):
        pass
    assert "the object store s3://bucket/jobs would not" in backup("--object-store", "s3://bucket/jobs")
    (folder / "locks/queue").touch()
    assert "the job queue" in backup()
    (folder / "cache").mkdir()
    (folder / "cache" / ("0" * 32)).touch()
    assert "the shared store" in backup()


def test_a_backup_replaces_nothing_and_an_unfinished_one_does_not_open(filled, tmp_path, command, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    assert "new or empty" in command("backup", tmp_path, "--data-dir", filled)[1]
    assert "within the data folder" in command("backup", filled / "inner", "--data-dir", filled)[1]
    for words in (["backup", tmp_path / "copy"], ["verify"]):
        assert "not a data folder" in command(*words, "--data-dir", tmp_path / "mistyped")[1]
    assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]
    monkeypatch.setattr(shutil, "copyfile", lambda *_: Path("/dev/full").write_bytes(b"0"))
    assert "storage_full" in command("backup", tmp_path / "copy", "--data-dir", filled)[1]
    with pytest.raises(Unavailable), opened(tmp_path / "copy"):
        pass


def test_a_released_folder_is_backed_up_as_it_is_and_gets_checksums_when_served(tmp_path, command):
    source, copy = shutil.copytree(RELEASED, tmp_path / "data"), tmp_path / "copy"
    status, printed = command("backup", copy, "--data-dir", source)
    assert (status, "without checksums" in printed) == (0, True)
    for folder in (source, copy):
        with closing(sqlite3.connect(folder / "store.db")) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (1,)
    files = {path: path.stat().st_mtime_ns for path in (copy / "files").iterdir()}
    with in_process(data_dir=copy, run_jobs=False):
        wait_for(lambda: command("verify", "--data-dir", copy) == (0, f"{copy} is intact.\n"))
    assert {path: path.stat().st_mtime_ns for path in files} == files
    flip(copy, "tensors", "blob", "name = 'int64'")
    assert "tensor 'int64'" in command("verify", "--data-dir", copy)[1]
