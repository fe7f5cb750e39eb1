"""Neither a job nor another user of the machine reaches what the service keeps."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import zarr

from support.jobs import Bench, submit
from tensorops import errors
from tensorops.service.cli import main
from tensorops.service.keys import Allowance, Caller

RELEASED = Path(__file__).parent.parent / "compatibility/format-2/data"
OWN = ["data", "data/jobs", "out.zarr/c", "kernels", "keys.json", "settings", "tls.pem", "queue.db", "queue.db-wal"]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """All its state lies under its root, beside a backup."""
    folder = tmp_path_factory.mktemp("crowded")
    root = folder / "root"
    root.mkdir()
    (folder / "alias").symlink_to(root)
    names = {"data_dir": "data", "cache_dir": "kernels", "keys_file": "keys.json", "object_store": "out.zarr/c"}
    names |= {"settings": "settings", "ssl_certfile": "tls.pem"}
    settings = {name: str(folder / "alias" / path) for name, path in names.items()}
    with closing(Bench(folder, database_url=f"sqlite:///{root}/queue.db", **settings)) as bench:
        assert main(["backup", str(root / "backup"), "--data-dir", str(root / "data"), "--folder-only"]) == 0
        for inner in ("data", "out.zarr/c", "kernels", "backup", "database"):
            (root / inner).mkdir(parents=True, exist_ok=True)
            np.save(root / inner / "x.npy", [1])
        (root / "link").symlink_to("data")
        (root / "link.npy").symlink_to("data/x.npy")
        yield bench


def reading(uri):
    return {"expr": "x", "inputs": {"x": {"uri": uri}}}


@pytest.mark.parametrize("own", [*OWN, "backup", "link", "database/../data"])
def test_no_uri_leads_there_whether_or_not_something_exists(crowded, own):
    for uri in (own, f"{own}/x.npy", f"{own}/missing.npy", f"file://{crowded.root}/{own}/x.npy"):
        for item in (reading(uri), {"expr": "1", "outputs": [{"uri": uri, "overwrite": True}]}):
            with pytest.raises(errors.Forbidden, match="own storage"):
                crowded.submit(item)
    with pytest.raises(errors.Forbidden):
        crowded.submit({"expr": "x", "each": {"x": f"{own}/*"}})


@pytest.mark.parametrize("pattern", ["**", "**/*.npy", "*/x.npy", "d*/*"])
def test_a_pattern_passes_over_it(crowded, pattern):
    entries, _ = crowded.manager.results(crowded.submit({"expr": "x", "each": {"x": pattern}}), 0, 99)
    assert [entry["file"] for entry in entries] == ["database/x.npy"]


def test_nor_does_a_parent_a_link_in_an_array_or_a_root_within_it(crowded, tmp_path):
    for item in (reading("out.zarr"), {"expr": "1", "outputs": [{"uri": "out.zarr", "overwrite": True}]}):
        with pytest.raises(errors.Forbidden):
            crowded.submit(item)
    within = crowded.manager.within(Caller(allowance=Allowance(allow_root=[str(crowded.root / "data")])))
    with pytest.raises(errors.Forbidden):
        submit(within, reading("x.npy"))
    with closing(Bench(tmp_path, data_dir=tmp_path / "root/data")) as bench:
        zarr.create_array(bench.root / "a.zarr", shape=(16,), dtype="u1", compressors=None, zarr_format=2)
        (bench.root / "a.zarr/0").symlink_to("../data/store.db")
        with pytest.raises(errors.Forbidden):
            bench.submit(reading("a.zarr"))


def test_a_relative_path_keeps_its_meaning_when_the_roots_change(tmp_path):
    first, second = roots = [tmp_path / "first", tmp_path / "second"]
    for number, root in enumerate(roots, 1):
        root.mkdir()
        np.save(root / "x.npy", number)
    with closing(Bench(tmp_path, allow_root=[str(first)])) as before:
        job = before.submit(reading("x.npy"))
    with closing(Bench(tmp_path, allow_root=[str(second)])) as without:
        assert "under a root" in without.finish(job).reason
    with closing(Bench(tmp_path, allow_root=[str(second), str(first)])) as after:
        after.finish(after.manager.retry(job).id)
        assert after.manager.result(job, 0)["outputs"][0]["data"] == 1


@pytest.fixture
def umask():
    before = os.umask(0o002)
    yield
    os.umask(before)


def exposed(*folders):
    return [path for folder in folders for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("has_object_store", [False, True])
def test_state_is_private_and_outputs_are_not(tmp_path, umask, has_object_store):
    folders = [tmp_path / name for name in ["data", "copy", "objects"][: 2 + has_object_store]]
    for folder in folders:
        folder.mkdir()
    with closing(Bench(tmp_path, object_store=str(folders[2]) if has_object_store else None)) as bench:
        outputs = [{}, {"store": "t"}, {"uri": "new/x.npy"}, {"uri": "group.zarr/x", "dims": ["i"]}]
        job = bench.submit(*({"expr": "arange(10000)", "outputs": [output]} for output in outputs))
        assert bench.finish(job).state == "succeeded"
        assert main(["backup", str(folders[1]), "--data-dir", str(folders[0]), "--folder-only"]) == 0
        assert {"store.db-wal", "jobs.db-shm"} <= {path.name for path in folders[0].iterdir()}
        assert not exposed(*folders)
    assert all(path.stat().st_mode & 0o777 == (0o775 if path.is_dir() else 0o664) for path in bench.root.rglob("*"))


def test_an_existing_folder_becomes_private_but_what_else_is_in_one_is_left_alone(tmp_path, umask):
    for name in ("data", "project"):
        folder = shutil.copytree(RELEASED, tmp_path / name)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
    (tmp_path / "project/notes.txt").touch()
    for name in ("data", "project"):
        Bench(tmp_path, data_dir=tmp_path / name).close()
    assert exposed(tmp_path / "data", tmp_path / "project") == [tmp_path / "project", tmp_path / "project/notes.txt"]
