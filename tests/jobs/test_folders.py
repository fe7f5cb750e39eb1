"""A stored program over a folder: patterns, skipping, retries, and what a job says of itself."""

import json
import threading
from contextlib import closing

import numpy as np
import pytest

from support.jobs import Bench
from support.servers import Server, wait_for
from support.stores import read_array, write_group
from tensorops import errors
from tensorops.client import Client
from tensorops.service import cli
from tensorops.service.jobs.streaming import running
from tensorops.service.jobs.workers import turns
from tensorops.service.store.programs.changes import Change

ADD = {"op": "add", "inputs": [[1], 2]}


def fill(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / name, np.array([number]))


def over(pattern, **output):
    return {"expr": "x + 1", "each": {"x": pattern}, "outputs": [{"uri": "out/{stem}.npy", **output}]}


def results(bench, job, state=None):
    return bench.manager.results(job, 0, 1000, state)[0]


def test_a_program_is_kept_once_and_as_it_was(bench):
    fill(bench.root, "in/b.npy", "in/a.npy", "add/a.npy", "add/b.npy")
    weights = {"dtype": "int64", "shape": [20_000], "data": np.arange(20_000).tobytes()}
    bench.put_program("p", {"expr": "w[x] * 10 + y", "inputs": {"x": None, "y": None, "w": weights}})
    job = bench.submit({"program": "p", "each": {"x": "in/*.npy"}, "inputs": {"y": {"uri": "add/{stem}.npy"}}})
    Change(bench.programs, "p", bench.settings).delete()
    assert len(list(bench.settings.data_dir.glob("**/files/*"))) == 1
    bench.work()
    found = [(entry["file"], entry["outputs"][0]["data"].item()) for entry in results(bench, job)]
    assert found == [("in/a.npy", 12), ("in/b.npy", 3)]
    with pytest.raises(errors.NotFound, match="no program 'p'"):
        bench.submit({"program": "p", "each": {"x": "in/*.npy"}})


def test_a_large_item_is_not_copied_for_each_file(bench):
    fill(bench.root, *(f"{number}.npy" for number in range(10)))
    job = bench.submit({"op": "take", "each": {"indices": "*.npy"}, "inputs": {"x": list(range(50_000, 0, -1))}})
    assert len(list(bench.settings.data_dir.glob("**/files/*"))) == 1
    bench.work()
    assert [entry["outputs"][0]["data"].item() for entry in results(bench, job)] == list(range(50_000, 49_990, -1))


def test_patterns(bench, tmp_path):
    fill(bench.root, "a.npy", ".hidden.npy", "d/b.v1.npy", "d/e/c %41.npy", "d/[x].npy", "../outside/secret.npy")

    def files(pattern):
        return [entry["file"] for entry in results(bench, bench.submit(over(pattern)))]

    assert files("*") == files("a.npy") == ["a.npy"]
    assert files("**/*.npy") == ["a.npy", "d/[x].npy", "d/b.v1.npy", "d/e/c %41.npy"]
    assert files(f"file://{bench.root}/?/[a-c]*") == [f"{bench.root}/d/b.v1.npy"]
    bench.work()
    assert sorted(path.name for path in (bench.root / "out").iterdir()) == ["[x].npy", "a.npy", "b.v1.npy", "c %41.npy"]
    for pattern in ("*.npz", "none/*.npy", "a.npy/*", ""):
        with pytest.raises(errors.NotFound, match="matches no file"):
            files(pattern)
    (bench.root / "d/link.npy").symlink_to(tmp_path / "outside/secret.npy")
    (bench.root / "way").symlink_to(tmp_path / "outside")
    for pattern in ("../outside/*", f"{tmp_path}/*/*.npy", "d/*.npy", "w*/*.npy", "d*/../../outside/*", "s3://b/*"):
        with pytest.raises(errors.Forbidden):
            files(pattern)


@pytest.mark.parametrize(
    ("change", "error", "said"),
    [
        ({"outputs": [{"uri": "same.npy"}]}, errors.InvalidRequest, "both go to 'same.npy'"),
        ({"each": {"x": "**/*.npy"}}, errors.InvalidRequest, "'a.npy' and 'd/a.npy' both go to"),
        ({"outputs": [{"store": "kept"}]}, errors.InvalidRequest, "under one name"),
        ({"each": {"x": "*", "y": "*"}}, errors.InvalidRequest, "one input's name"),
        ({"each": {"x": 3}}, errors.InvalidRequest, "each"),
        ({"inputs": {"x": 1}}, errors.InvalidRequest, "in both"),
        ({"inputs": [1]}, errors.InvalidRequest, "a map by name"),
        ({"expr": "x @ [1, 2]"}, errors.ShapeMismatch, "with 'a.npy'"),
        ({"outputs": [{"uri": "{stem}.npy"}]}, errors.Conflict, "skip_existing"),
        ({"outputs": [{"uri": "{stem}", "skip_existing": True, "overwrite": True}]}, errors.InvalidRequest, "not both"),
    ],
)
def test_what_is_refused_at_submission(bench, change, error, said):
    fill(bench.root, "a.npy", "b.npy", "d/a.npy")
    with pytest.raises(error, match=said):
        bench.submit(over("*.npy") | change)
    assert not bench.kept()


def test_a_bad_file_fails_its_own_item_which_can_be_retried(bench):
    fill(bench.root, "a.npy", "b.npy", "c.npy")
    (bench.root / "a.npy").write_text("cut short")
    job = bench.submit(over("*.npy"))
    assert bench.finish(job).progress.failed == 1
    assert [(entry["file"], entry["error"]["code"]) for entry in results(bench, job, "failed")] == [
        ("a.npy", "invalid_tensor")
    ]
    written = (bench.root / "out/b.npy").stat().st_ino
    np.save(bench.root / "a.npy", [7])
    bench.manager.sweep()
    again = bench.manager.retry(job)
    assert (again.state, again.progress.done, again.progress.failed, again.reason) == ("queued", 2, 0, None)
    assert bench.finish(job).state == bench.manager.retry(job).state == "succeeded"
    assert (np.load(bench.root / "out/a.npy").item(), (bench.root / "out/b.npy").stat().st_ino) == (8, written)
    bench.manager.cancel(cancelled := bench.submit(ADD))
    with pytest.raises(errors.Conflict, match="cancelled"):
        bench.manager.retry(cancelled)


def test_a_retry_does_not_apply_an_item_to_its_own_output(bench):
    outputs = [{"uri": "x.npy", "overwrite": True}, {"uri": "taken.npy"}]
    job = bench.submit({"expr": "x + 1, x", "inputs": {"x": bench.saved("x.npy", [1])}, "outputs": outputs})
    bench.saved("taken.npy", [9])
    assert bench.finish(job).state == "failed"
    (bench.root / "taken.npy").unlink()
    bench.manager.retry(job)
    assert bench.finish(job).state == "succeeded"
    assert [np.load(bench.root / name).item() for name in ("x.npy", "taken.npy")] == [2, 1]


def test_skipping_what_is_there(bench):
    fill(bench.root, "a.npy", "b.npy", "out/b.npy")
    (bench.root / "b.npy").write_text("never read")
    job = bench.submit(over("*.npy", skip_existing=True))
    assert bench.finish(job).state == "succeeded"
    assert [entry["outputs"][0].get("skipped") for entry in results(bench, job)] == [None, True]
    outputs = [{"uri": f"out/{name}.npy", "skip_existing": True} for name in "bc"]
    assert bench.run({"op": "abs", "inputs": [{"uri": "gone.npy"}], "outputs": outputs[:1]})[0]["skipped"]
    bench.run({"expr": "x, x", "inputs": {"x": [5]}, "outputs": outputs})
    assert [np.load(bench.root / f"out/{name}.npy").item() for name in "abc"] == [1, 2, 5]


def test_small_files_share_a_lease_and_a_plan_until_their_time_is_up(bench, monkeypatch):
    fill(bench.root, *(f"{number}.npy" for number in range(20)))
    job = bench.submit(over("*.npy"))
    monkeypatch.setattr("tensorops.ops.engine.make_plan", None)
    with monkeypatch.context() as patched:
        patched.setattr(turns, "_LONGEST", 0)
        bench.worker._serve(bench.leases.take())
    lease = bench.leases.take()
    assert (bench.state(job).progress.done, len(lease.items)) == (1, 19)


def test_a_long_item_does_not_hold_up_another_job_s_small_ones(bench, monkeypatch):
    go, run = threading.Event(), running.Tasks.run
    monkeypatch.setattr(running.Tasks, "run", lambda *arguments: go.wait(60) and run(*arguments))
    large = {"op": "sum", "inputs": [bench.saved("large.npy", np.ones(20_000))]}
    fill(bench.root, "in/a.npy")
    long, thread = bench.submit(large), threading.Thread(target=bench.worker.run, args=[0.1])
    thread.start()
    try:
        wait_for(lambda: bench.state(long).state == "running")
        behind, small = bench.submit(large), bench.submit(over("in/*.npy"))
        wait_for(lambda: bench.state(small).state == "succeeded")
        monkeypatch.setattr("tensorops.service.jobs.queue.descriptions._BETWEEN_TURNS", 0)
        assert [bench.state(job).waiting_for for job in (long, behind)] == [
            None,
            "The workers are busy with other jobs.",
        ]
    finally:
        go.set()
        thread.join()
    assert bench.state(behind).state == "succeeded"


def test_a_job_says_that_nothing_runs_it(tmp_path):
    with closing(Bench(tmp_path, run_jobs=False)) as bench:
        job = bench.manager.check({"items": [ADD], "name": "März [b]"})(None)
        assert (job.name, job.warnings) == ("März [b]", [])
        assert "tensorops worker" in job.waiting_for
        assert bench.finish(job.id).waiting_for is None


@pytest.mark.slow
def test_the_map_command(tmp_path, capsys):
    fill(tmp_path, "in/a.npy", "in/b.npy", "in/c.npy")
    with Server(tmp_path / "server", "--allow-root", tmp_path) as server, Client(server.url) as client:

        def run(*words):
            return cli.main(["jobs", *words, "--url", server.url]), *capsys.readouterr()

        client.put_program("pick", {"expr": "table[x]"})
        line = ["map", "pick", "in/*.npy", "table=[5, 6]", "-o", "out/{stem}.npy"]
        status, out, err = run(*line, "--name", "first")
        job = client.list_jobs()[0]["id"]
        assert (status, "first" in out, "item 2 (in/c.npy): invalid_value" in err) == (1, True, True)
        assert json.loads(run("results", job, "--failed", "--json")[1])["results"][0]["file"] == "in/c.npy"
        page = server.http.get(f"/v1/jobs/{job}/results?state=succeeded&limit=1&after=0").json()
        assert ([entry["index"] for entry in page["results"]], page["next"]) == ([1], None)
        np.save(tmp_path / "in/c.npy", [0])
        assert run("retry", job, "--watch")[0] == run(*line, "--skip-existing")[0] == 0
        assert [np.load(tmp_path / f"out/{name}.npy").item() for name in "abc"] == [5, 6, 5]
        assert "in quotes" in run("map", "pick", "in/a.npy", "in/b.npy")[2]
        assert "--input" in run("map", "pick", "in/*.npy")[2]

        hours = {"units": "hours since 2000-01-02"}
        write_group(tmp_path / "s.zarr", v=("y x", [[2, 4]], {"scale_factor": 0.5}), w=("y", [1]), t=("y", [0], hours))
        client.put_program("add", {"expr": "x + w"})
        line = ["map", "add", "s*.zarr/v", "w=uri:s.zarr/w", "-o", "out.zarr/{stem}", "--overwrite"]
        assert "w[:, None]" in run(*line)[2]
        for flags, values in (([], [[2, 3]]), (["--no-decode"], [[3, 5]])):
            assert run(*line, "--drop-dims", "--dims", "a,b", *flags)[0] == 0
            assert read_array(tmp_path / "out.zarr/s")[1].tolist() == values
        assert run("map", "add", "s*.zarr/t", "w=0", "-o", "out.zarr/t", "--units", "days since 2000-01-01")[0] == 0
        assert read_array(tmp_path / "out.zarr/t")[:2] == ("y", 1)

        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table({"a": [1], "b": [2]}), tmp_path / "in/t.parquet")
        line = ["map", "add", "in/*.parquet", "w=10", "--array", "b", "--array", "a", "-o", "all.parquet"]
        assert "mode converts an image's colours" in run(*line, "--mode", "RGB")[2]
        assert run(*line)[0] == 0
        assert pq.read_table(tmp_path / "all.parquet").to_pylist() == [{"file": "in/t.parquet", "output": [[12, 11]]}]
