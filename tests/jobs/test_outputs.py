"""An output is what its name and attributes say, or is refused."""

import numpy as np
import pytest
import zarr

from support.stores import read_array, write_group
from tensorops import errors
from tensorops.schemas.codecs import msgpack
from tensorops.service.jobs.queue.job_store import NewItem, NewJob, new_id


def write(values, uri, **options):
    return {"expr": "x", "inputs": {"x": values}, "outputs": [{"uri": uri, **options}]}


@pytest.mark.parametrize("uri", ["o.nc", "o.csv", "o.npz", "o.safetensors", "o.TIF", "o.v2", "o.npy.gz"])
def test_an_ending_that_cannot_be_written(bench, uri):
    with pytest.raises(errors.InvalidRequest, match=r"end it in \.npy or \.zarr"):
        bench.submit(write([1], uri))


def test_an_ending_that_only_one_file_s_stem_gives(bench):
    for name in ("a.npy", "b.nc.npy"):
        bench.saved(name, [1])
    with pytest.raises(errors.InvalidRequest, match=r"'out/b\.nc' ends in"):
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


def test_a_queued_item_with_raw_inputs_and_no_names_is_not_judged_again(bench):
    write_group(bench.root / "g.zarr", a=("y x", [[1, 2], [3, 4]], {"scale_factor": 0.5}))
    outputs = [
        {"uri": "o.nc"},
        {"uri": "g.zarr/file"},
        {"uri": "g.zarr/b", "dims": ["x", "y"], "attrs": {"scale_factor": 0.5, "_FillValue": 2}},
        {"uri": "g.zarr/c", "chunks": [1, 1]},
    ]
    item = {"expr": "x, x, x, x", "inputs": {"x": {"uri": "g.zarr/a", "decode": False, "dims": None}}}
    queued = NewItem(True, bench.manager.blobs.keep(None, [msgpack.encode_to_keep(item | {"outputs": outputs})]), None)
    job = bench.manager.store.add(new_id(), [queued], NewJob(None, {}, None, 0), None)
    assert bench.finish(job.id).state == "succeeded"
    assert np.load(bench.root / "o.nc").tolist() == np.load(bench.root / "g.zarr/file").tolist() == [[1, 2], [3, 4]]
    assert [read_array(bench.root / "g.zarr" / name)[0] for name in "bc"] == ["x y", None]


def test_no_item_replaces_what_another_reads(bench):
    for name in ("a.npy", "b.npy"):
        bench.saved(name, [3])
    item = {"each": {"x": "*.npy"}, "outputs": [{"uri": "{stem}.npy", "overwrite": True}]}
    with pytest.raises(errors.InvalidRequest, match=r"another item reads 'a\.npy'"):
        bench.submit({"expr": "x - first", "inputs": {"first": {"uri": "a.npy"}}, **item})
    assert bench.finish(bench.submit({"expr": "x - 1", **item})).state == "succeeded"
