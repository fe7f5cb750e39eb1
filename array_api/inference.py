"""The dtypes and shapes of one op's results, as the checker gives them, with nothing run."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tensorops.ops import catalogue
from tensorops.ops.backends.reference import ReferenceBackend
from tensorops.ops.checking.checker import check
from tensorops.ops.checking.dry_runs import MAY_DEPEND_ON_SIZES
from tensorops.ops.checking.oracles import NotWithoutRunning, StaticOracle
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.calls import op_call
from tensorops.ops.graphs.graph import Name
from tensorops.ops.op import Op, Role
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.errors import InvalidGraph, TensorOpsError
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.requests import OpRequest
from tensorops.schemas.tensors import UNKNOWN, Number, Tensor

Form: TypeAlias = Tensor | Number | None
"""An operand: a tensor, which needs data only if it decides a shape; a bare scalar; or a gap."""
Results: TypeAlias = Mapping[str, Tensor]

_ORDINARY_SIZES = (5040, 10080)  # They divide in many ways.
_MOST_ANSWERS = 4096


class _AnyDevice(Devices):
    """Which devices there are is known only where the graph runs."""

    def require(self, name: str | None) -> None:
        pass


_answers: dict[Hashable, Results] = {}  # Emptied when full, since an LRU order would slow every node.


def infer(name: str, operands: Sequence[Form], attrs: Mapping[str, Any]) -> Results:
    """Each result without its data, by name, or the checker's error. A size that is not known is `UNKNOWN`."""
    op = catalogue.find(name)
    if _reads_values(op):
        return _inferred(op, operands, attrs)
    # repr keeps apart what Python takes for equal: 1, 1.0 and True.
    key = (op, repr(attrs), *[each[:3] if type(each) is Tensor else repr(each) for each in operands])
    if (results := _answers.get(key)) is None:
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        results = _answers[key] = _inferred(op, operands, attrs)
    return results


@cache
def _reads_values(op: Op) -> bool:
    return op.takes_checker or any(operand.role is Role.CONSTANT for operand in op.operands)


def _inferred(op: Op, operands: Sequence[Form], attrs: Mapping[str, Any]) -> Results:
    """Values that decide a shape and are not computed yet are supposed to be all 1, and then all 2."""
    roles = [op.operands[min(place, len(op.operands) - 1)].role for place in range(len(operands)) if op.operands]
    missing = [
        place
        for place, (each, role) in enumerate(zip(operands, roles, strict=False))
        if role is Role.CONSTANT and isinstance(each, Tensor) and each.array is None
    ]
    outcomes = [
        outcome
        for value in ((1, 2) if missing else (1,))
        for outcome in _Trials(op, operands, attrs, dict.fromkeys(missing, value)).outcomes()
    ]
    if len({tuple(len(each.shape) for each in outcome.values()) for outcome in outcomes}) > 1:
        raise InvalidGraph(f"{op.name}: the number of results or of their axes depends on a size that is not known yet")
    agreed = {}
    for name, first in outcomes[0].items():
        by_axis = zip(*(outcome[name].shape for outcome in outcomes), strict=True)
        agreed[name] = first._replace(shape=tuple(sizes[0] if len(set(sizes)) == 1 else UNKNOWN for sizes in by_axis))
    return agreed


class _Trials:
    """Checks an op with guesses for the unknown sizes. What differs from one guess to another is unknown too."""

    def __init__(self, op: Op, operands: Sequence[Form], attrs: Mapping[str, Any], values: Mapping[int, int]) -> None:
        self.op, self.operands, self.attrs, self.values = op, operands, attrs, values
        self.shapes = {place: each.shape for place, each in enumerate(operands) if isinstance(each, Tensor)}
        self.unknown = [
            (place, axis - len(shape))
            for place, shape in self.shapes.items()
            for axis, size in enumerate(shape)
            if size == UNKNOWN
        ]
        self.errors: list[TensorOpsError] = []

    def outcomes(self) -> list[Results]:
        if not self.unknown:
            return [self._checked({})]
        guesses = self._guesses()
        alike = {size: self._tried(dict.fromkeys(self.unknown, size)) for size in guesses}
        found = list(alike.values())
        if not all(alike[size] for size in _ORDINARY_SIZES):
            # Some unknown size is tied to a known one. The others show when they are varied apart from it.
            groups = {frozenset([axis]) for axis in self.unknown}
            groups |= {frozenset(other for other in self.unknown if other[1] == axis) for _, axis in self.unknown}
            found += [
                self._tried({axis: size if axis in group else base for axis in self.unknown})
                for base in guesses
                if alike[base] or base == 1
                for group in groups
                for size in guesses
            ]
        if not any(found):
            raise type(self.errors[0])(self._with_unknowns_shown(self.errors[0].detail))
        return [outcome for outcome in found if outcome]

    def _guesses(self) -> list[int]:
        """The ordinary and the smallest sizes, and those that the other sizes and the attrs could call for."""
        named = [abs(number) for number in _integers_in(list(self.attrs.values()))]
        known = [size for shape in self.shapes.values() for size in shape if size != UNKNOWN]
        total = prod(filter(None, named))
        shares = [total // abs(prod(shape)) for shape in self.shapes.values() if prod(shape)]
        return list(dict.fromkeys([*_ORDINARY_SIZES, 0, 1, 2, *known, *named, *shares, 2 * total]))

    def _with_unknowns_shown(self, detail: str) -> str:
        for shape in self.shapes.values():
            supposed = [_ORDINARY_SIZES[0] if size == UNKNOWN else size for size in shape]
            detail = detail.replace(str(supposed), str(list(shape)).replace(str(UNKNOWN), "?"))
        return detail

    def _tried(self, sizes: Mapping[tuple[int, int], int]) -> Results | None:
        try:
            return self._checked(sizes)
        except MAY_DEPEND_ON_SIZES as error:
            # A copy, since a traceback would hold the caller's arrays in a cycle.
            self.errors.append(type(error)(error.detail))
            return None

    def _checked(self, sizes: Mapping[tuple[int, int], int]) -> Results:
        operands: list[Any] = list(self.operands)
        for place, each in enumerate(operands):
            if isinstance(each, Tensor):
                rank = len(each.shape)
                shape = tuple(sizes.get((place, axis - rank), size) for axis, size in enumerate(each.shape))
                supposed = np.full(shape, self.values[place], each.dtype.numpy) if place in self.values else each.array
                operands[place] = Tensor(each.dtype, shape, each.placement, supposed)
        request = OpRequest.model_construct(inputs=operands, attrs=dict(self.attrs), outputs=None)
        call = op_call(self.op, request, lambda given: read_input(given, TRUSTED), TRUSTED)
        arrays: dict[Name, Any] = {name: getattr(each, "array", None) for name, each in call.inputs.items()}
        oracle = StaticOracle(
            {name: each for name, each in arrays.items() if each is not None}, ReferenceBackend(), TRUSTED
        )
        try:
            results = check(call, _devices(), TRUSTED, oracle)
        except NotWithoutRunning:
            raise InvalidGraph(f"{self.op.name}: its shapes are known only once it runs; use Client.call") from None
        return {each.name: Tensor(each.value.dtype, each.value.shape, each.placement) for each in results}


@cache
def _devices() -> Devices:
    return _AnyDevice(EngineSettings(), ReferenceBackend())


def _integers_in(pending: list[Any]) -> Iterator[int]:
    while pending:
        if isinstance(given := pending.pop(), list):
            pending += given
        elif type(given) is int:
            yield given
