"""The store's patches, checkpoints and mappings, against NumPy."""

import errno
import os
from contextlib import ExitStack

import numpy as np
import pytest

from support.changes import apply, change, patching, putting
from support.folders import assert_accounted, opened
from support.tensors import assert_same_bits, moderate
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import StorageFull, Unavailable
from tensorops.service.store.folder import verification
from tensorops.service.store.tensors import checkpoints
from tensorops.service.store.tensors.checkpoints import checkpoint_all

TABLE = np.arange(2000 * 100, dtype=np.int32).reshape(2000, 100)


@pytest.fixture
def worker(tmp_path):
    """Each call gives the store as another process would have it, with nothing mapped or checked."""
    with ExitStack() as stack:
        yield lambda quota=2**40: stack.enter_context(opened(tmp_path, max_resident_bytes=quota))
    with opened(tmp_path) as tensors:
        assert_accounted(tensors.storage.database.query)


def stored(tensors):
    return tensors.describe("t").stored


def random_slice(rng, size):
    start, step = int(rng.integers(-size, size)), int(rng.choice([1, 1, 1, 2, -1, -3, 7]))
    return [start, slice(None), slice(start, start + 4 * step, step), slice(start, None, step)][rng.integers(4)]


def as_text(part):
    return (
        ":".join("" if each is None else str(each) for each in (part.start, part.stop, part.step))
        if isinstance(part, slice)
        else str(part)
    )


@np.errstate(all="ignore")
def random_change(rng, array):
    """A change, and what the array is after it."""
    dtype, kind, after = DType.of(array.dtype), rng.choice(["set", "add", "add", "append"]), array.copy()
    if rng.random() < 0.02:
        return putting(after := array[::-1]), after
    if kind == "append":
        rows = moderate(rng, dtype, (rng.choice([0, 1, 3, 60]), *array.shape[1:]))
        return patching(append=rows), np.concatenate([array, rows])
    if rng.random() < 0.5:
        key = rng.choice(rng.choice([12, len(array)]), rng.choice([0, 1, 1, 9]), replace=kind == "add")
        place = {"rows": key}
    else:
        key = tuple(random_slice(rng, size) for size in array.shape[: rng.integers(1, array.ndim + 1)])
        place = {"slice": ",".join(map(as_text, key))}
    shape = array[key].shape
    values = np.asarray(moderate(rng, dtype, shape[rng.integers(len(shape) + 1) :]))
    if kind == "set":
        after[key] = values
    else:
        np.add.at(after, key, values)
    return patching(**{str(kind): values}, **place), after


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", (3000, 33)),
        ("int8", (70, 40, 100)),
        ("bfloat16", (200_000,)),
        ("bool", (9000, 40)),
        ("int64", (3900, 8)),  # It grows past the size from which there are patches.
        ("float16", (20, 3, 2)),
    ],
)
def test_random_changes_checkpoints_and_readers(worker, dtype, shape):
    rng = np.random.default_rng([int(os.environ.get("SEED", 0)), *shape])
    workers, held, array = [worker(), worker()], [], moderate(rng, DType(dtype), shape)
    apply(workers[0], putting(array))
    for _ in range(120):
        group, tensors = [], workers[rng.integers(2)]
        for _ in range(rng.choice([1, 1, 4])):
            made, array = random_change(rng, array)
            group.append(made)
        apply(tensors, *group)
        if rng.random() < 0.3:
            checkpoint_all(workers[rng.integers(2)], is_thorough=True)
            tensors.contents.tidy()
        reader = worker() if rng.random() < 0.1 else workers[rng.integers(2)]
        held = [each for each in (*held, (reader.get("t").tensor.values, array)) if rng.random() < 0.6]
        for actual, expected in [(reader.get("t").tensor.values, array), *held]:
            assert (actual.shape, actual.tobytes()) == (expected.shape, expected.tobytes())
    assert list(verification.damage_in(workers[0])) == []
    assert workers[0].storage.totals()[0] == 1


def test_a_row_leaves_the_file_where_it_is_and_a_checkpoint_empties_the_log(worker):
    apply(tensors := worker(), putting(TABLE))
    file = stored(tensors).blob
    apply(tensors, patching(set=-1, rows=[7]), patching(append=[5] * 100))
    assert (tensors.storage.blobs.folder / file).read_bytes() == TABLE.tobytes()
    checkpoint_all(tensors, is_thorough=True)
    assert (
        stored(tensors).blob,
        stored(tensors).log,
        tensors.storage.database.query("SELECT * FROM tensorops_patches"),
    ) == (file, 0, [])
    assert (tensors.storage.blobs.folder / file).read_bytes().rstrip(b"\0") == tensors.get("t").tensor.values.tobytes()[
        :-3
    ]


def test_a_checkpoint_waits_for_the_readers_of_earlier_versions(worker):
    apply(tensors := worker(), putting(TABLE))
    view = worker().get("t").tensor.values[7:9]
    apply(tensors, patching(set=-1, rows=[7]))
    checkpoint_all(tensors, is_thorough=True)
    assert_same_bits(view, TABLE[7:9])
    assert stored(tensors).log > 0
    del view
    checkpoint_all(tensors)
    assert stored(tensors).log == 0


def test_behind_a_reader_that_never_ends_the_log_stays_bounded(worker):
    apply(tensors := worker(), putting(TABLE))
    first, heaviest = tensors.get("t"), 0
    for _ in range(150):
        apply(tensors, patching(add=1, slice=":200"))
        heaviest = max(heaviest, stored(tensors).log)
    assert (stored(tensors).blob != first.stored.blob, heaviest < 17 * 2**20) == (True, True)
    assert (first.tensor.values[0, 0], tensors.get("t").tensor.values[0, 0]) == (0, 150)


@pytest.mark.parametrize("writes", range(3))
def test_a_checkpoint_that_stops_halfway_loses_nothing(worker, monkeypatch, writes):
    def write_some(descriptor, data, offset, left=iter(range(writes)), real=os.pwrite):  # noqa: B008
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "full")
        return real(descriptor, data[:3000], offset)

    apply(tensors := worker(), putting(TABLE), patching(add=1, rows=[0, 900]), patching(append=TABLE[:30]))
    expected = tensors.get("t").tensor.values.copy()
    monkeypatch.setattr(checkpoints.os, "pwrite", write_some)
    with pytest.raises(StorageFull):
        checkpoint_all(tensors, is_thorough=True)
    monkeypatch.undo()
    assert_same_bits(worker().get("t").tensor.values, expected)
    checkpoint_all(worker())
    assert stored(tensors).log == 0
    assert_same_bits(worker().get("t").tensor.values, expected)


def test_what_a_failed_commit_was_shown_is_never_read(worker):
    apply(tensors := worker(TABLE.nbytes + 6000), putting(TABLE), patching(set=1, rows=[0]))
    seen = []

    def append_and_look(transaction):
        patching(append=TABLE[:30]).apply(transaction)
        patching(set=-5, rows=[1]).apply(transaction)
        seen.append(int(transaction.get("t").tensor.values[1, 0]))
        return True

    with pytest.raises(StorageFull):
        apply(tensors, change(append_and_look))
    apply(tensors, patching(set=2, rows=[2]), patching(set=3, rows=[3]))
    assert (seen[:1], tensors.get("t").tensor.values[:4, 0].tolist()) == ([-5], [1, 100, 2, 3])


def test_a_checkpoint_gives_no_new_checksum_to_a_damaged_block(worker):
    apply(tensors := worker(), putting(TABLE))
    apply(tensors, patching(add=1, rows=[0]))
    with (tensors.storage.blobs.folder / stored(tensors).blob).open("r+b") as file:
        os.pwrite(file.fileno(), b"\xff", 50_000)
    for action in (lambda: checkpoint_all(tensors, is_thorough=True), lambda: tensors.get("t")):
        with pytest.raises(Unavailable, match="checksum"):
            action()
