"""Dimension names and coordinates: what lines up runs, and what does not is refused with its remedy."""

import re
import shutil
from contextlib import closing

import numpy as np
import pytest

from support.jobs import Bench
from support.stores import read_array, write_group
from tensorops import errors, ops

RNG = np.random.default_rng(0)
Y, X = np.array([0.1, 0.2, 0.3, 0.4]), np.arange(4) * 10
ARRAYS = {
    # name: store, dims, values
    "a": ("main", "y x", RNG.random((4, 4))),
    "b": ("main", "y x", RNG.random((4, 4))),
    "t": ("main", "x y", RNG.random((4, 4))),
    "w": ("main", "y", RNG.random(4)),
    "v": ("main", "x", RNG.random(4)),
    "cube": ("main", "time y x", RNG.random((4, 4, 4))),
    "other": ("main", "row column", RNG.random((4, 4))),
    "twin": ("twin", "y x", RNG.random((4, 4))),
    "south": ("south", "y x", RNG.random((4, 4))),
    "late": ("late", "y x", RNG.random((4, 4))),
    "bare": ("bare", "y x", RNG.random((4, 4))),
    "lat": ("renamed", "latitude x", RNG.random((4, 4))),
    "coarse": ("coarse", "y x", RNG.random((2, 4))),
    "may": ("may", "time y x", RNG.random((1, 4, 4))),
    "june": ("june", "time y x", RNG.random((1, 4, 4))),
    "both": ("both", "time y x", RNG.random((2, 4, 4))),
}
COORDINATES = {
    "main": {"y": Y, "x": X, "time": np.arange(4), "rank": [1, 2, 3, 4]},
    "twin": {"y": Y.astype(np.float32), "x": X.astype(np.float64)},
    "south": {"y": Y[::-1], "x": X},
    "late": {"y": [0.2, 0.3, 0.4, 0.5], "x": X},
    "bare": {},
    "renamed": {"latitude": Y[::-1]},
    "coarse": {"y": [0.15, 0.35]},
    "may": {"time": [5]},
    "june": {"time": [6]},
    "both": {"time": [5, 6]},
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    with closing(Bench(tmp_path_factory.mktemp("labels"))) as bench:
        for store, coordinates in COORDINATES.items():
            arrays = {name: (dims, values) for name, (own, dims, values) in ARRAYS.items() if own == store}
            arrays |= {name: (name, values) for name, values in coordinates.items()}
            write_group(bench.root / f"{store}.zarr", 2 if store in ("twin", "south") else 3, **arrays)
        yield bench


@pytest.fixture
def out(stores):
    """Removes the outputs named `out`."""
    yield
    for path in (*stores.root.glob("*.zarr/out"), *stores.root.glob("out.zarr")):
        shutil.rmtree(path)


def item(expr, output=None, **options):
    names = [name for name in ARRAYS if re.search(rf"\b{name}\b", expr)]
    inputs = {name: {"uri": f"{ARRAYS[name][0]}.zarr", "array": name, **options} for name in names}
    return {"expr": expr, "inputs": inputs, "outputs": [output] if output else []}


def by_position(expr):
    return ops.evaluate(expr, **{name: ARRAYS[name][2] for name in item(expr)["inputs"]})


ANOMALY = "reshape(reshape({0}, shape=[2, 2, 4]) - mean(reshape({0}, shape=[2, 2, 4]), axis=0), shape=[4, 4])"


@pytest.mark.parametrize(
    ("expr", "remedy"),
    [
        ("a + t", "permute_dims(t, axes=[1, 0])"),
        ("a * w", "w[:, None]"),
        ("cube * w", "w[:, None]"),
        ("a - mean(a, axis=1)", "<from a>[:, None]"),
        ("mean(a, axis=0, keepdims=True) * w", "w[:, None]"),
        ("median(cube, axis=0) - t", "permute_dims"),
        ("where(w[:, None] > 0, v, w)", "w[:, None]"),
        ("where(a > 0, 1, t)", "permute_dims"),
        ("other + a + t", "permute_dims"),
        ("stack(a, t)", "permute_dims(t, axes=[1, 0])"),
        ("stack(a, south)", "south[::-1]"),
        ("tensordot(a, b[:, ::-1])", "b[:, ::-1]"),
        ("concat(a, t)", "permute_dims"),
        ("sort(a, axis=0) + t", "permute_dims"),
        ("a @ b", "transpose"),
        ("a @ w", "transpose"),
        ("tensordot(a, t)", "transpose"),
        ("einsum('ij,ij->', a, t)", "permute_dims"),
        ("reshape(a, shape=[16]) + reshape(t, shape=[16])", "transpose"),
        ("reshape(reshape(a, shape=[16]), shape=[4, 4]) + t", "permute_dims"),
        ("a[t > 0.5]", "transpose"),
        ("a[v > 0.5]", "a[:, i]"),
        ("a[w > 0.5] + t[w > 0.5]", "'y'"),
        ("histogram(a, weights=t).hist", "permute_dims"),
        ("setitem(cube, t, key=[0])", "permute_dims"),
        ("setitem(cube, w, key=[0])", "w[:, None]"),
        ("setitem(a, south[:2], key=[[0, 2, None]])", "different coordinates"),
        ("a + south", "south[::-1]"),
        ("t + permute_dims(south)", "south[::-1]"),
        ("a + lat", "lat[::-1]"),
        ("w @ south", "south[::-1]"),
        ("a[::-1] + b", "opposite directions"),
        ("a[::-1] + twin", "opposite directions"),
        ("south[a > 0.5]", "opposite directions"),
        ("south[argmax(a, axis=0)]", "'y'"),
        ("take_along_axis(south, argsort(a, axis=1), axis=1)", "opposite directions"),
        ("a[w > 0.5] + late[w > 0.5]", "different coordinates"),
        ("diff(a, axis=0) + diff(south, axis=0)", "opposite directions"),
        ("bare + a + south", "opposite directions"),
        ("a + late", "different coordinates"),
        (ANOMALY.format("a") + " + late", "different coordinates"),
        (ANOMALY.format("south") + " + a", "opposite directions"),
        ("a[1:] + twin[:-1]", "different coordinates"),
        ("a[[1, 0, 2, 3]] + twin", "different coordinates"),
        ("mean(reshape(south, shape=[2, 2, 4]), axis=1) - coarse", "opposite directions"),
        ("june - may", "indexing it with 0"),
        ("both - may", "indexing it with 0"),
        ("concat(june, may) - both", "opposite directions"),
    ],
)
def test_what_does_not_line_up_is_refused(stores, expr, remedy):
    with pytest.raises(errors.ShapeMismatch, match=re.escape(remedy)):
        stores.submit(item(expr))


@pytest.mark.parametrize(
    ("expr", "dims"),
    [
        ("a + permute_dims(t, axes=[1, 0])", "y x"),
        ("v * cube * w[:, None]", "time y x"),
        ("w[:, None] * v", "y x"),
        ("w[:, None] - w", None),
        ("a + other", "y x"),
        ("a + twin + bare", "y x"),
        ("south[::-1] + a", "y x"),
        ("a[1:] + late[:-1]", "y x"),
        ("a[[3, 2, 1, 0]] + south", "y x"),
        ("a[1:] - a[:-1] + twin[1:]", "y x"),
        ("a[1:] * b[:-1]", "y x"),
        ("a + a[::-1]", "y x"),
        ("diff(a, axis=0) - diff(south[::-1], axis=0)", "y x"),
        ("sort(a, axis=0) - sort(south, axis=0)", "y x"),
        ("cube - cube[:1] - mean(both, axis=0, keepdims=True)", "time y x"),
        ("mean(cube, axis=1, keepdims=True)", "time y x"),
        ("june[0] - may[0]", "y x"),
        ("sum(may, axis=1)", "time x"),
        ("concat(may, june) - both", "time y x"),
        ("nanmedian(cube, axis=1)", "time x"),
        ("quantile(cube, 0.3, axis=[0, 2])", "y"),
        ("top_k(cube, k=2, axis=0).values", "time y x"),
        ("cube @ v", "time y"),
        ("w @ a", "x"),
        ("einsum('tyx,y->xt', cube, w)", "x time"),
        ("tensordot(cube, a)", "time"),
        ("setitem(a, south[:1:-1], key=[[0, 2, None]])", "y x"),
        ("w[argmax(cube, axis=1)]", "time x"),
        ("a[w > 0.5] * twin[w > 0.5]", "y x"),
        ("reshape(a, shape=[2, 2, 4])", None),
        (ANOMALY.format("a"), "y x"),
        (ANOMALY.format("south[::-1]") + "[1:] + late[:-1]", "y x"),
        ("mean(reshape(a, shape=[2, 2, 4]), axis=1) - coarse", "y x"),
        ("repeat(coarse, 2, axis=0) - a", "y x"),
    ],
)
@pytest.mark.usefixtures("out")
@pytest.mark.slow
def test_what_lines_up_runs_and_keeps_its_names(stores, expr, dims):
    stores.run(item(expr, {"uri": "out.zarr"}))
    names, values, _ = read_array(stores.root / "out.zarr")
    assert names == dims
    np.testing.assert_allclose(values, by_position(expr), rtol=1e-12)


@pytest.mark.usefixtures("out")
def test_without_dims_everything_goes_by_position(stores):
    stores.run(item(expr := "a + t * south * w", {"uri": "main.zarr/out", "dims": ["x", "y"]}, dims=None))
    names, values, _ = read_array(stores.root / "main.zarr/out")
    assert (names, values.tolist()) == ("x y", by_position(expr).tolist())


SMOOTHED = "onnx.Conv(reshape({}, shape=[1, 1, 4, 4]), ones(shape=[2, 1, 3, 3]), pads=[1, 1, 1, 1])[0, 0]"


@pytest.mark.parametrize(
    ("expr", "dims", "said"),
    [
        ("a", ["x", "y"], "named 'y', 'x'"),
        ("a", ["row", "column"], "named 'y', 'x'"),
        ("w[:, None] * ones(shape=4)", ["x", "y"], "named 'y', none"),
        ("a[::-1]", None, "flip that axis"),
        ("south", None, "flip that axis"),
        ("south", ["y", "x"], "flip that axis"),
        ("lat[::-1][::-1, :]", ["y", "x"], "named 'latitude'"),
        (SMOOTHED.format("south"), None, "flip that axis"),
        ("late", None, "another group"),
        ("roll(a, shift=1, axis=1)", None, "another group"),
        ("pad(a[:-1], [[1, 0], [0, 0]])", None, "another group"),
        ("sort(a)", None, "another group"),
        ("a[argsort(w)]", None, "another group"),
        ("a[1:]", None, "another name"),
    ],
)
@pytest.mark.slow
def test_an_output_is_not_put_under_other_names_or_coordinates(stores, expr, dims, said):
    with pytest.raises(errors.OutputMismatch, match=said):
        stores.submit(item(expr, {"uri": "main.zarr/out", "dims": dims}))


@pytest.mark.parametrize(
    ("expr", "dims"),
    [
        ("south[::-1]", None),
        ("twin", None),
        ("bare", None),
        ("a - roll(a, shift=1, axis=1)", None),
        ("diff(a, a[:1], axis=0)", None),
        ("concat(a[1:2] - a[:1], (a[2:] - a[:-2]) / 2, a[-1:] - a[-2:-1])", None),
        ("concat(a[:2], twin[2:])", None),
        ("argsort(argsort(a))", None),
        ("cumulative_sum(a, axis=0)", None),
        (SMOOTHED.format("south[::-1]"), None),
        ("a[1:] - a[:-1]", ["between", "x"]),
        ("sort(a)", ["y", "rank"]),
        ("permute_dims(a) @ a", ["x", "x2"]),
    ],
)
@pytest.mark.usefixtures("out")
@pytest.mark.slow
def test_an_output_that_lies_at_a_group_s_coordinates(stores, expr, dims):
    stores.run(item(expr, {"uri": "main.zarr/out", "dims": dims}))
    assert read_array(stores.root / "main.zarr/out")[0] == " ".join(dims or ["y", "x"])


def test_a_central_difference_around_the_globe_lies_at_its_coordinates(bench):
    write_group(bench.root / "g.zarr", lon=("lon", np.arange(6) * 60), u=("lon", u := RNG.random(6)))
    inputs, outputs = {"u": {"uri": "g.zarr/u"}}, [{"uri": "g.zarr/slope"}]
    with pytest.raises(errors.OutputMismatch, match="another group"):
        bench.submit({"expr": "roll(u, shift=2) - roll(u, shift=1)", "inputs": inputs, "outputs": outputs})
    bench.run({"expr": "roll(u, shift=-1) - roll(u, shift=1)", "inputs": inputs, "outputs": outputs})
    assert read_array(bench.root / "g.zarr/slope")[1].tolist() == (np.roll(u, -1) - np.roll(u, 1)).tolist()


def test_a_program_is_checked_with_each_file(stores):
    stores.put_program("anomaly", {"expr": "x - mean"})
    for name in ("twin", "south"):
        shutil.copytree(stores.root / f"{name}.zarr", folder := stores.root / f"days/{name}.zarr")
        (folder / name).rename(folder / "x_")
    each = {"program": "anomaly", "each": {"x": "days/*.zarr/x_"}, "inputs": {"mean": {"uri": "main.zarr/a"}}}
    job = stores.finish(stores.submit(each))
    assert (job.progress.done, job.progress.failed, "opposite directions" in job.reason) == (1, 1, True)


@pytest.mark.parametrize("expr", ["bincount(n)[0] * (a + t)", "zeros(shape=1)[bincount(n)[0] * 0] + a * t"])
@pytest.mark.slow
def test_an_item_that_only_the_worker_can_plan_is_checked_there(stores, expr):
    request = item(expr)
    request["inputs"]["n"] = stores.saved("n.npy", np.zeros(100_000, np.int64))
    job = stores.submit(request)
    assert "permute_dims" in stores.finish(job).reason


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (([1, 2], {"units": "degrees_north"}), ([1.0, 2.0], {"units": "degree_N"}), True),
        (([1, 2], {"units": "m"}), ([1, 2], {}), True),
        (([1, 2], {"units": "nm"}), ([1, 2], {"units": "nanometers"}), True),
        (([1, 2], {"units": "Pa"}), ([1, 2], {"units": "hPa"}), False),
        (([1, 2], {"units": "m"}), ([1, 2], {"units": "km"}), False),
        (([2, 4], {"scale_factor": 0.5}), ([1, 2], {}), True),
        ((["a", "bc"], {}), ([b"a", b"bc"], {}), True),
        ((["a", "b"], {}), (["b", "a"], {}), False),
        ((["1", "2"], {}), ([1, 2], {}), False),
        (([0, 1], {"units": "days since 2000-01-02"}), ([24.0, 48.0], {"units": "hours since 2000-1-1"}), True),
        (([0, 1], {"units": "days since 2000-01-02"}), (np.array(["2000-01-02", "2000-01-03"], "M8[ns]"), {}), True),
        (([0, 1], {"units": "days since 2000-01-02"}), ([0, 1], {"units": "days since 2000-01-01"}), False),
        (
            ([0, 1], {"units": "days since 1970-01-01"}),
            ([0, 1], {"units": "days since 1970", "calendar": "noleap"}),
            False,
        ),
        (([0, 1], {"units": "months since 2000-01-01"}), ([0, 1], {"units": "months since 2001-01-01"}), False),
        (([0, 1], {"units": "days"}), ([0, 24], {"units": "hours"}), True),
    ],
)
@pytest.mark.slow
def test_coordinates_are_compared_by_what_they_stand_for(bench, first, second, is_same):
    for store, coordinate in (("p", first), ("q", second)):
        write_group(bench.root / f"{store}.zarr", 2, n=("n", *coordinate), v=("n", [1, 2]))
    request = {"op": "add", "inputs": [{"uri": "p.zarr/v"}, {"uri": "q.zarr/v"}]}
    if is_same:
        assert bench.run(request)[0]["data"].tolist() == [2, 4]
    else:
        with pytest.raises(errors.ShapeMismatch, match="dimension 'n'"):
            bench.submit(request)


def test_a_subgroup_has_the_coordinates_of_the_groups_around_it(bench):
    write_group(bench.root / "p.zarr", n=("n", [1, 2]))
    write_group(bench.root / "p.zarr/inner", v=("n", [1, 2]))
    write_group(bench.root / "q.zarr", n=("n", [2, 1]), v=("n", [1, 2]))
    with pytest.raises(errors.ShapeMismatch, match="opposite"):
        bench.submit({"op": "add", "inputs": [{"uri": "p.zarr/inner/v"}, {"uri": "q.zarr/v"}]})
    with pytest.raises(errors.OutputMismatch, match="flip"):
        bench.submit({"op": "abs", "inputs": [{"uri": "q.zarr/v"}], "outputs": [{"uri": "p.zarr/new/v"}]})
