"""Times and durations are numbers in one unit from one date, or the item is refused."""

from contextlib import closing

import numpy as np
import pytest

from support.jobs import Bench
from support.stores import read_array, write_group
from tensorops import errors
from tensorops.ops.labels.times import Clock

NAT = np.iinfo(np.int64).min
HOURS = "hours since 2020-01-01"
ARRAYS = {
    "start": ("n", [0, 6, NAT], {"units": HOURS, "calendar": "proleptic_gregorian"}),
    "end": ("n", [0, 1, 2], {"units": "days since 2020-01-02 12:00:00"}),
    "same": ("n", np.int16([36, -1, 1]), {"units": "hour since 2019-12-31T23:00-01:00", "_FillValue": -1}),
    "model": ("n", [0, 1, 2], {"units": HOURS, "calendar": "360_day"}),
    "lag": ("n", [1, NAT, 2], {"units": "days", "dtype": "timedelta64[ns]"}),
    "lead": ("n", [30, 60, 90], {"units": "minutes"}),
    "wait": ("n", [1, NAT, 2], {"units": "days"}),
    "fine": ("n", [1577836800 * 10**9 + n for n in range(3)], {"units": "nanoseconds since 1970-01-01"}),
    "monthly": ("n", [0, 1, 2], {"units": "months since 2020-01-01"}),
    "plain": ("n", [1, 2, 3]),
    "time": ("time", [0], {"units": "days since 2020-01-02", "bounds": "edges"}),
    "edges": ("time two", [[0, 1]]),
}


@pytest.fixture(scope="module")
def times(tmp_path_factory):
    with closing(Bench(tmp_path_factory.mktemp("times"))) as bench:
        write_group(bench.root / "t.zarr", **ARRAYS)
        yield bench


def item(expr, outputs=(), **units):
    names = [name for name in ARRAYS if name in expr]
    inputs = {name: {"uri": f"t.zarr/{name}", "units": units.get(name)} for name in names}
    return {"expr": expr, "inputs": inputs, "outputs": list(outputs)}


@pytest.mark.parametrize(
    ("expr", "given", "values", "units"),
    [
        ("start", {}, [0, 6, np.nan], HOURS),
        ("end - start", {"end": HOURS}, [36, 54, np.nan], "hours"),
        ("same - start", {}, [36, np.nan, np.nan], "hours"),
        ("start + lag", {"lag": "hours"}, [24, np.nan, np.nan], HOURS),
        ("start + lead", {"lead": "hours"}, [0.5, 7, np.nan], HOURS),
        ("wait", {"wait": "days"}, [1, np.nan, 2], "days"),
        ("lead", {}, [30, 60, 90], None),
        ("where(start > 3, lead, 0)", {}, [0, 60, 0], None),
        ("end + (same - start)", {"end": "hours since 2020-01-02"}, [48, np.nan, np.nan], "hours since 2020-01-02"),
        ("nanmax(start)", {}, 6, HOURS),
        ("nanmean(start)", {}, 3, None),
        ("edges[0]", {"edges": HOURS}, [24, 48], HOURS),
        ("fine", {"fine": "nanoseconds since 2020-01-01"}, [0, 1, 2], "nanoseconds since 2020-01-01"),
    ],
)
def test_numbers_and_their_units(times, expr, given, values, units):
    (output,) = times.run(item(expr, **given))
    np.testing.assert_array_equal(output["data"], values)
    assert output.get("units") == units


@pytest.mark.parametrize(
    ("expr", "given", "said"),
    [
        ("end - start", {}, f'"units": "{HOURS}"'),
        ("start + lag", {}, '"units": "hours"'),
        ("start + lead", {}, '"units": "hours"'),
        ("wait", {}, "holds NaT"),
        ("lag + lead", {}, '"units": "minutes"'),
        ("nanmean(end) < start", {}, HOURS),
        ("concat(start, end)", {}, HOURS),
        ("searchsorted(start, end)", {}, HOURS),
        ("model - start", {}, "calendars"),
        ("fine", {}, "would round"),
        ("monthly", {}, '"decode": false'),
        ("plain", {"plain": "days"}, "has none"),
        ("start", {"start": "days"}, "of that form"),
        ("start", {"start": "days since 2021-02-29"}, "not in the calendar"),
    ],
)
def test_what_would_be_misread_is_refused(times, expr, given, said):
    with pytest.raises(errors.Unprocessable, match=said):
        times.submit(item(expr, **given))


@pytest.mark.parametrize(
    ("expr", "given", "written"),
    [
        ("start + 1", None, {"units": HOURS, "calendar": "proleptic_gregorian"}),
        ("model", {"units": "h since 2020-01-01"}, {"units": HOURS, "calendar": "360_day"}),
        ("abs(same - start)", None, {"units": "hours", "dtype": "timedelta64[ns]"}),
        ("nanmean(start)", {"units": HOURS}, {"units": HOURS, "calendar": "proleptic_gregorian"}),
        ("(same - start) / 24", {"units": "days"}, {"units": "days"}),
        ("where(start > 3, plain, argmax(start))", None, {}),
        ("nanmean(start)", None, "say what its own are"),
        ("start", {"units": "days since 2020-01-01"}, "attrs say otherwise"),
        ("start", {"units": "hours"}, "attrs say otherwise"),
        ("start", {"calendar": "noleap"}, "attrs say otherwise"),
        ("same - start", {"units": "days"}, "attrs say otherwise"),
        ("same - start", {"units": HOURS}, "attrs say otherwise"),
        ("start > 3", {"units": HOURS}, "computed from none"),
    ],
)
@pytest.mark.slow
def test_a_zarr_output_says_what_it_counts(times, expr, given, written):
    request = item(expr, [{"uri": "out.zarr", "attrs": given, "overwrite": True}])
    if isinstance(written, str):
        with pytest.raises(errors.OutputMismatch, match=written):
            times.submit(request)
    else:
        times.run(request)
        assert read_array(times.root / "out.zarr")[2] == written


def test_the_files_of_a_folder_need_one_unit(bench):
    for day in (1, 2):
        write_group(bench.root / f"{day}.zarr", t=("n", [0], {"units": f"days since 2020-01-0{day}"}))
    with pytest.raises(errors.InvalidRequest, match="other files may count otherwise"):
        bench.submit({"expr": "t", "each": {"t": "*.zarr/t"}})
    job = bench.finish(bench.submit({"expr": "t", "each": {"t": {"uri": "*.zarr/t", "units": HOURS}}}))
    assert [bench.manager.result(job.id, index)["outputs"][0]["data"].item() for index in (0, 1)] == [0, 24]


@pytest.mark.parametrize(
    ("calendar", "days"),
    # From cftime 1.6's date2num.
    [
        ("standard", [577736, 577737, 693656, 738945]),
        ("proleptic_gregorian", [577724, 577735, 693654, 738943]),
        ("julian", [577736, 577747, 693669, 738958]),
        ("noleap", [577341, 577352, 693194, 738453]),
        ("all_leap", [578923, 578934, 695094, 740476]),
        ("360_day", [569433, 569444, 683700, 728337]),
    ],
)
def test_calendars(calendar, days):
    since = Clock.of("days since 1-1-1", calendar)
    dates = ("1582-10-04", "1582-10-15", "1900-03-01", "2024-02-28")
    assert [Clock.of(f"days since {date}", calendar).converted(np.int64(0), since) for date in dates] == days
