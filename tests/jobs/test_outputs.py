"""An output is what its name and attributes say, or is refused."""

import numpy as np
import pytest
import zarr

from support.stores import read_array, write_group
from tensorops import errors
from tensorops.schemas.codecs import msgpack
from tensorops.service.jobs.items import submission
from tensorops.service.jobs.queue.jobs import new_id
from tensorops.service.store.migrations.documents import stamp


def write(values, uri, **options):
    return {"expr": "x", "inputs": {"x": values}, "outputs": [{"uri": uri, **options}]}


@pytest.mark.parametrize("uri", ["o.h5", "o.csv", "o.npz", "o.safetensors", "o.JPG", "o.v2", "o.npy.gz"])
def test_an_ending_that_cannot_be_written(bench, uri):
    with pytest.raises(errors.InvalidRequest, match=r"end it in \.npy.* or \.zarr"):
        bench.submit(write([1], uri))


def test_an_ending_that_only_one_file_s_stem_gives(bench):
    for name in ("a.npy", "b.h5.npy"):
        bench.saved(name, [1])
    with pytest.raises(errors.InvalidRequest, match=r"'out/b\.h5' ends in"):
        bench.submit({"expr": "x", "each": {"x": "*.npy"}, "outputs": [{"uri": "out/{stem}"}]})


@pytest.mark.parametrize(
    ("values", "uri", "options", "said"),
    [
        ([1, 2], "g.zarr/o", {}, 'add "dims"'),
        ([1, 2], "g.zarr/o", {"chunks": [1]}, 'add "dims"'),
        ([1, 2], "g.zarr/o", {"attrs": {"a": 1}}, 'add "dims"'),
        ([1, 2], "g.zarr/o.zarr", {}, 'add "dims"'),
        ([1, 2], "plain/o.zarr", {}, 'add "dims"'),
        ([1, 2], "g.zarr/o.nc", {"dims": ["n"]}, "only Zarr arrays"),
        ([1, 2], "g.zarr/o.npy", {}, "only Zarr arrays"),
        (1, "g.zarr/n", {"dims": []}, "both a scalar and a dimension"),
        ([1], "g.zarr/o", {"dims": ["total"]}, "both a scalar and a dimension"),
    ],
)
def test_a_group_stays_one_that_xarray_opens(bench, values, uri, options, said):
    write_group(bench.root / uri.split("/")[0], a=("n", [1, 2]), total=("", 3))
    with pytest.raises(errors.Unprocessable, match=said):
        bench.submit(write(values, uri, **options))


def test_a_group_whose_name_has_no_ending(bench):
    write_group(bench.root / "plain", 2, a=("n", [1, 2]))
    bench.run(write({"uri": "plain/a"}, "plain/b"))
    assert zarr.open_group(bench.root / "plain", mode="r")["b"].attrs["_ARRAY_DIMENSIONS"] == ["n"]


@pytest.mark.parametrize(
    "attrs",
    [
        {"scale_factor": 0.01},
        {"add_offset": 5},
        {"_Unsigned": "true"},
        {"_Encoding": "utf-8"},
        {"_ARRAY_DIMENSIONS": ["a", "b"]},
        {"coordinates": ["lat"]},
        {"dtype": "bool"},
        {"dtype": "timedelta64[s]", "units": "days"},
        {"units": "days since 2000-01-01"},
        {"units": "mm since dawn"},
        {"missing_value": "none"},
        {"missing_value": [7, 2]},
        {"_FillValue": 2},
    ],
    ids=str,
)
def test_attributes_that_would_have_xarray_read_something_else(bench, attrs):
    with pytest.raises(errors.Unprocessable, match=next(iter(attrs))):
        bench.run(write([1, 2], "o.zarr", attrs=attrs))
    assert not list(bench.root.iterdir())


def test_a_missing_value_that_does_not_occur(bench):
    bench.run(write([1, 2], "o.zarr", attrs={"_FillValue": 9, "units": "days"}))
    assert read_array(bench.root / "o.zarr")[2] == {"_FillValue": 9, "units": "days"}
    with pytest.raises(errors.OutputMismatch, match="round"):
        bench.run(write([2**60 + 1], "p.zarr", attrs={"_FillValue": 9}))


def test_a_missing_value_that_occurs_in_raw_values(bench):
    write_group(bench.root / "g.zarr", a=("n", [1, 2]))
    with pytest.raises(errors.OutputMismatch, match="_FillValue"):
        bench.run(write({"uri": "g.zarr/a", "decode": False, "dims": None}, "o.zarr", attrs={"_FillValue": 2}))


def test_a_scalar_in_a_group_needs_no_dims(bench):
    bench.run(write(3.5, "g.zarr/total"))
    assert zarr.open_group(bench.root / "g.zarr", mode="r")["total"][()] == 3.5


def test_a_file_with_no_names_among_stores_puts_no_npy_file_in_a_group(bench):
    write_group(bench.root / "in" / "a.zarr", v=("n", [1, 2]))
    (bench.root / "in" / "b.zarr").mkdir()
    zarr.create_array(bench.root / "in" / "b.zarr" / "v", data=np.ones(2))
    job = bench.submit({"expr": "x", "each": {"x": "in/*.zarr/v"}, "outputs": [{"uri": "g.zarr/{stem}"}]})
    assert 'add "dims"' in bench.finish(job).reason
    assert sorted(path.name for path in (bench.root / "g.zarr").iterdir()) == ["a", "zarr.json"]


def run_as_an_earlier_release_s(bench, item):
    queued = submission.Checked(True, msgpack.encode_to_keep(item), ())
    job = bench.manager.jobs.add(new_id("0" * 6), [queued], {"input_bytes": 0}, None)
    assert bench.finish(job.id).state == "succeeded"


def test_an_earlier_release_s_item_reads_times_as_numbers(bench):
    times = {name: ("n", [day], {"units": f"days since 2020-01-0{day}"}) for name, day in (("a", 1), ("b", 3))}
    write_group(bench.root / "g.zarr", **times)
    inputs = {name: {"uri": f"g.zarr/{name}", "decode": True} for name in times}
    outputs = [{"uri": "o.zarr", "attrs": {"_FillValue": 2}}]
    run_as_an_earlier_release_s(bench, {"expr": "b - a", "inputs": inputs, "outputs": outputs})
    written = zarr.open_array(bench.root / "o.zarr", mode="r")
    assert (written.dtype, written[:].tolist(), dict(written.attrs)) == (np.int64, [2], {"_FillValue": 2})


def test_an_earlier_release_s_item_names_its_program_s_outputs_anew(bench, monkeypatch):
    bench.put_program("p", {"expr": "x * 2, x + 1", "outputs": [{"as": "twice"}, {"as": "next"}]})
    monkeypatch.setattr(submission, "stamp", lambda stored: stamp(stored) if "expr" in stored else stored)
    outputs = bench.run({"program": "p", "inputs": {"x": 3}, "outputs": ["next"]})
    assert [(each["name"], each["data"]) for each in outputs] == [("next", 6), ("output_1", 4)]


def test_an_earlier_release_s_item_is_not_judged_again(bench):
    write_group(bench.root / "g.zarr", a=("y x", [[1, 2], [3, 4]], {"scale_factor": 0.5}))
    outputs = [
        {"uri": "o.nc"},
        {"uri": "g.zarr/file"},
        {"uri": "g.zarr/b", "dims": ["x", "y"], "attrs": {"scale_factor": 0.5, "_FillValue": 2}},
        {"uri": "g.zarr/c", "chunks": [1, 1]},
    ]
    run_as_an_earlier_release_s(bench, {"expr": "x, x, x, x", "inputs": {"x": {"uri": "g.zarr/a"}}, "outputs": outputs})
    assert np.load(bench.root / "o.nc").tolist() == np.load(bench.root / "g.zarr/file").tolist() == [[1, 2], [3, 4]]
    assert [read_array(bench.root / "g.zarr" / name)[0] for name in "bc"] == ["x y", None]


def test_no_item_replaces_what_another_reads(bench):
    for name in ("a.npy", "b.npy"):
        bench.saved(name, [3])
    item = {"each": {"x": "*.npy"}, "outputs": [{"uri": "{stem}.npy", "overwrite": True}]}
    with pytest.raises(errors.InvalidRequest, match=r"another item reads 'a\.npy'"):
        bench.submit({"expr": "x - first", "inputs": {"first": {"uri": "a.npy"}}, **item})
    assert bench.finish(bench.submit({"expr": "x - 1", **item})).state == "succeeded"
