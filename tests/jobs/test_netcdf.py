"""NetCDF and HDF5 as inputs, and NetCDF as an output, against xarray and h5py."""

import errno
import io
import os
import signal
import sys
import warnings
from contextlib import closing

import numpy as np
import pytest

from support.jobs import Bench
from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.schemas.codecs import tensor_files
from tensorops.schemas.codecs.stored import Selection
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.requests import OutputSpec
from tensorops.service.cli.files import read_array
from tensorops.service.jobs.files import isolation, netcdf
from tensorops.service.jobs.files.decoders import Decoder
from tensorops.service.jobs.files.sources import InMemory
from tensorops.service.jobs.items.plans import StreamedPlan

h5py = pytest.importorskip("h5py")

RNG = np.random.default_rng(0)
X = np.arange(6, dtype=np.float32).reshape(2, 3)
F4 = np.float32
KINDS = {
    "classic": {"engine": "scipy", "format": "NETCDF3_CLASSIC"},
    "64-bit": {"engine": "scipy", "format": "NETCDF3_64BIT"},
    "4": {"engine": "h5netcdf"},
}
# Each variable's stored dtype, and its attributes.
ENCODINGS = [
    ("f4", {}),
    ("f8", {"_FillValue": 3.0}),
    ("i2", {"scale_factor": F4(0.1), "add_offset": F4(280.3), "_FillValue": np.int16(3)}),
    ("i2", {"scale_factor": np.float64(0.1), "add_offset": np.float64(280.3), "missing_value": np.int16(3)}),
    ("i2", {"scale_factor": F4(0.1), "add_offset": np.float64(280.3)}),
    ("i2", {"add_offset": F4(0.1)}),
    ("i4", {"scale_factor": F4(0.1)}),
    ("i4", {"scale_factor": F4(0.1), "add_offset": F4(280.3)}),
    ("f4", {"scale_factor": F4(0.1), "add_offset": F4(280.3)}),
    ("i1", {"_Unsigned": "true"}),
    ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-1), "scale_factor": F4(0.3)}),
    ("i4", {"missing_value": np.array([1, 2], "i4")}),
    ("i1", {"dtype": "bool"}),
]


@pytest.fixture(scope="module")
def xr():
    import xarray

    return xarray


def same(uri, array=None, **options):
    return {"expr": "x", "inputs": {"x": {"uri": uri, "array": array, **options}}}


def read(bench, *location, **options):
    return bench.run(same(*location, **options))[0]["data"]


def grid(xr, shape=(4, 3, 5)):
    coordinates = {
        "time": np.datetime64("2024-02-27T12", "ns") + np.arange(shape[0]) * np.timedelta64(1, "D"),
        "lat": ("lat", np.linspace(60, 0, shape[1], dtype=F4), {"units": "degrees_north", "long_name": "Breite °"}),
        "lon": np.arange(shape[2], dtype=np.int32),
    }
    return xr.Dataset({"t": (list(coordinates), RNG.integers(0, 99, shape).astype(F4))}, coordinates)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classic", "4"])
def test_variables_are_decoded_as_xarray_does(bench, xr, kind):
    stored = np.arange(-4, 5).reshape(3, 3)
    variables = {f"v{n}": (("record", "x"), stored.astype(dtype), attrs) for n, (dtype, attrs) in enumerate(ENCODINGS)}
    variables |= {"fixed": (("x", "y"), stored.astype("i2")), "empty": (("none",), np.ones(0))} if kind == "4" else {}
    xr.Dataset(variables).to_netcdf(bench.root / "a.nc", unlimited_dims=["record"], **KINDS[kind])
    xr.Dataset({"scalar": 2.5}).to_netcdf(bench.root / "b.nc", **KINDS[kind])
    with warnings.catch_warnings(action="ignore"):
        wanted = xr.load_dataset(bench.root / "a.nc", engine=KINDS[kind]["engine"])
    inputs = {name: {"uri": "a.nc", "array": name} for name in variables} | {"scalar": {"uri": "b.nc"}}
    found = bench.run({"expr": ", ".join(inputs), "inputs": inputs})
    for output, array in zip(found, [*(wanted[name].values for name in variables), np.array(2.5)], strict=True):
        assert_same_bits(output["data"], array)
    assert_same_bits(read(bench, "a.nc", "v2", decode=False), stored.astype("i2"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classic", "4"])
def test_labels_times_and_bounds(bench, xr, kind):
    data = grid(xr).assign_coords(lon=list("abcde"))
    data["cells"] = ("time", "ends"), np.stack([data.time, data.time + np.timedelta64(6, "h")], 1)
    data["crs"] = 0
    data.t.attrs["grid_mapping"], data.time.attrs["bounds"] = "crs", "cells"
    data.time.encoding = {"units": "hours since 2024-02-27", "dtype": "f8"}
    data.to_netcdf(bench.root / "a.nc", **KINDS[kind])
    assert_same_bits(read(bench, "a.nc"), data.t.values)
    assert read(bench, "a.nc", "cells", units="days since 2024-02-27")[0].tolist() == [0.5, 0.75]
    for name in ("lat", "lon"):
        data.isel({name: slice(None, None, -1)}).to_netcdf(bench.root / "b.nc", **KINDS[kind])
        with pytest.raises(errors.ShapeMismatch, match=f"'{name}' runs in opposite directions"):
            bench.submit({"expr": "a + b", "inputs": {"a": {"uri": "a.nc"}, "b": {"uri": "b.nc"}}})
    with pytest.raises(errors.NotFound, match=r"no array 'ends'; it holds .*'t'"):
        bench.submit(same("a.nc", "ends"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["64-bit", "4"])
def test_a_large_variable_streams_there_and_back(bench, xr, kind):
    data = grid(xr, (12, 150, 201))
    data.t.encoding = {"dtype": "i2", "scale_factor": F4(0.5), "_FillValue": 8}
    data.t.encoding |= {"zlib": True, "chunksizes": (1, 64, 64)} if kind == "4" else {}
    data.to_netcdf(bench.root / "a.nc", unlimited_dims=["time"], **KINDS[kind])
    outputs = [{"uri": "max.nc", "attrs": {"units": "K"}}, {"uri": "part.nc", "as": "part", "chunks": [5, 70, 999]}]
    item = {"expr": "nanmax(t, axis=0), t[1::2, ::-1]", "inputs": {"t": {"uri": "a.nc", "array": "t"}}}
    assert isinstance(bench.plan_of(item | {"outputs": outputs}), StreamedPlan)
    bench.run(item | {"outputs": outputs})
    t = xr.load_dataset(bench.root / "a.nc").t
    xr.testing.assert_identical(xr.load_dataset(bench.root / "max.nc").t, t.max("time").assign_attrs(units="K"))
    xr.testing.assert_identical(xr.load_dataset(bench.root / "part.nc").part, t[1::2, ::-1].rename("part"))


@pytest.mark.slow
def test_what_an_output_holds(bench, xr):
    stamps = np.array([["2020-01-01T06", "NaT"]], "M8[ns]")
    coordinates = {"station": ["Köln", "Ulm"], "step": np.array([90], "m8[m]").astype("m8[ns]")}
    (data := xr.Dataset({"seen": (("step", "station"), stamps)}, coordinates)).to_netcdf(bench.root / "a.nc")
    cases = {
        "x": data.seen,
        "isnan(x)": data.seen.isnull(),
        "isnan(x[0, 1])": xr.DataArray(True),
        "isnan(x)[None, 0, :0]": xr.DataArray(np.ones((1, 0), bool), {"station": []}, ["dim_0", "station"]),
    }
    for expr, wanted in cases.items():
        bench.run(same("a.nc", "seen") | {"expr": expr, "outputs": [{"uri": "o.nc", "overwrite": True}]})
        xr.testing.assert_equal(xr.load_dataset(bench.root / "o.nc").seen, wanted)


@pytest.mark.parametrize(
    ("times", "written", "units"),
    [([0.5, 365], [8772, 17520], "hours since 1970-01-01"), ([0.5, 1e37], [0.5, 1e37], "days since 1971-01-01")],
)
def test_a_calendar_is_kept(bench, times, written, units):
    with h5py.File(bench.root / "a.nc", "w") as file:
        file["x"], file["time"] = [1, 2], times
        file["time"].attrs.update(units="days since 1971-01-01", calendar="noleap")
        file["x"].dims[0].attach_scale(file["time"])
    bench.run(same("a.nc") | {"outputs": [{"uri": "o.nc", "as": "time"}]})
    with h5py.File(bench.root / "o.nc") as file:
        assert file["time"][:].tolist() == written
        assert [file["time"].attrs[key] for key in ("units", "calendar")] == [units, "noleap"]
        assert file["time_1"][:].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("expr", "entry", "said"),
    [
        ("astype(x, float16)", {}, "no float16"),
        ("x", {"dims": ["a/b"]}, "not a name"),
        ("x", {"as": "a/b"}, "not a name"),
        ("x", {"attrs": {"a": {"b": 1}}}, "must be text"),
        ("x", {"attrs": {"CLASS": "a"}}, "for itself"),
        ("x", {"attrs": {"scale_factor": 2}}, "drop it"),
    ],
)
def test_what_an_output_cannot_hold(bench, expr, entry, said):
    with pytest.raises(errors.TensorOpsError, match=said):
        bench.submit({"expr": expr, "inputs": {"x": [1.0]}, "outputs": [{"uri": "o.nc", **entry}]})


def test_an_output_has_the_same_bytes_each_time_and_a_full_disk_shows():
    class Full(io.BytesIO):
        def write(self, piece):
            if self.tell() + len(piece) > self.room:
                raise OSError(errno.ENOSPC, "full")
            return super().write(piece)

    def written(room):
        (file := Full()).room = room
        netcdf.write(file, InMemory(np.ones(2**14)), OutputSpec(uri="o.nc"), {"name": "x", "axes": []})
        return file.getvalue()

    whole = written(2**30)
    for room in (0, 1000, len(whole) - 1):
        with pytest.raises(OSError, match="full"):
            written(room)
    assert written(2**30) == whole


@pytest.mark.parametrize("user_block", [0, 512, 2**17])
def test_plain_hdf5(bench, user_block):
    with h5py.File(bench.root / "a.mat", "w", userblock_size=user_block) as file:
        file.create_dataset("run/1/x", data=X.astype(">f4"), compression="lzf", shuffle=True, fletcher32=True)
        file["run/latest"], file["loop"], file["text"] = h5py.SoftLink("1"), h5py.SoftLink("/loop"), "words"
    for array in (None, "/run/1/x", "run/latest/x"):
        assert_same_bits(read(bench, "a.mat", array), X)
    for array, said in {"run": "holds 'run/1/x' and 'text'", "loop": "no array", "text": "not real numbers"}.items():
        with pytest.raises(errors.TensorOpsError, match=said):
            bench.submit(same("a.mat", array))


@pytest.mark.parametrize("user_block", [0, 512])
def test_contiguous_datasets_with_and_without_the_library(bench, user_block):
    x = RNG.integers(-2000, 2000, (300, 400))
    (padded := h5py.h5t.STD_I16LE.copy()).set_precision(12)
    padded.set_offset(2)
    with h5py.File(bench.root / "a.h5", "w", userblock_size=user_block) as file:
        file["little"], file["big"], file["bools"] = x.astype("<i2"), x.astype(">f8"), x > 0
        file.create_dataset("unwritten", x.shape, "i4", fillvalue=7)
        h5py.Dataset(h5py.h5d.create(file.id, b"padded", padded, h5py.h5s.create_simple(x.shape)))[:] = x
        expected = {name: dataset[:] for name, dataset in file.items()}
    for name, values in expected.items():
        assert_same_bits(read(bench, "a.h5", name), values.astype(values.dtype.newbyteorder("=")))
    assert np.array_equal(expected["padded"], x)


def test_groups_and_a_variable_that_is_shorter_than_its_dimension(bench):
    import h5netcdf

    with h5netcdf.File(bench.root / "a.nc", "w") as file:
        file.dimensions = {"time": None}
        file.resize_dimension("time", 5000)
        file.create_variable("time", ("time",), "i4", chunks=(1,))[:] = np.arange(5000)
        for name, start in (("a", 0), ("b", 1)):
            (group := file.create_group(name)).dimensions = {"x": 2}
            group.create_variable("x", ("x",), data=[start, 5])
            group.create_variable("v", ("time", "x"), "i2", fillvalue=-1)[0] = [1, 2]
    with h5py.File(bench.root / "a.nc", "r+") as file:
        file["a/v"].resize(1, 0)
    assert_same_bits(read(bench, "a.nc", "a/v"), np.pad(F4([[1, 2]]), [(0, 4999), (0, 0)], constant_values=np.nan))
    assert read(bench, "a.nc", "time").tolist() == list(range(5000))
    with pytest.raises(errors.ShapeMismatch, match="'x'"):
        bench.submit({"expr": "a + b", "inputs": {name: {"uri": "a.nc", "array": f"{name}/v"} for name in "ab"}})


@pytest.mark.parametrize(
    ("array", "said"),
    [
        ("link", "link to another file"),
        ("soft/x", "link to another file"),
        ("virtual", "virtual dataset"),
        ("external", "external storage"),
        ("labelled", "coordinate 'external'.* external storage"),
        ("filtered", "filter 32015, 'zstd'"),
        ("huge", "one chunk of it takes 2,147,483,648 bytes"),
    ],
)
def test_what_is_never_read(bench, tmp_path, array, said):
    outside = str(tmp_path / "outside.h5")
    with h5py.File(outside, "w") as file:
        file["x"] = X
    with h5py.File(bench.root / "a.h5", "w") as file:
        file["link"], file["group"] = h5py.ExternalLink(outside, "x"), h5py.ExternalLink(outside, "/")
        file["soft"], file["labelled"] = h5py.SoftLink("/group"), np.ones(8)
        (layout := h5py.VirtualLayout(X.shape, X.dtype))[:] = h5py.VirtualSource(outside, "x", X.shape)
        file.create_virtual_dataset("virtual", layout)
        file["labelled"].dims[0].attach_scale(file.create_dataset("external", (8,), "u1", external=[(outside, 0, 8)]))
        file.create_dataset("filtered", (8,), "u1", compression=32015, allow_unknown_filter=True)
        file.create_dataset("huge", (2**31,), "u1", chunks=(2**31,))
    with pytest.raises(errors.TensorOpsError, match=said):
        bench.submit(same("a.h5", array))


def test_a_damaged_file_fails_its_own_item(bench):
    from scipy.io import netcdf_file

    with h5py.File(bench.root / "0.nc", "w") as file:
        chunk = file.create_dataset("x", data=X, compression="gzip").id.get_chunk_info(0)
    with netcdf_file(bench.root / "1.nc", "w") as file:
        file.createDimension("record", None)
        file.createVariable("x", "i1", ("record",))[:] = [1, 2, 3, 4, 5]
    new, old = ((bench.root / f"{number}.nc").read_bytes() for number in range(2))
    zeroed = new[: chunk.byte_offset] + bytes(chunk.size) + new[chunk.byte_offset + chunk.size :]
    for number, content in enumerate([new[:-9], zeroed, old[:30], old[:-4], b"CDF\5" + old[4:]], 2):
        (bench.root / f"{number}.nc").write_bytes(content)
    job = bench.submit({"expr": "sum(x)", "each": {"x": "*.nc"}})
    bench.work()
    entries, _ = bench.manager.results(job, 0, 9)
    assert [entry["outputs"][0]["data"] for entry in entries[:2]] == [15, 15]
    for entry, said in zip(entries[2:], [*["damaged or cut short"] * 4, "CDF-5"], strict=True):
        assert entry["error"]["code"] == "invalid_tensor"
        assert said in entry["error"]["detail"]
        assert entry["file"] in entry["error"]["detail"]


class Signalled:
    """A task that sends a signal to the process that unpickles it."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return signal.raise_signal, (self.number,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "error", "said"),
    [
        (signal.SIGSEGV, errors.InvalidTensor, r"crashed \(SIGSEGV\)"),
        (signal.SIGPROF, errors.InvalidTensor, "had not ended"),
        (signal.SIGKILL, errors.Unavailable, "was stopped"),
    ],
)
def test_a_decoder_that_dies_takes_nothing_with_it(number, error, said):
    with pytest.raises(error, match=said):
        isolation.run_isolated(Decoder(tensor_files.HDF5, Selection(), TRUSTED), Signalled(number), os.devnull, 0)


def test_the_command_line_refuses_what_memory_cannot_hold(monkeypatch):
    monkeypatch.setattr("tensorops.service.jobs.files.library_arrays.usable_memory", lambda: 7000)
    with h5py.File(content := io.BytesIO(), "w") as file:
        file.create_dataset("t", (1000,), "f4", chunks=(10,))
    with pytest.raises(errors.LimitExceeded, match="4,000 bytes, over half of this machine's memory"):
        read_array(tensor_files.HDF5, content.getvalue())


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorops.schemas.codecs.netcdf3", raising=False)
    for name in ("scipy.io", "h5netcdf"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(errors.InvalidRequest, match=r'pip install "\.\[formats\]"'):
        tensor_files.NETCDF_3.opener()
    with closing(Bench(tmp_path)) as bench, pytest.raises(errors.InvalidRequest, match=r"\[formats\]"):
        bench.submit({"expr": "1", "outputs": [{"uri": "o.nc"}]})
