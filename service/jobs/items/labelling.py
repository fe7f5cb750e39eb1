"""Holds an item to the labels of its inputs, and gives its outputs the labels that reach them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorops.ops.checking.checker import Result, check
from tensorops.ops.checking.dry_runs import MAY_DEPEND_ON_SIZES
from tensorops.ops.checking.oracles import GuessingOracle, NeedsData, NotWithoutRunning, Oracle, RunningOracle
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value
from tensorops.ops.labels.axes import Axis, Origin
from tensorops.ops.labels.dims import BY_POSITION, Dims, axes_of
from tensorops.ops.labels.propagation import Labels, propagate
from tensorops.ops.labels.times import Clock, Kind, Measure
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import OutputMismatch
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, quote
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import UNKNOWN, Tensor
from tensorops.service.jobs.files.destinations import Destination
from tensorops.service.jobs.files.opening import Opened
from tensorops.service.jobs.files.zarr_arrays import grid_beside

_GUESS = 2  # for a size that depends on data; 1 would broadcast


class Labelled(NamedTuple):
    """A result, with what its inputs say about it."""

    result: Result
    dims: Dims
    measure: Measure | None

    def described(self, spec: OutputSpec) -> OutputSpec:
        """The entry with the names and units that reached the result. Refuses one that says otherwise."""
        with about(f"the output {quote(spec.uri)}", "outputs"):
            attrs = self._with_units(spec.attrs or {}) or spec.attrs
            return spec.model_copy(update={"dims": self._names(spec.dims), "attrs": attrs})

    def require_own_coordinates(self, destination: Destination, limits: Limits) -> None:
        """xarray reads an array of a group as lying at the group's coordinates."""
        if not (member := destination.member):
            return
        for name, dim, size in zip(destination.spec.dims or (), self.dims, self.result.value.shape, strict=False):
            stored_size = (member.size_of(name) or 0) if size == UNKNOWN else size
            there = Axis.of(name, grid_beside(destination.path, name, stored_size, destination.roots, limits))
            for axis in axes_of(dim):
                if axis.lines_up(there) or not there.has_coordinates or (axis.grid and not axis.has_coordinates):
                    continue
                if (is_reversed := axis.is_reverse_of(there)) or axis.name == name:
                    remedy = "flip that axis with ::-1" if is_reversed else "write it to another group"
                    raise OutputMismatch(
                        f"the output {quote(destination.uri)} does not lie at the coordinates that {quote(name)} has "
                        f"in its group; {remedy}, or {BY_POSITION}",
                        ("outputs",),
                    )

    def _names(self, given: list[str] | None) -> list[str] | None:
        reached = [[axis.name for axis in axes_of(dim)] for dim in self.dims]
        if given is None:
            names = [names[0] for names in reached if names]
            return names if len(set(names)) == len(reached) else None
        for name, dim, own in zip(given, self.dims, reached, strict=False):
            # An axis that was moved, or whose name is there twice, needs a way to get a name of its own.
            is_fixed = reached.count(own) == 1 and any(axis.is_as_stored for axis in axes_of(dim))
            if name not in own and (is_fixed or any(name in others for others in reached)):
                found = ", ".join(quote(names[0]) if names else "none" for names in reached)
                raise OutputMismatch(
                    f"dims says {', '.join(map(quote, given))}, but its axes are named {found}; "
                    f"correct dims, transpose it with permute_dims, or {BY_POSITION}"
                )
        return given

    def _with_units(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        if not (self.measure and self.measure.kind):
            require_no_time_units(attrs)
            return dict(attrs)
        (kind, clock, _), units, given = self.measure, self.measure.units, attrs.get("units")
        if given is None and units is None:
            raise OutputMismatch(
                f'it is computed from numbers in {quote(clock.units)}; say what its own are, with "units" in attrs'
            )
        if units is None and not _is_read_as_time(attrs):
            return dict(attrs)
        stated = Clock.of(str(given or units), attrs.get("calendar", clock.calendar))
        is_time = stated.epoch is not None
        if not stated.agrees_with(clock) or (clock.epoch is None if is_time else kind is Kind.TIME):
            raise OutputMismatch(
                f"its numbers are in {quote(clock.units)}, and attrs say otherwise; "
                'to convert them, give the inputs "units"'
            )
        own = {"calendar": stated.calendar} if is_time else {"dtype": "timedelta64[ns]"}
        return {**own, **attrs, "units": stated.units}


def require_no_time_units(attrs: Mapping[str, Any]) -> None:
    if _is_read_as_time(attrs):
        raise OutputMismatch(
            "its attrs would have xarray read it as times or durations, but it is computed from none; "
            "drop units and dtype from attrs"
        )


def _is_read_as_time(attrs: Mapping[str, Any]) -> bool:
    return "since" in str(attrs.get("units")) or str(attrs.get("dtype")).startswith("timedelta64")


class Labeller:
    def __init__(self, call: Call, opened: Mapping[int, Opened], engine: Engine) -> None:
        """`opened` is keyed by the `id` of each input's `origin`."""
        tensors = {name: given for name, given in call.inputs.items() if isinstance(given, Tensor)}
        files = {name: opened[id(given.origin)] for name, given in tensors.items() if id(given.origin) in opened}
        self._call, self._engine = call, engine
        self._arrays = {name: given.array for name, given in tensors.items() if given.array is not None}
        self._inputs = {name: _labels_of(name, file) for name, file in files.items()}

    def follow(self, results: Sequence[Result], originals: Mapping[Value, Value] | None = None) -> list[Labelled]:
        found = propagate([result.value for result in results], self._inputs, self._arrays, originals or {})
        return [Labelled(result, *labels[:2]) for result, labels in zip(results, found, strict=True)]

    def follow_by_guessing(self) -> list[Labelled] | None:
        """For a call with sizes that depend on data, before it runs. `None` if a guess does not get to its end."""
        engine, results = self._engine, None
        oracle = _Recording(GuessingOracle(self._arrays, engine.devices, engine.limits, _GUESS))
        with suppress(NotWithoutRunning, NeedsData, *MAY_DEPEND_ON_SIZES):
            results = check(self._call, engine.devices, engine.limits, oracle)
        return None if results is None else self.follow(results, oracle.originals)

    def follow_by_running(self) -> list[Labelled]:
        """Likewise, once all inputs are read."""
        engine = self._engine
        oracle = _Recording(RunningOracle(self._arrays, engine.devices, engine.limits))
        return self.follow(check(self._call, engine.devices, engine.limits, oracle), oracle.originals)


class _Recording:
    """An oracle that notes what each of its stand-ins stands for."""

    def __init__(self, oracle: Oracle) -> None:
        self._oracle, self.originals = oracle, dict[Value, Value]()

    def values_of(self, value: Value) -> Array:
        return self._oracle.values_of(value)

    def as_sizes(self, value: Value) -> Value:
        return value

    def sized(self, value: Value) -> Value:
        sized = self._oracle.sized(value)
        stand_in = Value(Elementwise.CAST, (sized,), sized.dtype, sized.shape)  # A constant would be folded away.
        self.originals[stand_in] = value
        return stand_in


def _labels_of(name: Name, file: Opened) -> Labels:
    shown = name if isinstance(name, str) else file.uri
    origin = Origin(shown, tuple(named[0] if named else None for named in file.dimensions))
    axes = [named and Axis.of(*named, origin) for named in file.dimensions]
    kind = file.clock and (Kind.DURATION if file.clock.epoch is None else Kind.TIME)
    clock = file.clock or file.nominal_clock
    return Labels.of(file.source.shape, axes, clock and Measure(kind, clock, shown))
