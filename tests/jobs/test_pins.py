"""A job reads the versions that it was submitted on, whatever becomes of them."""

import numpy as np
import pytest

from tensorops import errors
from tensorops.schemas.tensors import Tensor
from tensorops.service.store.replies import Answer
from tensorops.service.store.tensors.changes import Change, commit
from tensorops.service.store.tensors.checkpoints import checkpoint_all
from tensorops.service.store.tensors.edits import Edit

TABLE = np.zeros((2000, 100), np.int32)
TOTAL = {"op": "sum", "inputs": [{"ref": "t"}]}


def change(bench, act):
    (outcome,) = commit(bench.manager.tensors, [Change(frozenset("t"), lambda it: (act(it), Answer(200, {}, b""))[1])])
    assert isinstance(outcome, Answer), outcome


def put(bench):
    change(bench, lambda transaction: transaction.put("t", Tensor.of(TABLE), None))


def add_to_a_row(bench):
    edit = Edit(np.array([7]), np.ones((1, 100), np.int32), TABLE.shape, adds=True)
    change(bench, lambda transaction: transaction.edit(transaction.describe("t"), edit))


def files(bench):
    return len(list(bench.manager.tensors.storage.blobs.folder.iterdir()))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_among_patches_checkpoints_and_replacements(bench, seed):
    rng, expected, total = np.random.default_rng(seed), {}, 0
    put(bench)
    for step in rng.choice(["patch", "checkpoint", "submit", "run", "put"], 60, p=[0.35, 0.25, 0.2, 0.15, 0.05]):
        if step == "patch":
            add_to_a_row(bench)
            total += 100
        elif step == "checkpoint":
            checkpoint_all(bench.manager.tensors, is_thorough=True)
        elif step == "submit":
            expected[bench.submit(TOTAL)] = total
        elif step == "run" and (lease := bench.leases.take()):
            bench.worker._serve(lease)
        elif step == "put":
            put(bench)
            total = 0
    bench.work()
    assert {job: bench.manager.result(job, 0)["outputs"][0]["data"] for job in expected} == expected
    checkpoint_all(bench.manager.tensors, is_thorough=True)
    current = bench.manager.tensors.get("t")
    assert (current.tensor.values.sum(), current.stored.log, files(bench)) == (total, 0, 1)


def test_a_failed_job_keeps_its_pins_for_a_retry(bench):
    put(bench)
    job = bench.finish(bench.submit({"op": "take", "inputs": [{"ref": "t"}, bench.saved("at.npy", [10**9])]})).id
    change(bench, lambda transaction: transaction.delete("t"))
    bench.manager.tidy()
    bench.saved("at.npy", [0])
    bench.manager.retry(job)
    assert (files(bench), bench.finish(job).state, files(bench)) == (1, "succeeded", 0)


def test_a_submission_that_is_refused_or_dies_keeps_nothing(bench, monkeypatch):
    put(bench)
    with pytest.raises(errors.NotFound):
        bench.submit(TOTAL, {"program": "missing"})
    assert not bench.manager.pins("").jobs()
    bench.manager.check({"items": [TOTAL]})
    change(bench, lambda transaction: transaction.delete("t"))
    bench.manager.tidy()
    assert files(bench) == 1, "it may yet be queued"
    monkeypatch.setattr(type(bench.settings), "orphan_age", 0)
    bench.manager.tidy()
    assert files(bench) == 0
