"""A job neither loses what others write meanwhile, nor mixes it into a result."""

import errno
import fcntl
import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import zarr

from support import backing
from support.jobs import Bench
from support.tensors import npy_bytes
from tensorops import errors
from tensorops.schemas.tensors import Tensor
from tensorops.service.jobs import failures
from tensorops.service.jobs.files.sources import zarr_store
from tensorops.service.jobs.streaming import running
from tensorops.service.jobs.workers import heartbeat, runner
from tensorops.service.store.files import locks
from tensorops.service.store.files import s3 as requests
from tensorops.service.store.files.paths import StoragePath
from tensorops.service.store.replies import Answer
from tensorops.service.store.tensors.changes import Change, commit

SIZE = 200_000
INCREMENT = {"expr": "t + 1", "inputs": {"t": {"ref": "t"}}, "outputs": [{"store": "t"}]}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with backing.s3(tmp_path_factory.mktemp("s3")) as fs:
        yield fs


@pytest.fixture(params=["local", pytest.param("s3", marks=[pytest.mark.slow, pytest.mark.servers])])
def rooted(request, tmp_path):
    """A bench, and the place that is its root."""
    root = str(tmp_path / "root")
    if request.param == "s3":
        request.getfixturevalue("s3")
        root = f"s3://bucket/{tmp_path.name}"
    with closing(Bench(tmp_path, allow_root=[root])) as bench:
        yield bench, StoragePath.of(root)


def save(place, array):
    if place.url.endswith(".zarr"):
        zarr.create_array(zarr_store(place), data=array, chunks=(SIZE // 8,), overwrite=True)
    else:
        place.write([npy_bytes(array)])


def load(place):
    is_zarr = place.url.endswith(".zarr")
    return zarr.open_array(zarr_store(place), mode="r")[...] if is_zarr else np.load(io.BytesIO(place.read()))


def write(uri, **flags):
    return {"op": "abs", "inputs": [[7]], "outputs": [{"uri": uri, **flags}]}


def put(bench, values):
    def apply(transaction):
        transaction.delete("t") if values is None else transaction.put("t", Tensor.of(np.array(values)), None)
        return Answer(200, {}, b"")

    assert commit(bench.manager.tensors, [Change(frozenset("t"), apply)]) == [Answer(200, {}, b"")]


class TestStoringWhatWasRead:
    @pytest.mark.parametrize("values", [[100], None])
    def test_a_change_since_the_submission_stands(self, bench, values):
        put(bench, [0])
        job = bench.submit({**INCREMENT, "expr": "t + 1, t", "outputs": [{"store": "t"}, {"uri": "out.npy"}]})
        put(bench, values)
        bench.work()
        with pytest.raises(errors.VersionMismatch, match="read 't' at version 1"):
            bench.manager.result(job, 0)
        found = bench.manager.tensors.find("t")
        assert (found and found.tensor.array.tolist()) == values
        assert not list(bench.root.iterdir())

    def test_so_does_one_just_before_the_commit(self, bench, monkeypatch):
        put(bench, [0])
        job = bench.submit(INCREMENT)
        monkeypatch.setattr(bench.leases, "renew", lambda *_: put(bench, [100]) or True)
        assert "version" in bench.finish(job).reason
        assert bench.manager.tensors.get("t").tensor.array.tolist() == [100]

    def test_an_attempt_does_not_trip_on_its_own_store(self, bench, monkeypatch):
        put(bench, [0])
        job = bench.submit(INCREMENT)
        with monkeypatch.context() as patched:
            patched.setattr(bench.leases, "finish", lambda *_: set())
            bench.work()
        bench.leases.recover(own=True)
        assert bench.finish(job).state == "succeeded"
        assert bench.manager.tensors.get("t").tensor.array.tolist() == [1]


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_an_input_that_is_replaced_midway_is_read_again(rooted, monkeypatch, name):
    (bench, root), run, replaced = rooted, running.Tasks.run, []

    def replacing(tasks, number, backend):
        run(tasks, number, backend)
        if number == 2 and not replaced:
            replaced.append(save(root / name, np.ones(SIZE)))

    save(root / name, np.zeros(SIZE))
    monkeypatch.setattr(running.Tasks, "run", replacing)
    monkeypatch.setattr(failures, "pause_after", lambda *_: 0)
    job = bench.submit({"op": "sum", "inputs": [{"uri": name}]})
    bench.worker._serve(bench.leases.take())
    assert bench.manager.jobs.get(job).reason == f"'{name}' changed while it was being read"
    bench.finish(job)
    assert bench.manager.result(job, 0)["outputs"][0]["data"] == SIZE


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
def test_an_output_that_appears_at_the_last_moment_stays(rooted, monkeypatch, name):
    bench, root = rooted
    job = bench.submit(write(name))
    monkeypatch.setattr(heartbeat.Heartbeat, "require_lease", lambda _: save(root / name, np.ones(3)))
    bench.work()
    with pytest.raises(errors.Conflict, match="overwrite"):
        bench.manager.result(job, 0)
    assert load(root / name).tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_later_attempt_takes_only_its_own_result_for_its_own(rooted, monkeypatch, name, is_replaced):
    bench, root = rooted
    job = bench.submit(write(name))
    with monkeypatch.context() as patched:
        patched.setattr(bench.leases, "finish", lambda *_: set())
        bench.work()
    if is_replaced:
        save(root / name, np.array([8]))
    bench.leases.recover(own=True)
    assert bench.finish(job).state == ("failed" if is_replaced else "succeeded")
    assert load(root / name).tolist() == [8 if is_replaced else 7]


@pytest.mark.parametrize("uri", ["o.tif", "o.png"])
def test_a_retry_knows_the_file_that_it_has_published(rooted, monkeypatch, uri):
    def fail_once(*arguments):
        assert (root / uri).exists()
        monkeypatch.setattr(runner, "commit", commit)
        raise errors.Unavailable("not now")

    bench, root = rooted
    save(root / "x.npy", pixels := np.arange(60, dtype=np.uint8).reshape(4, 5, 3))
    item = {"expr": "x, 1", "inputs": {"x": {"uri": "x.npy"}}, "outputs": [{"uri": uri}, {"store": "t"}]}
    job = bench.submit(item)
    monkeypatch.setattr(runner, "commit", fail_once)  # A tensor is stored after the files are in place.
    monkeypatch.setattr(failures, "pause_after", lambda *_: 0)
    assert bench.finish(job).state == "succeeded"
    bench.run({"expr": "x", "inputs": {"x": {"uri": uri}}, "outputs": [{"uri": "back.npy"}]})
    assert (load(root / "back.npy") == pixels).all()
    with pytest.raises(errors.Conflict, match="exists"):
        bench.submit(item)


@pytest.mark.parametrize("kind", ["group 3", "group 2", "group without metadata", "array in an array"])
def test_only_an_array_replaces_an_array(rooted, kind):
    bench, root = rooted
    if kind == "array in an array":
        save(root / "ds.zarr", np.zeros(0))
    elif kind != "group without metadata":
        zarr.create_group(zarr_store(root / "ds.zarr"), zarr_format=int(kind[-1]))
    zarr.create_array(zarr_store(root / "ds.zarr/c"), data=np.ones(3))
    before = (root / "ds.zarr").files().keys()
    for uri in ("ds.zarr", "ds.zarr/c/zarr.json"):
        for overwrite in (False, True):
            with pytest.raises(errors.Conflict, match="never replaced"):
                bench.submit(write(uri, overwrite=overwrite))
    assert (root / "ds.zarr").files().keys() == before


@pytest.mark.parametrize("name", ["inside.npy", "notes/README", "c/0.bak"])
def test_a_file_that_was_put_inside_an_array_is_not_removed_with_it(rooted, name):
    bench, root = rooted
    save(root / "out.zarr", np.zeros(0))
    (root / "out.zarr" / name).write([b"kept"])
    with pytest.raises(errors.Conflict, match="never replaced"):
        bench.submit(write("out.zarr", overwrite=True))
    (root / "out.zarr" / name).remove()
    bench.run(write("out.zarr", overwrite=True))
    assert load(root / "out.zarr").tolist() == [7]


@pytest.mark.parametrize(("zarr_format", "encoding"), [(2, "v2"), (3, "v2"), (3, "default")])
@pytest.mark.parametrize("separator", "./")
def test_an_array_is_replaced_however_its_chunks_are_named(rooted, zarr_format, encoding, separator):
    bench, root = rooted
    zarr.create_array(
        zarr_store(root / "out.zarr"),
        data=np.ones((2, 2)),
        chunks=(1, 1),
        zarr_format=zarr_format,
        chunk_key_encoding={"name": encoding, "separator": separator},
        attributes={"units": "m"},
    )
    # Of the same rank, since SeaweedFS refuses an object `c/0` for a while after `c/0/0` is gone.
    bench.run(write("out.zarr", overwrite=True) | {"inputs": [[[7]]]})
    assert load(root / "out.zarr").tolist() == [[7]]


def test_an_empty_shard_is_damage_and_not_the_fill_value(rooted):
    bench, root = rooted
    zarr.create_array(zarr_store(root / "in.zarr"), data=np.ones(8), chunks=(2,), shards=(4,))
    (root / "in.zarr/c/1").write([])
    with pytest.raises(errors.InvalidTensor, match="'c/1' is damaged"):
        bench.submit({"expr": "sum(x)", "inputs": {"x": {"uri": "in.zarr"}}})


@pytest.mark.slow
@pytest.mark.servers
def test_chunks_in_s3_are_cleared_only_by_the_item_that_began_them(tmp_path, s3, monkeypatch):
    upload = requests.upload

    def failing_at_the_end(place, *arguments, **options):
        if place.endswith("zarr.json"):
            raise ConnectionError
        upload(place, *arguments, **options)

    monkeypatch.setattr(failures, "pause_after", lambda *_: 0)
    with closing(Bench(tmp_path, allow_root=["s3://bucket/begun"])) as bench:
        job = bench.submit(write("out.zarr"))
        with monkeypatch.context() as patched:
            patched.setattr(requests, "upload", failing_at_the_end)
            bench.worker._serve(bench.leases.take())
        with pytest.raises(errors.Conflict, match="overwrite"):
            bench.submit(write("out.zarr"))
        assert bench.finish(job).state == "succeeded"
    assert load(StoragePath("s3://bucket/begun/out.zarr")).tolist() == [7]


@pytest.mark.parametrize("number", [errno.EPERM, errno.EOPNOTSUPP])
def test_a_root_with_no_hard_links(bench, monkeypatch, number):
    def link(file, target):
        if "taken" in str(target):
            Path(target).write_bytes(b"another's")
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "link", link)
    bench.run({"expr": "arange(3)", "outputs": [{"uri": "out.npy"}]})
    with pytest.raises(errors.Conflict):
        bench.run({"expr": "arange(3)", "outputs": [{"uri": "taken.npy"}]})
    assert (np.load(bench.root / "out.npy").tolist(), (bench.root / "taken.npy").read_bytes()) == (
        [0, 1, 2],
        b"another's",
    )
    assert len(list(bench.root.iterdir())) == 2


def test_hosts_that_share_no_flock_lose_no_update_even_if_one_stops(tmp_path, monkeypatch):
    def stopping(content):
        path.update(lambda content: content + b"!")
        return content + b"lost"

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    path = StoragePath(str(tmp_path / "zarr.json"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: path.update(lambda content: (content or b"") + b"."), range(40)))
    monkeypatch.setattr(locks, "_STALE", 0)
    with pytest.raises(errors.Unavailable, match="took over"):
        path.update(stopping)
    assert (path.read(), len(list(tmp_path.iterdir()))) == (b"." * 40 + b"!", 1)
