"""Runs a program beside another, or beside a device's values, and reports on each node."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.comparing import distance
from tensorops.ops.diffing import rules
from tensorops.ops.diffing.matching import Counterpart, Matcher, is_like
from tensorops.ops.diffing.run import Run
from tensorops.ops.diffing.sides import Dump, call_of, call_with_same_inputs, paired_by_name
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.programs import Program
from tensorops.schemas.comparing import Tolerance
from tensorops.schemas.diffing import DiffRequest
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.messages import about, validate
from tensorops.schemas.replies import seed_field
from tensorops.schemas.seeds import given_or_drawn
from tensorops.schemas.tensors import show

Document: TypeAlias = dict[str, Any]

_PLACES = 16
_RUNS = 256
_COPIES = 4  # of the results: themselves, those computed again, and the scratch of comparing them


class Diff:
    """One diff request. Call `prepare`, reserve the memory that it returns, and then call `run`."""

    def __init__(
        self, engine: Engine, request: DiffRequest, program: Program, against: Program | None, read: Reader
    ) -> None:
        with about("tolerance", "tolerance"):
            self._tolerance = None if request.tolerance is None else validate(Tolerance, request.tolerance)
        self._dump = Dump(request.observed or {}, program, read, engine.limits)
        call, names = call_of(program, request.inputs or self._dump.inputs, read, engine.limits)
        seed = given_or_drawn(request.seed)
        self._own, self._other = Run(engine, call.seeded(seed), names), None
        self._seed = seed if call.graph.draws else None
        if against:
            with about("the other model", "against"):
                other_call, self._inputs = call_with_same_inputs(
                    against, call, names, program.input_aliases, read, engine.limits
                )
                self._other = Run(engine, other_call.seeded(seed), self._inputs.values())
            self._seed = seed if other_call.graph.draws else self._seed
            self._aliases = program.aliases, against.aliases

    def prepare(self) -> int:
        """Check and plan both sides. Returns the peak memory of the diff, in bytes."""
        needed = _COPIES * self._own.prepare()
        with about("the other model", "against"):
            return needed + (self._other.prepare() if self._other else 0)

    def run(self) -> Document:
        """A `DiffReply`."""
        own = self._own
        own.execute()
        if self._other:
            with about("the other model", "against"):
                self._other.execute()
            outputs = paired_by_name(own.outputs, self._aliases[0], self._other.outputs, self._aliases[1])
            outputs = outputs or dict(zip(own.outputs, self._other.outputs, strict=False))
            found = Matcher(own, self._other, self._inputs, outputs).counterparts()
        else:
            found = self._dump.counterparts(own)
        values = {name: (found[name].array if name in found else own.tensors[name].values) for name in own.inputs}
        known = {*own.inputs, *own.constants}
        entries: dict[int, Document] = {}
        for name, step in own.steps.items():
            check_cancelled()
            is_fed_alike = known.issuperset(step.operands.values())
            entry = self._entry(name, found.get(name), values, is_fed_alike=is_fed_alike)
            if name in found and values[name] is found[name].array:
                known.add(name)
            entries[step.index_in_file] = max(entries.get(step.index_in_file, entry), entry, key=_weight)
        layers = [entries[index] for index in sorted(entries)]
        first = next((layer for layer in layers if layer["count"]), None)
        return {"agree": first is None, "first": first, "layers": layers, **seed_field(self._seed)}

    def _entry(self, name: str, found: Counterpart | None, values: dict[str, Array], *, is_fed_alike: bool) -> Document:
        """Also adds the tensor to `values`: as the other side has it, or else as it follows from what that has."""
        step, own = self._own.steps[name], self._own.tensors[name].values
        entry = {"node": step.index_in_file, "op": step.op, "tensor": name, "dtype": DType.of(own.dtype).value}
        entry |= {"shape": list(own.shape), "size": own.size, "matched": found and found.name}
        entry |= {"count": None, "own_count": None, "max_abs": None, "rule": None, "places": [], "spread": []}
        replayed = self._own.replay(name, values)
        values[name] = own if replayed is None else replayed
        if found is None:
            return entry
        if not is_like(other := found.array, own):
            rule = f"The other side gives {_show(other)}, whereas this one gives {_show(own)}."
            return entry | {"count": max(own.size, 1), "rule": rule}
        entry |= _figures(own, other, self._tolerance)
        if replayed is not None:
            own_count = int(distance.differing(other, replayed, self._tolerance).sum())
            entry["own_count"] = own_count if is_fed_alike else None
            if own_count:
                entry["rule"] = rules.explain(self._own, name, values, replayed, other, self._tolerance)
            elif entry["count"]:
                entry["rule"] = rules.INHERITED
        values[name] = other
        return entry


def _weight(entry: Mapping[str, Any]) -> tuple[bool, bool]:
    """A node with several results is shown by the first that differs, or else by the first that was matched."""
    return bool(entry["count"]), entry["matched"] is not None


@np.errstate(all="ignore")
def _figures(own: Array, other: Array, tolerance: Tolerance | None) -> Document:
    differs = distance.differing(other, own, tolerance)
    runs = min(own.size, _RUNS)
    places = [np.unravel_index(place, own.shape) for place in np.flatnonzero(differs)[:_PLACES]]
    return {
        "count": int(differs.sum()),
        "max_abs": distance.largest_gap(other, own),
        "places": [{"index": [*map(int, at)], "value": _plain(own[at]), "other": _plain(other[at])} for at in places],
        "spread": np.add.reduceat(differs, np.arange(runs) * own.size // runs, dtype=int).tolist() if places else [],
    }


def _plain(element: Any) -> Any:
    """JSON has no number for NaN or an infinity, so they go by name, as in a tensor."""
    return element.item() if np.isfinite(element) else json.dumps(float(element))


def _show(array: Array) -> str:
    return f"{DType.of(array.dtype)} {show(array.shape)}"
