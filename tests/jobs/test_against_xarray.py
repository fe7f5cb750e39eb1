"""Jobs on random labelled datasets give what xarray gives, or are refused; and those that line up are not refused."""

import warnings
from contextlib import closing

import numpy as np
import pytest

from support.jobs import Bench
from tensorops import errors
from tensorops.service.jobs.workers import runner

pytestmark = pytest.mark.slow

ENCODINGS = [
    {},
    {"dtype": "float32"},
    {"dtype": "float32", "_FillValue": -999.0},
    {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768},
    {"dtype": "int32", "missing_value": -1},
]
# Ours, then xarray's. `{b}` is b as its user has arranged it, and `{n}` is the number of the axis `d`.
FORMULAS = [
    ("a - {b}", lambda a, b, d: a - b),
    ("where(~mask, a, {b})", lambda a, b, d: a.where(~a.mask, b)),
    ("nanmean(a * {b}, axis={n})", lambda a, b, d: (a * b).mean(d)),
    ("nanmedian(maximum({b}, a), axis={n})", lambda a, b, d: np.maximum(a, b).median(d)),
    ("a / nanmax(a + {b}, axis={n}, keepdims=True)", lambda a, b, d: a / (a + b).max(d)),
    ("cumulative_sum(isnan(a + {b}), axis={n})", lambda a, b, d: (a + b).isnull().astype(int).cumsum(d)),
    ("where(start < end, a, {b})", lambda a, b, d: a.where(a.start < b.end, b)),
    ("end - start", lambda a, b, d: b.end - a.start),
    ("maximum(start, end)", lambda a, b, d: np.maximum(a.start, b.end)),
]


def dataset(xr, rng, coordinates, dims, time_name):
    shape = [len(coordinates[name]) for name in dims]
    values = np.where(rng.random(shape) < 0.1, np.nan, 280 + rng.integers(-99, 99, shape))
    stamps = np.datetime64("2020-01-01", "ns") + rng.integers(0, 2000, shape) * np.timedelta64(1, "h")
    stamps[rng.random(shape) < 0.1] = np.datetime64("NaT")
    variables = {"v": (dims, values), "mask": (dims, rng.random(shape) < 0.5), time_name: (dims, stamps)}
    made = xr.Dataset(variables, {name: coordinates[name] for name in dims})
    made.v.encoding = dict(ENCODINGS[rng.integers(len(ENCODINGS))])
    for name in variables:
        made[name].encoding["chunks"] = (shape[0] // 2, *shape[1:])  # A single chunk would not be streamed.
    if "time" in dims and rng.random() < 0.5:
        made.time.encoding = {"units": "hours since 1900-01-01"}
    return made


@pytest.mark.parametrize("seed", range(18))
def test_a_random_job(tmp_path, monkeypatch, seed):
    import xarray as xr

    rng, is_streamed = np.random.default_rng(seed), seed % 2 == 1
    size, streamed = 28 if is_streamed else 3, []
    grid = {"time": np.arange(size).astype("M8[D]").astype("M8[ns]"), "y": np.arange(size) / 4, "x": np.arange(size)}
    expr, formula = FORMULAS[seed % len(FORMULAS)]
    dims = rng.permutation(list(grid)).tolist()
    own = rng.permutation(dims)[: rng.integers(1, 4)].tolist() if "{b}" in expr and "end" not in expr else dims
    odd, change = str(rng.choice(own)), rng.choice(["none", "none", "reversed", "shifted"])
    moved = {"none": grid[odd], "reversed": grid[odd][::-1], "shifted": grid[odd] + (grid[odd][1] - grid[odd][0])}

    stream = runner.Runner._stream
    monkeypatch.setattr(runner.Runner, "_stream", lambda *given: streamed.append(1) or stream(*given))
    with closing(Bench(tmp_path)) as bench, warnings.catch_warnings():
        stores = [bench.root / "a.zarr", bench.root / "b.zarr"]
        warnings.filterwarnings("ignore", "Consolidated metadata|All-NaN|Mean of empty")
        dataset(xr, rng, grid, dims, "start").to_zarr(stores[0], zarr_format=int(rng.choice([2, 3])))
        dataset(xr, rng, grid | {odd: moved[change]}, own, "end").to_zarr(
            stores[1], zarr_format=int(rng.choice([2, 3]))
        )
        first, second = (xr.open_zarr(store, chunks=None).load() for store in stores)
        along = int(rng.integers(3))
        pair = first.set_coords(["mask", "start"]).v, second.set_coords("end").v

        def run(b, end, /, **options):
            uris = {
                "a": "a.zarr/v",
                "mask": "a.zarr/mask",
                "start": "a.zarr/start",
                "b": "b.zarr/v",
                "end": "b.zarr/end",
            }
            inputs = {
                name: {"uri": uris[name], **options.get(name, {})} for name in uris if len(name) == 1 or name in expr
            }
            text = expr.format(b=b, n=along).replace("end", end)
            bench.run({"expr": text, "inputs": inputs, "outputs": [{"uri": "a.zarr/out", "overwrite": True}]})
            found = xr.open_zarr(stores[0], chunks=None).out.load()
            expected = formula(*xr.align(*pair), dims[along]).reset_coords(drop=True)
            wanted = expected.transpose(*found.dims)
            if found.dtype.kind in "mM":
                xr.testing.assert_equal(found, wanted)
            else:
                xr.testing.assert_allclose(found, wanted, rtol=1e-5)

        # As a careless user would write it.
        try:
            run("b", "end")
        except errors.Unprocessable:
            assert change != "none" or own != dims[-len(own) :] or "end" in expr

        flip = f"[{':, ' * own.index(odd)}::-1]" if change == "reversed" else ""
        order = [own.index(name) for name in dims if name in own]
        arranged = f"permute_dims(b{flip}, axes={order})[{', '.join(':' if name in own else 'None' for name in dims)}]"
        units = {"units": "hours since 2000-01-01"}
        if change == "shifted":
            with pytest.raises(errors.ShapeMismatch, match="different coordinates"):
                run(arranged, "end", start=units, end=units)
        else:
            run(arranged, f"end{flip}", start=units, end=units)
            assert bool(streamed) == is_streamed
