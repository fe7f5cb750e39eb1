"""The results of many files as one Parquet table."""

import re
import sys

import numpy as np
import pytest

from tensorops import errors
from tensorops.service.jobs.queue.leases import Leases

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")


def fill(bench, **arrays):
    for name, array in (arrays or {"a": [1, 2], "b": [3, 4], "c": [5, 6]}).items():
        np.save(bench.root / f"{name}.npy", array)


def gathering(expr="sum(x)", *others, **options):
    return {"expr": expr, "each": {"x": "?.npy"}, "outputs": [{"uri": "out/t.parquet", **options}, *others]}


def table(bench):
    assert [path.name for path in (bench.root / "out").iterdir()] == ["t.parquet"]
    return pq.read_table(bench.root / "out/t.parquet")


def totals(bench):
    return table(bench)[1].to_pylist()


def serve_once(bench):
    bench.worker._serve(bench.leases.take())


def test_a_row_for_each_file_and_a_column_for_each_output(bench):
    fill(bench, b=np.int16([[3, 0], [0, 0]]), a=np.uint8([[1, 2], [0, 4]]))
    item = gathering(
        "total = sum(x > 0); pair = x[0]; kept = x[x > 0]; all = x; total", "pair", "all", "kept", name="total"
    )
    other = gathering(uri="u.parquet", **{"as": "n"}) | {"encoding": "b64"}
    job = bench.finish(bench.submit({"op": "abs", "inputs": [1]}, item, other))
    assert (job.state, job.progress.done, job.progress.total) == ("succeeded", 5, 5)
    assert table(bench).to_pylist() == [
        {"file": "a.npy", "total": 3, "pair": [1, 2], "all": [[1, 2], [0, 4]], "kept": [1, 2, 4]},
        {"file": "b.npy", "total": 1, "pair": [3, 0], "all": [[3, 0], [0, 0]], "kept": [3]},
    ]
    pair = pa.list_(pa.int16(), 2)
    assert table(bench).schema.types == [pa.string(), pa.int64(), pair, pa.list_(pair, 2), pa.list_(pa.int16())]
    assert pq.read_table(bench.root / "u.parquet")["n"].to_pylist() == [7, 3]
    assert [entry["index"] for entry in bench.manager.results(job.id, 0, 9)[0]] == [*range(5)]
    assert bench.sql("SELECT count(*) FROM tensorops_items WHERE is_fetched")[0][0] == 4


def test_many_pages_of_an_item_that_is_kept_once(bench, monkeypatch):
    monkeypatch.setattr("tensorops.service.jobs.workers.gathering.BATCH", 2)
    monkeypatch.setattr("tensorops.service.jobs.files.tables._ROW_GROUP_BYTES", 50)
    fill(bench, **{name: [number] for number, name in enumerate("abcdefg")})
    bench.finish(bench.submit(gathering("sum(w[x])") | {"inputs": {"w": [*range(1000, 4000)]}}))
    assert totals(bench) == [*range(1000, 1007)]
    assert pq.read_metadata(bench.root / "out/t.parquet").num_row_groups == 2


@pytest.mark.parametrize("options", [{}, {"skip_existing": True}])
def test_a_damaged_file_has_no_row_until_a_retry(bench, options):
    fill(bench)
    (bench.root / "b.npy").write_bytes(b"junk")
    job = bench.finish(bench.submit(gathering(**options)))
    assert (job.state, job.progress.failed, totals(bench)) == ("failed", 1, [3, 11])
    with pytest.raises(errors.Conflict, match=f"lacks the rows of 1 failed files; retry the job '{job.id}'"):
        bench.submit(gathering(skip_existing=True))
    fill(bench)
    bench.manager.retry(job.id)
    assert (bench.finish(job.id).state, totals(bench)) == ("succeeded", [3, 7, 11])


def test_a_table_that_is_there(bench):
    fill(bench)
    item = gathering("sum(x), x", {"uri": "x/{stem}.npy", "skip_existing": True}, skip_existing=True)
    for _ in range(2):  # The second time, only the table is missing.
        (bench.root / "out/t.parquet").unlink(missing_ok=True)
        assert (bench.finish(bench.submit(item)).state, totals(bench)) == ("succeeded", [3, 7, 11])
    fill(bench, a=[0])
    assert [(output["uri"], output["skipped"]) for output in bench.run(item)] == [
        ("out/t.parquet", True),
        ("x/a.npy", True),
    ]
    with pytest.raises(errors.Conflict, match="exists; to replace it"):
        bench.submit(gathering())
    assert totals(bench) == [3, 7, 11]
    bench.run(gathering(overwrite=True))
    assert totals(bench) == [0, 7, 11]


def test_a_table_that_fails_fails_its_job_and_can_be_retried(bench):
    fill(bench)
    job = bench.submit(gathering())
    (bench.root / "out").mkdir()
    (bench.root / "out/t.parquet").write_text("another's")
    ended = bench.finish(job)
    assert (ended.state, ended.progress.failed) == ("failed", 0)
    assert "'out/t.parquet' exists" in ended.reason
    assert (bench.root / "out/t.parquet").read_text() == "another's"
    (bench.root / "out/t.parquet").unlink()
    bench.manager.retry(job)
    assert (bench.finish(job).state, totals(bench)) == ("succeeded", [3, 7, 11])


@pytest.mark.parametrize(
    ("other", "reason"), [([[1.0]], "'a.npy' and 'b.npy' give outputs that differ"), ([0.5], "'a.npy' gives .* round")]
)
def test_results_that_no_column_holds(bench, other, reason):
    fill(bench, a=[2**53 + 1], b=other)
    job = bench.finish(bench.submit(gathering("x")))
    assert job.state == "failed"
    assert re.search(reason, job.reason)
    assert not [*(bench.root / "out").iterdir()]


def test_the_job_ends_after_its_table_even_if_a_worker_dies(bench, monkeypatch):
    fill(bench)
    job = bench.submit(gathering())
    serve_once(bench)
    assert (bench.state(job).state, bench.state(job).progress.done) == ("running", 3)
    monkeypatch.setattr(Leases, "finish", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        serve_once(bench)
    monkeypatch.undo()
    assert (bench.state(job).state, totals(bench)) == ("running", [3, 7, 11])
    bench.leases.recover(own=True)
    assert (bench.finish(job).state, totals(bench)) == ("succeeded", [3, 7, 11])


@pytest.mark.parametrize(("action", "state"), [("cancel", "cancelled"), ("retry", "running")])
def test_a_worker_that_has_lost_the_table_does_not_publish_it(bench, action, state):
    fill(bench)
    job = bench.submit(gathering())
    (bench.root / "b.npy").unlink()
    serve_once(bench)
    lease = bench.leases.take()
    getattr(bench.manager, action)(job)
    bench.worker._serve(lease)
    assert bench.state(job).state == state
    assert not [*bench.root.glob("out/*")]


@pytest.mark.parametrize(
    ("items", "reason"),
    [
        ([gathering(**{"as": "file"})], "rename that output"),
        ([gathering("astype(x, bfloat16)")], "Parquet has no bfloat16"),
        ([gathering("x, -x", {"uri": "u.parquet"})], "gathers into one table"),
        ([gathering(), gathering()], "another output also goes to"),
        ([gathering(dims=["y"])], "dims, chunks and attrs need"),
        ([gathering(uri="../t.parquet")], "not a plain path under a root"),
    ],
)
def test_refusals(bench, items, reason):
    fill(bench)
    with pytest.raises(errors.TensorOpsError, match=reason):
        bench.submit(*items)


def test_a_table_is_none_of_its_own_inputs(bench):
    fill(bench)
    pq.write_table(pa.table({"v": [1]}), bench.root / "a.parquet")
    with pytest.raises(errors.InvalidRequest, match=r"another item reads 'a\.parquet'"):
        bench.submit(gathering(uri="a.parquet", overwrite=True) | {"each": {"x": "*.parquet"}})
    with pytest.raises(errors.InvalidRequest, match="matches the stacked pattern"):
        bench.submit(gathering("x + y", uri="b.parquet") | {"inputs": {"y": {"uri": "*.parquet", "stack": True}}})


def test_names_with_other_spaces_and_joiners(bench):
    names = ["1.02\u202fPM", "a\u3000b", "b\u200cc"]  # The first is how macOS names a screenshot.
    fill(bench, **dict.fromkeys(names, 1))
    bench.finish(bench.submit(gathering() | {"each": {"x": "*.npy"}}))
    assert table(bench)["file"].to_pylist() == [f"{name}.npy" for name in names]


def test_a_file_of_several_arrays_is_not_skipped(bench):
    pq.write_table(pa.table({"v": [1], "w": [2]}), bench.root / "t.parquet")
    with pytest.raises(errors.InvalidTensor, match="not one sound array, so it is not skipped"):
        bench.run({"expr": "1", "outputs": [{"uri": "t.parquet", "skip_existing": True}]})
