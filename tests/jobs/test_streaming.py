"""Items that go by in chunks give what they would have given in one piece."""

import os
import tracemalloc

import numpy as np
import pytest
import zarr

from support.jobs import RASTER
from support.tensors import assert_same_bits
from tensorops import errors, ops
from tensorops.service.jobs import failures
from tensorops.service.jobs.files import sources
from tensorops.service.jobs.items.plans import StreamedPlan
from tensorops.service.jobs.streaming import running

RNG = np.random.default_rng(0)
INPUTS = {
    "x": RNG.integers(-50, 50, (7, 130, 301), np.int32),
    "y": RNG.integers(-50, 50, (130, 301), np.int32),
    "rows": RNG.random(7) < 0.5,
}


def item(bench, expr, inputs=INPUTS, **more):
    return {"expr": expr, "inputs": {name: bench.saved(f"{name}.npy", array) for name, array in inputs.items()}, **more}


@pytest.mark.parametrize(
    "expr",
    [
        "where(x > y, x + y, 0), x * 2",
        "tflite.select(rows, x, 0)",
        "tosa.add(x, y[None])",
        "x[::-2, 5:, None, 300:3:-7] + 1",
        "x[3] - y",
        "sum(stack([y, x[0], -y]), axis=0)",
        "concat([x, x[:, :9]], axis=1) + arange(301)",
        "permute_dims(x, (2, 0, 1))",
        "reshape(x, (7, 130, 7, 43))",
        "sum(x), max(x), min(x, axis=(0, 2)), count_nonzero(x, axis=1), any(x > 48, axis=-1)",
        "x - max(x, axis=0) + sum(y)",
        pytest.param("argmax(x, axis=0), cumulative_sum(x, axis=2), sort(x, axis=1)", marks=pytest.mark.slow),
        "x @ matrix_transpose(y), triu(x), pad(x, 2, mode='reflect'), x[:, [5, 3]]",
        "onnx.MaxPool(astype(x[None], int8), kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])",
        "onnx.ConvInteger(astype(x[None], int8), reshape(astype(y[:14, :9], int8), [2, 7, 3, 3]), pads=[1, 1, 1, 1])",
        "scatter_add(x, [1, 1, 6], y)",
        "argwhere(x > 45)",
        "onnx.NonZero(x > 99)",
        "onnx.NonZero(x[:, ::2] > 0)",
        "x[:0], sum(x[:0], axis=0), sum(x)",
    ],
)
def test_exact_results(bench, expr):
    assert isinstance(bench.plan_of(item(bench, expr)), StreamedPlan)
    expected = ops.evaluate(expr, **INPUTS)
    for output, wanted in zip(
        bench.run(item(bench, expr)), expected if isinstance(expected, tuple) else [expected], strict=True
    ):
        assert_same_bits(output["data"], wanted)


@pytest.mark.parametrize("expr", ["var(x, axis=0)", "mean(x)", "softmax(x / 7, axis=1)"])
def test_float_results(bench, expr):
    assert_same_bits(bench.run(item(bench, expr))[0]["data"], ops.evaluate(expr, **INPUTS))


def stages_of(bench, request):
    return [type(stage).__name__ for stage in bench.plan_of(request).stages]


TABLE = {
    "table": RNG.integers(-9, 9, (20_000, 8), np.int32),
    "q": RNG.integers(-9, 9, (3, 8), np.int32),
    "ids": RNG.integers(-20_000, 20_000, (30, 50)),
}
TABLE["scores"] = np.where(RNG.random((2, 40_000)) < 1e-4, np.nan, RNG.integers(0, 999, (2, 40_000))).astype(np.float32)


@pytest.mark.parametrize(
    ("expr", "kinds"),
    [
        ("top_k(table @ q[0], k=10)", ["TopK"]),
        ("permute_dims(table) @ table", ["Product"]),
        ("table[ids]", ["Gather"]),
        ("histogram(scores, bins=7, range=[0, 900])", ["Scatter"]),
        ("nanmedian(table, axis=1)", ["Stage"]),
        *(
            pytest.param(expr, kinds, marks=pytest.mark.slow)
            for expr, kinds in [
                ("top_k(q @ permute_dims(table), k=5)", ["TopK"]),
                ("top_k(table, k=3, axis=0)", ["TopK"]),
                ("top_k(table, k=3)", ["Stage"]),
                ("top_k(scores, k=400)", ["TopK"]),
                ("onnx.TopK(scores, [12], largest=False)", ["TopK"]),
                ("best = top_k(table @ q[0], k=4); table[best.indices]", ["TopK", "Gather"]),
                ("argmax(concat([table, table, table, table]) @ q[0])", None),
                ("take(table * 2, ids[0])", ["Gather"]),
                ("take(permute_dims(table), ids[:2], axis=1)", None),
                ("take_along_axis(table, abs(table[:, :2]) % 8, axis=1)", None),
                ("take_along_axis(table, ids[:4, :8], axis=0)", None),
                ("quantile(table, [0.1, 0.5], axis=1), median(reshape(table, (8, 100, 200)), axis=0)", None),
                ("histogram(table, bins=5)", None),
                ("histogram(table, [-4, 0, 1, 7], table * 2)", None),
                ("scatter_add(q, abs(table[:, 0]) % 3, table)", None),
            ]
        ),
    ],
)
def test_what_needs_a_long_axis(bench, expr, kinds):
    request, expected = item(bench, expr, TABLE), ops.evaluate(expr, **TABLE)
    assert kinds is None or [kind for kind in stages_of(bench, request) if kind in kinds] == kinds
    for output, wanted in zip(bench.run(request), expected if isinstance(expected, tuple) else [expected], strict=True):
        assert_same_bits(output["data"], wanted)


def test_the_length_of_a_bincount_comes_from_a_first_pass(bench):
    x = RNG.integers(0, 300, 300_000)
    (counts,) = bench.run(item(bench, "bincount(x)", {"x": x}))
    assert_same_bits(counts["data"], np.bincount(x))
    with pytest.raises(errors.InvalidValue, match="negative"):
        bench.run(item(bench, "bincount(x - 1)", {"x": x[:20_000]}))


@pytest.mark.slow
def test_a_store_of_whole_days_is_decoded_once_for_a_median_over_time(bench, monkeypatch):
    stack, reads, read = RNG.random((30, 100, 200), np.float32), [], sources.Zarr.read
    zarr.create_array(bench.root / "s.zarr", data=stack, chunks=(1, 100, 200))
    monkeypatch.setattr(sources.Zarr, "read", lambda source, box: reads.append(len(box[0])) or read(source, box))
    (output,) = bench.run({"expr": "median(x, axis=0)", "inputs": {"x": {"uri": "s.zarr"}}})
    assert_same_bits(output["data"], np.median(stack, axis=0))
    assert sum(reads) == len(stack)


@pytest.mark.slow
def test_a_model_goes_over_its_batch_axis_in_one_pass(bench):
    weights = {"w": RNG.standard_normal((4, 3, 3, 3), np.float32), "v": RNG.standard_normal((4, 10), np.float32)}
    expr = (
        "h = onnx.MaxPool(onnx.Relu(onnx.Conv(x, w, pads=[1, 1, 1, 1])), kernel_shape=[2, 2], strides=[2, 2]); "
        "softmax(onnx.Flatten(onnx.GlobalAveragePool(onnx.Conv(h[:, :3], w, strides=[2, 2]))) @ v, axis=1)"
    )
    declared = {name: {"dtype": "float32", "shape": list(w.shape), "data": w.tobytes()} for name, w in weights.items()}
    bench.put_program("model", {"expr": expr, "inputs": {"x": {"shape": [None, 3, 12, 12]}, **declared}})
    x = RNG.standard_normal((1500, 3, 12, 12), np.float32)
    request = {"program": "model", "inputs": [bench.saved("x.npy", x)]}
    (stage,) = bench.plan_of(request).stages
    assert stage.tasks > 1
    assert_same_bits(bench.run(request)[0]["data"], ops.evaluate(expr, x=x, **weights))


@pytest.mark.parametrize("form", ["fortran", "big-endian", "zarr", "zarr 2", "files"])
@pytest.mark.parametrize("target", ["out.npy", "deep/er/out.zarr"])
@pytest.mark.slow
def test_the_raster_job_from_and_to_every_format(bench, form, target):
    stack = RNG.integers(0, 65536, (9, 200, 300), np.uint16)
    request = item(
        bench,
        RASTER,
        {"stack": {"fortran": np.asfortranarray(stack), "big-endian": stack.astype(">u2")}.get(form, stack)},
    )
    if form.startswith("zarr"):
        zarr.create_array(bench.root / "s.zarr", data=stack, chunks=(1, 64, 128), zarr_format=2 if "2" in form else 3)
        request["inputs"]["stack"] = {"uri": f"file://{bench.root}/s.zarr"}
    elif form == "files":
        days = {f"day{number}": day for number, day in enumerate(stack)}
        request = item(bench, RASTER.replace("stack", f"stack([{', '.join(days)}])"), days)
    (output,) = bench.run({**request, "outputs": [{"uri": target}]})
    assert (output["uri"], output["shape"], "data" in output) == (target, [200, 300], False)
    written = np.load(bench.root / target) if target.endswith("npy") else zarr.open_array(bench.root / target)[...]
    assert_same_bits(written, ops.evaluate(RASTER, stack=stack))
    assert not list(bench.root.rglob("*.partial"))
    assert not list(bench.manager.settings.data_dir.glob("jobs/*/work/*"))


@pytest.mark.slow
def test_memory_stays_within_the_budget(bench):
    bench.settings.job_memory_bytes = budget = 2**25
    request = item(bench, RASTER, {"stack": np.ones((100, 500, 500), np.uint16)})
    job = bench.submit({**request, "outputs": [{"store": "mean"}]})
    tracemalloc.start()
    try:
        bench.work()
        assert tracemalloc.get_traced_memory()[1] < budget
    finally:
        tracemalloc.stop()
    assert bench.manager.result(job, 0)["outputs"][0]["ref"] == "mean"
    assert (bench.manager.tensors.get("mean").tensor.array == 1).all()


def test_what_cannot_stream_runs_if_it_fits_and_is_else_refused_with_the_reason(bench):
    assert_same_bits(bench.run(item(bench, "y @ permute_dims(y)"))[0]["data"], INPUTS["y"] @ INPUTS["y"].T)
    large = {"x": np.ones((1200, 1200), np.int32)}
    for expr, reason in [("sort(reshape(x, -1))", "sort"), ("argwhere(x) + 1", "depends on data")]:
        with pytest.raises(
            errors.LimitExceeded, match=f"cannot stream, because .*{reason}.*TENSOROPS_JOB_MEMORY_BYTES"
        ):
            bench.submit(item(bench, expr, large))


def test_a_value_check_fails_the_item_and_nothing_is_written(bench):
    x = np.zeros((600, 600), np.int32)
    x[-1, -1] = 2**31 - 1
    with pytest.raises(errors.UnpredictableResult):
        bench.run(item(bench, "tosa.add(x, 1)", {"x": x}, outputs=[{"uri": "out.npy"}]))
    assert [path.name for path in bench.root.iterdir()] == ["x.npy"]


@pytest.mark.parametrize("changes", [False, True])
def test_a_later_attempt_resumes_unless_the_input_has_changed(bench, monkeypatch, changes):
    monkeypatch.setattr(failures, "pause_after", lambda *_: 0)
    job, done, run = bench.submit(item(bench, "x + 1")), [], running.Tasks.run

    def failing_once(tasks, number, backend):
        done.append(number)
        if done.count(5) == 1 and number == 5:
            raise errors.Unavailable("for a moment")
        run(tasks, number, backend)

    monkeypatch.setattr(running.Tasks, "run", failing_once)
    bench.worker._serve(bench.leases.take())
    x = -INPUTS["x"] if changes else INPUTS["x"]
    if changes:
        bench.saved("x.npy", x)
    bench.work()
    assert done.count(0) == 1 + changes
    assert_same_bits(bench.manager.result(job, 0)["outputs"][0]["data"], x + 1)


class TestPlaces:
    def test_nothing_leads_out_of_a_root(self, bench, tmp_path):
        np.save(tmp_path / "secret.npy", [1])
        (tmp_path / "root-two").mkdir()
        (bench.root / "link.npy").symlink_to(tmp_path / "secret.npy")
        (bench.root / "folder").symlink_to(tmp_path)
        zarr.create_array(bench.root / "z.zarr", shape=(1,), dtype="i8")
        (bench.root / "z.zarr/0").symlink_to(tmp_path / "secret.npy")
        outside = [
            "../secret.npy",
            f"{tmp_path}/secret.npy",
            f"file://{bench.root}/%2e%2e/secret.npy",
            "link.npy",
            "folder/secret.npy",
        ]
        outside += [f"{tmp_path}/root-two/x.npy", "a\0b", "s3://bucket/x.npy", "memory://x.npy", "zip::file:///x.npy"]
        for uri in outside:
            for request in ({"inputs": [{"uri": uri}]}, {"inputs": [1], "outputs": [{"uri": uri, "overwrite": True}]}):
                with pytest.raises(errors.Forbidden):
                    bench.submit({"op": "abs", **request})
        with pytest.raises(errors.Forbidden):
            bench.submit({"op": "abs", "inputs": [{"uri": "z.zarr"}]})

    def test_a_link_made_after_the_submission_does_not_either(self, bench, tmp_path):
        job = bench.submit({"op": "abs", "inputs": [1], "outputs": [{"uri": "later/x.npy"}]})
        (bench.root / "later").symlink_to(tmp_path)
        bench.work()
        with pytest.raises(errors.Forbidden):
            bench.manager.result(job, 0)

    def test_what_is_not_a_tensor(self, bench):
        (bench.root / "text.npy").write_text("1,2")
        os.mkfifo(bench.root / "pipe.npy")
        for uri, error in [
            ("none.npy", errors.NotFound),
            ("text.npy", errors.InvalidTensor),
            ("pipe.npy", errors.InvalidTensor),
            (".", errors.InvalidTensor),
        ]:
            with pytest.raises(error):
                bench.submit({"op": "abs", "inputs": [{"uri": uri}]})

    @pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
    def test_an_output_replaces_only_with_overwrite(self, bench, name):
        def write(value, **flags):
            return {"op": "abs", "inputs": [[value]], "outputs": [{"uri": name, **flags}]}

        first, racing = bench.submit(write(1)), bench.submit(write(2))
        bench.work()
        assert bench.manager.result(first, 0)
        for refused in (lambda: bench.manager.result(racing, 0), lambda: bench.submit(write(3))):
            with pytest.raises(errors.Conflict, match="overwrite"):
                refused()
        bench.run(write(4, overwrite=True))
        assert bench.run({"op": "abs", "inputs": [{"uri": name}]})[0]["data"].tolist() == [4]

    def test_a_path_that_can_never_work_is_refused_and_not_waited_for(self, bench):
        (bench.root / "loop").symlink_to(bench.root / "loop")
        for request in (
            {"inputs": [{"uri": "loop"}]},
            {"inputs": [bench.saved("x.npy", [1])], "outputs": [{"uri": "x.npy/y.npy"}]},
        ):
            with pytest.raises((errors.NotFound, errors.Forbidden)):
                bench.submit({"op": "abs", **request})

    def test_a_folder_of_other_things_is_never_replaced(self, bench):
        (bench.root / "mine.zarr/notes").mkdir(parents=True)
        with pytest.raises(errors.Conflict, match="never replaced"):
            bench.submit({"op": "abs", "inputs": [1], "outputs": [{"uri": "mine.zarr", "overwrite": True}]})
