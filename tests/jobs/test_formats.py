"""Archives as inputs, and Zarr groups there and back with xarray."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
import safetensors.numpy
import zarr

from support import backing
from support.jobs import Bench
from support.stores import add_array
from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.service.jobs.files import archives, zarr_groups
from tensorops.service.store.files.paths import StoragePath

RNG = np.random.default_rng(0)
PACKED = {"dtype": "int16", "scale_factor": 1e-4, "add_offset": 0.25, "_FillValue": -9999}


@pytest.fixture(scope="module")
def xr():
    """Imported only for the slow tests that use it."""
    import xarray

    return xarray


def write(dataset, store, **options):
    with warnings.catch_warnings(action="ignore"):  # Zarr says that format 3 has no consolidated metadata yet.
        dataset.to_zarr(store, **options)


def same(x, **more):
    return {"expr": "x", "inputs": {"x": x}, **more}


@pytest.mark.parametrize("rows", [3, pytest.param(900, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["npz", "compressed", "safetensors"])
def test_one_array_of_several(bench, monkeypatch, kind, rows):
    monkeypatch.setattr(archives, "_PIECE_BYTES", 2**16)
    x, path = RNG.integers(0, 99, (rows, 100)), bench.root / "a.npz"
    if kind == "safetensors":
        safetensors.numpy.save_file({"other": np.ones(3), "x": x}, path)
    else:
        (np.savez if kind == "npz" else np.savez_compressed)(
            path, other=np.ones(3), x=np.asfortranarray(x.astype(">i8"))
        )
    assert_same_bits(bench.run(same({"uri": "a.npz", "array": "x"}))[0]["data"], x)
    for array, error in ((None, errors.InvalidTensor), ("y", errors.NotFound)):
        with pytest.raises(error, match=r"holds '(other|x)' and"):
            bench.submit(same({"uri": "a.npz", "array": array}))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(errors.InvalidTensor):
        bench.submit(same({"uri": "a.npz", "array": "x"}))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("size", "expr"), [(10_000, "max(x)"), (200_000, "max(x)"), (200_000, "x[0]")])
def test_the_checksum_of_a_large_array_is_checked(tmp_path, monkeypatch, save, size, expr):
    monkeypatch.setattr(archives, "_PIECE_BYTES", 2**14)
    with closing(Bench(tmp_path, job_memory_bytes=2**23)) as bench:
        save(path := bench.root / "a.npz", x=RNG.random(size))
        content = bytearray(path.read_bytes())
        content[len(content) * 3 // 4] ^= 0x40
        path.write_bytes(content)
        with pytest.raises(errors.InvalidTensor, match="damaged"):
            bench.run({"expr": expr, "inputs": {"x": {"uri": "a.npz"}}})


def test_a_flipped_bit_and_a_pickle_in_an_archive(bench):
    np.savez(path := bench.root / "a.npz", x=np.full(4000, 7, np.int64), objects=np.array([{}]))
    content = bytearray(path.read_bytes())
    content[30_000] ^= 1
    path.write_bytes(content)
    for array, said in (("x", "damaged"), ("objects", "Python objects")):
        with pytest.raises(errors.InvalidTensor, match=said):
            bench.submit(same({"uri": "a.npz", "array": array}))


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_decoding_is_xarray_s(bench, xr, zarr_format):
    encodings = [
        PACKED,
        {"dtype": "int16", "scale_factor": np.float32(0.01), "_FillValue": 0},
        {"dtype": "int32", "add_offset": 3, "missing_value": -1},
        {"dtype": "uint8", "_FillValue": 255},
        {"dtype": "int64", "_FillValue": -1},
        {"dtype": "float32", "_FillValue": 1e20},
        {"dtype": "int8", "_Unsigned": "true", "_FillValue": -1, "scale_factor": 0.01},
        {"dtype": "float32"},
        {"dtype": "float32", "scale_factor": 0.1},
        {"dtype": "float32", "add_offset": 0.1, "_FillValue": None},
        {"dtype": "float16", "_FillValue": -1},
    ]
    dataset = xr.Dataset({f"v{n}": ("t", [0.0, 0.5, np.nan, 2.0]) for n in range(len(encodings))})
    for name, encoding in zip(dataset, encodings, strict=True):
        dataset[name].encoding = encoding
    dataset["several"] = xr.DataArray(np.int16([1, 2, 3, 0]), dims="t", attrs={"missing_value": [1, 3]})
    dataset["flags"] = ("t", [True, False, True, False])
    dataset["mask"] = xr.DataArray(np.int8([1, 0, 1, 0]), dims="t", attrs={"dtype": "bool"})
    dataset["hours"] = xr.DataArray([1, 2, 3, 0], dims="t", attrs={"units": "hours"})
    write(dataset, bench.root / "in.zarr", zarr_format=zarr_format)
    with warnings.catch_warnings(action="ignore"):
        expected = xr.open_zarr(bench.root / "in.zarr").load()
    for name in expected:
        (output,) = bench.run(same({"uri": "in.zarr", "array": name}))
        assert_same_bits(output["data"], expected[name].values)


def test_packed_values_are_decoded_unless_raw_ones_are_asked_for(bench):
    group = zarr.create_group(bench.root / "a.zarr", zarr_format=2)
    add_array(group, "v", np.int16([4, 0]), attributes={"scale_factor": 0.5})
    for options, values in (({}, [2, 0]), ({"decode": False}, [4, 0]), ({"decode": True}, [2, 0])):
        assert bench.run({"expr": "x", "each": {"x": {"uri": "*.zarr/v", **options}}})[0]["data"].tolist() == values
    with pytest.raises(errors.InvalidRequest, match="decode"):
        bench.submit(same({"uri": "a.zarr/v", "decode": None}))


@pytest.mark.parametrize("fill_value", [0, 1])
def test_the_fill_value_of_a_plain_array_is_not_missing(bench, fill_value):
    zarr.create_array(bench.root / "a.zarr", data=np.int16([0, 1]), fill_value=fill_value, zarr_format=2)
    assert_same_bits(bench.run(same({"uri": "a.zarr"}))[0]["data"], np.int16([0, 1]))


def there_and_back(bench, xr, root, zarr_format):
    values = np.where(RNG.random((12, 90, 120)) < 0.2, np.nan, RNG.random((12, 90, 120)))
    dataset = xr.Dataset(
        {"ndvi": (("time", "y", "x"), values), "clear": (("time", "y", "x"), RNG.random(values.shape) < 0.4)},
        {"y": np.arange(90.0), "x": np.arange(120.0)},
    )
    store = f"{root}/scenes.zarr"
    write(dataset, store, zarr_format=zarr_format, encoding={"ndvi": {**PACKED, "chunks": (4, 30, 60)}})
    inputs = {name: {"uri": "scenes.zarr", "array": name} for name in dataset}
    described = {"chunks": [32, 500], "attrs": {"units": "1"}}
    outputs = [{"uri": f"{name}.zarr/median", **described} for name in ("scenes", "new")]
    job = bench.submit(
        {"expr": "m = nanmedian(where(clear, ndvi, nan), axis=0); m, m", "inputs": inputs, "outputs": outputs}
    )
    ended = bench.finish(job)
    assert (ended.state, ended.warnings) == ("succeeded", []), ended.reason
    after = xr.open_zarr(store, consolidated=True).load()
    with warnings.catch_warnings(action="ignore"):  # Some pixels are never clear.
        expected = after.ndvi.where(after.clear).median("time")
    xr.testing.assert_equal(after["median"], expected)
    assert (after["median"].attrs, after["median"].encoding["chunks"]) == ({"units": "1"}, (32, 120))
    xr.testing.assert_identical(xr.open_zarr(store, consolidated=False).load(), after)
    assert zarr.open_array(f"{store}/median", mode="r").metadata.zarr_format == zarr_format
    assert_same_bits(xr.open_zarr(f"{root}/new.zarr")["median"].values, expected.values)


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_masked_median_over_time(bench, xr, zarr_format):
    there_and_back(bench, xr, bench.root, zarr_format)


@pytest.mark.slow
@pytest.mark.servers
def test_the_same_in_s3_with_dask(tmp_path, xr):
    with ExitStack() as stack:
        fs = stack.enter_context(backing.s3(tmp_path))
        address, _ = stack.enter_context(backing.dask_cluster(tmp_path))
        shared = {"object_store": "s3://bucket/jobs", "dask_scheduler": address, "job_memory_bytes": 2**24}
        root = "s3://bucket/data"
        bench = stack.enter_context(closing(Bench(tmp_path, allow_root=[root], **shared)))
        there_and_back(bench, xr, root, 2)  # The groups that it makes, and those below, are of format 3.
        assert "Receive client connection" in (tmp_path / "scheduler.log").read_text()

        for number in range(6):
            with fs.open(f"{root}/in/{number % 2}/{number:02}.npz", "wb") as file:
                np.savez(file, x=[number])
        output = {"uri": "many.zarr/{stem}", "dims": ["one"], "skip_existing": True}
        for _ in range(2):
            ended = bench.finish(bench.submit({"expr": "x", "each": {"x": "in/**/*.npz"}, "outputs": [output]}))
            assert ended.state == "succeeded", ended.reason
        many = xr.open_zarr(f"{root}/many.zarr", consolidated=True).load()
        assert {name: array.item() for name, array in many.items()} == {f"{n:02}": n for n in range(6)}

        days = xr.DataArray(RNG.random((2, 200, 300)), {"time": xr.date_range("2024", periods=2)}, ["time", "y", "x"])
        for day, engine in enumerate(["scipy", "h5netcdf"]):
            fs.pipe(f"{root}/day{day}.nc", bytes(days[[day]].to_dataset(name="t").to_netcdf(engine=engine)))
        stacked = {"uri": "day*.nc", "array": "t", "stack": True}
        bench.run({"expr": "t[:, 0]", "inputs": {"t": stacked}, "outputs": [{"uri": "all.nc"}]})
        xr.testing.assert_equal(xr.load_dataarray(fs.cat(f"{root}/all.nc")), days)

        table = RNG.integers(0, 9, (40_000, 8))
        with fs.open(f"{root}/table.npz", "wb") as file:
            np.savez_compressed(file, table=table)
        expr = "t[top_k(t[:, 0], k=3).indices], bincount(t[:, 1]), permute_dims(t) @ t"
        found = bench.run({"expr": expr, "inputs": {"t": {"uri": "table.npz"}}})
        for output, wanted in zip(
            found, [table[table[:, 0] == 8][:3], np.bincount(table[:, 1]), table.T @ table], strict=True
        ):
            assert_same_bits(output["data"], wanted)


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zeros_fill_values_scalars_and_subgroups(bench, xr, zarr_format):
    write(xr.Dataset({"kept": ("n", [1, 2])}), store := bench.root / "g.zarr", zarr_format=zarr_format)
    for name, x, more in [
        ("zeros", [0, 1], {"dims": ["n"]}),
        ("filled", [np.nan, 0.0], {"dims": ["n"], "attrs": {"_FillValue": -1}}),
        ("total", 3.5, {"dims": []}),
        ("a/b/deep", [7, 8, 9], {"dims": ["n"]}),
        ("zeros", [0, 0, 0], {"dims": ["m"], "overwrite": True}),
    ]:
        bench.run(same(x, outputs=[{"uri": f"g.zarr/{name}", **more}]))
    expected = xr.Dataset(
        {"kept": ("n", [1, 2]), "zeros": ("m", [0, 0, 0]), "filled": ("n", [np.nan, 0]), "total": 3.5}
    )
    for consolidated in (True, False):
        xr.testing.assert_equal(xr.open_zarr(store, consolidated=consolidated), expected)
        assert xr.open_zarr(store, group="a/b", consolidated=consolidated).deep.values.tolist() == [7, 8, 9]


def test_what_would_spoil_a_group_is_refused(bench):
    bench.run(same([1, 2], outputs=[{"uri": "g.zarr/a", "dims": ["n"]}]))
    zarr.create_array(bench.root / "array.zarr", data=np.ones(2))
    for output, error in [
        ({"uri": "g.zarr/b", "dims": ["n"]}, errors.OutputMismatch),
        ({"uri": "g.zarr/b", "dims": ["m", "k"]}, errors.OutputMismatch),
        ({"uri": "g.zarr/b", "dims": ["m"], "chunks": [0]}, errors.InvalidRequest),
        ({"uri": "g.zarr/b", "dims": ["m"], "attrs": {"_FillValue": 0.5}}, errors.InvalidRequest),
        ({"uri": "g.zarr/zarr.json", "dims": ["m"]}, errors.InvalidRequest),
        ({"uri": "g.zarr/../b", "dims": ["m"]}, errors.InvalidRequest),
        ({"uri": "b.npy", "dims": ["m"]}, errors.InvalidRequest),
        ({"uri": "g.zarr/a", "dims": ["m"]}, errors.Conflict),
        ({"uri": "g.zarr/a/b", "dims": ["m"]}, errors.Conflict),
        ({"uri": "array.zarr/b", "dims": ["m"]}, errors.Conflict),
    ]:
        with pytest.raises(error):
            bench.submit(same([1, 2, 3], outputs=[output]))


def test_a_later_attempt_completes_the_consolidated_metadata(bench, monkeypatch):
    job = bench.submit(same([1], outputs=[{"uri": "g.zarr/a", "dims": ["n"]}]))
    with monkeypatch.context() as patched:
        patched.setattr(zarr_groups.Member, "consolidate", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            bench.work()
    bench.leases.recover(own=True)
    assert bench.finish(job).state == "succeeded"
    assert list(zarr.open_consolidated(bench.root / "g.zarr", mode="r").metadata.consolidated_metadata.metadata) == [
        "a"
    ]


def test_no_update_of_a_file_is_lost(tmp_path):
    file = StoragePath(str(tmp_path / "count"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: file.update(lambda content: (content or b"") + b"."), range(20)))
    assert len(file.read()) == 20
