"""Many files as one input."""

import numpy as np
import pytest
import zarr

from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.service.jobs.files import stacks
from tensorops.service.jobs.items.plans import StreamedPlan

h5py = pytest.importorskip("h5py")

RNG = np.random.default_rng(0)


def over(pattern, expr="x", **options):
    return {"expr": expr, "inputs": {"x": {"uri": pattern, "stack": True, **options}}}


def write_day(path, day, times=(12,), lat=(0.0, 1.0), dtype="f4", name="lat", **attributes):
    with h5py.File(path, "w") as file:
        file["t"], file["time"], file[name] = np.full((len(times), len(lat)), day, dtype), times, lat
        file["t"].attrs.update(attributes)
        file["time"].attrs["units"] = f"hours since 1970-01-{day:02}"
        for axis, scale in zip(file["t"].dims, ("time", name), strict=True):
            axis.attach_scale(file[scale])


@pytest.mark.parametrize("ending", ["npy", "npz", "zarr", "h5"])
def test_any_format_streams_in_sorted_order(bench, ending):
    layers = RNG.integers(0, 99, (5, 90, 100))
    for number in RNG.permutation(len(layers)):
        path, layer = bench.root / f"{number}.{ending}", layers[number]
        if ending == "h5":
            with h5py.File(path, "w") as file:
                file["x"] = layer
        else:
            {"npy": np.save, "npz": np.savez_compressed, "zarr": zarr.save_array}[ending](str(path), layer)
    item = over(f"*.{ending}", "x[1:, 3:5]")
    assert isinstance(bench.plan_of(item), StreamedPlan)
    assert_same_bits(bench.run(item)[0]["data"], layers[1:, 3:5])


def test_the_new_axis_takes_the_times_of_daily_files(bench):
    for day in (1, 2, 3):
        write_day(bench.root / f"day{day}.nc", day, scale_factor=float(day))
    bench.run(over("day*.nc", "x[:, 0], mean(x, axis=0)") | {"outputs": [{"uri": "all.nc"}, {"uri": "mean.nc"}]})
    with h5py.File(bench.root / "all.nc") as file:
        assert file["time"][:].tolist() == [12, 36, 60]
        assert file["output_0"][:, 0].tolist() == [1, 4, 9]
    with h5py.File(bench.root / "mean.nc") as file:
        assert [axis[0].name for axis in file["output_1"].dims] == ["/time", "/lat"]
        assert "units" not in file["time"].attrs


def test_each_file_may_have_many_times_of_its_own(bench):
    for day in (1, 2):
        write_day(bench.root / f"day{day}.nc", day, times=(0, 12))
    assert bench.run(over("day*.nc", "mean(x, axis=[0, 1])"))[0]["data"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ({"lat": (0.0, 1.0, 2.0)}, r"has shape \[1, 3\]"),
        ({"dtype": "f8"}, "has dtype float64"),
        ({"lat": (1.0, 0.0)}, "has other coordinates for 'lat'"),
        ({"name": "y"}, "has the dimensions 'time' and 'y'"),
        ({"times": (-12,)}, r"has the same as '\S*day2\.nc'"),
        ({"units": "days"}, "has the time units 'days'"),
    ],
)
def test_a_file_that_differs_is_named(bench, odd, said):
    (folder := bench.root / ("long" * 20)).mkdir()
    for day in (1, 2, 3, 4):
        write_day(folder / f"day{day}.nc", day, **odd if day == 3 else {})
    with pytest.raises(errors.TensorOpsError, match=rf"day3\.nc' {said}"):
        bench.submit(over(f"{folder}/day*.nc"))
    if "lat'" in said:
        assert bench.run(over(f"{folder}/day*.nc", dims=None))[0]["shape"] == [4, 1, 2]


def test_times_are_converted_for_each_file(bench):
    for day in (1, 2):
        write_day(bench.root / f"day{day}.nc", day)
    with pytest.raises(errors.InvalidTensor, match='"units" on the input converts'):
        bench.submit(over("day*.nc", array="time"))
    found = bench.run(over("day*.nc", array="time", units="days since 1970-01-01"))
    assert found[0]["data"].tolist() == [[0.5], [1.5]]


def test_the_files_are_those_that_match_when_it_runs(bench, monkeypatch):
    for number in (1, 2):
        bench.saved(f"{number}.npy", np.full(10_000, number))
    job, read = bench.submit(over("*.npy", "sum(x)")), stacks.Stack.read
    bench.saved("3.npy", np.full(10_000, 3))

    def read_and_change(stack, box):
        part = read(stack, box)
        monkeypatch.undo()
        bench.saved("1.npy", np.full(10_000, 10))
        return part

    monkeypatch.setattr(stacks.Stack, "read", read_and_change)
    bench.work()
    assert "'1.npy' changed" in bench.state(job).reason
    bench.manager.jobs.cancel(job)
    assert bench.run(over("*.npy", "sum(x)"))[0]["data"] == 150_000


def test_each_with_a_stem_in_a_stacked_pattern(bench):
    for number, stem in enumerate(["a", "[a]"]):
        bench.saved(f"{stem}.npy", 0)
        (bench.root / stem).mkdir()
        for day in range(2 + number):
            bench.saved(f"{stem}/{day}.npy", 1)
    job = bench.submit(over("{stem}/*.npy", "sum(x) + y") | {"each": {"y": "*.npy"}})
    bench.work()
    entries, _ = bench.manager.results(job, 0, 9)
    assert {entry["file"]: entry["outputs"][0]["data"] for entry in entries} == {"a.npy": 2, "[a].npy": 3}


def test_refusals(bench):
    bench.saved("a.npy", 1)
    with pytest.raises(errors.NotFound, match="matches no file"):
        bench.submit(over("b*.npy"))
    with pytest.raises(errors.Forbidden):
        bench.submit(over("../*"))
    with pytest.raises(errors.InvalidRequest, match="a stack goes in inputs"):
        bench.submit({"expr": "x", "each": {"x": {"uri": "*.npy", "stack": True}}})
    for pattern, uri in [("*.npy", "b.npy"), ("**/?.npy", "c/d/b.npy"), ("**", "c/b.npy")]:
        with pytest.raises(errors.InvalidRequest, match="matches the stacked pattern"):
            bench.submit(over(pattern) | {"outputs": [{"uri": uri}]})
    bench.submit(over("*.npy") | {"outputs": [{"uri": "c/b.npy"}]})


def test_no_item_writes_what_another_would_stack(bench):
    for name in ("a.npy", "b.npy", "a-1.npy", "b-1.npy"):
        bench.saved(name, 1)
    own = over("{stem}-*.npy", "x + y") | {"each": {"y": "?.npy"}}
    for items in (
        [{"expr": "1", "outputs": [{"uri": "c.npy"}]}, over("[a-c].npy")],
        [own | {"outputs": [{"uri": "b-{stem}.npy"}]}],
    ):
        with pytest.raises(errors.InvalidRequest, match="matches the stacked pattern"):
            bench.submit(*items)
    bench.submit(own | {"outputs": [{"uri": "c-{stem}.npy"}]})
