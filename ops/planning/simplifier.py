"""Rewriting a graph before it is fused: equal values are merged, constants folded, and reductions put in order."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorops.ops import reference
from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir import powers
from tensorops.ops.ir.primitives import ALONG_AXES, LEAVES, VIEWS, Elementwise, Structural
from tensorops.ops.ir.value import Value, constant, in_dependency_order, place
from tensorops.ops.planning import summation
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.tensors import UNKNOWN

_LARGEST_FOLDED = 4096  # elements; planning must stay quick, and a plan small
_NEVER_FOLDED = LEAVES | {Structural.BROADCAST, Structural.NONZERO}


class Simplified(NamedTuple):
    checks: list[Value]
    """The guards, in the order in which they must pass. No other value has one among its operands."""
    results: list[Value]


def simplify(values: Sequence[Value], results: Sequence[Value]) -> Simplified:
    """`values` has everything that the results need, operands first."""
    simplifier, simplified = _Simplifier(), dict[Value, Value]()
    for value in values:
        checkpoint()
        simplified[value] = simplifier.add(value.of(tuple([simplified[operand] for operand in value.operands])))
    return Simplified(list(simplifier.checks.values()), [simplified[result] for result in results])


def folded(results: Sequence[Value]) -> list[Value] | None:
    """The results as constants, if they come to that and pass their guards."""
    checks, simplified = simplify(in_dependency_order(results), results)
    return None if checks or any(each.primitive is not Structural.CONSTANT for each in simplified) else simplified


class _Simplifier:
    def __init__(self) -> None:
        self.checks: dict[Value, Value] = {}
        self._by_key: dict[Hashable, Value] = {}
        self._known: set[Value] = set()
        self._unchecked: set[Value] = set()

    def add(self, value: Value) -> Value:
        """The simplest equal of a value whose operands are simplified."""
        if value.primitive is Structural.GUARD:
            return self._guarded(value)
        if (rewritten := _rewritten(value)) is value:
            return self._merged(value)
        place([rewritten], value.gpu, self._known)
        twins: dict[Value, Value] = {}
        for new in in_dependency_order([rewritten], self._known):
            twins[new] = self._merged(new.of(tuple([twins.get(each, each) for each in new.operands])))
        return twins.get(rewritten, rewritten)

    def _guarded(self, guard: Value) -> Value:
        x, refused = guard.operands
        if refused.primitive is not Structural.CONSTANT or refused.params["array"]:
            self.checks.setdefault(refused, replace(guard, operands=(refused, refused), dtype=DType.BOOL, shape=()))
            self._unchecked.add(x)  # Nothing may be computed from it ahead of the check.
        return x

    def _merged(self, value: Value) -> Value:
        if self._is_foldable(value):
            with np.errstate(all="ignore"):
                array = reference.function(value, TRUSTED)(*(each.params["array"] for each in value.operands))
            value = constant(np.asarray(array, order="C"), value.dtype)
        value = self._by_key.setdefault(_key(value), value)
        self._known.add(value)
        return value

    def _is_foldable(self, value: Value) -> bool:
        """A broadcast is left alone, since its operand takes less memory and fewer loads."""
        for operand in value.operands:
            if operand.primitive is not Structural.CONSTANT or operand in self._unchecked:
                return False
        sizes = (each.size for each in (value, *value.operands))
        return value.primitive not in _NEVER_FOLDED and not value.gpu and all(0 < n <= _LARGEST_FOLDED for n in sizes)


def _key(value: Value) -> Hashable:
    if value.primitive is Structural.CONSTANT and value.size <= _LARGEST_FOLDED:
        return value.dtype, value.shape, value.params["array"].tobytes()
    if value.primitive in LEAVES:
        return value
    return (
        value.primitive,
        value.operands,
        value.dtype,
        value.shape,
        value.gpu,
        (value.params and repr(value.params)) or "",
    )


def _rewritten(value: Value) -> Value:
    primitive = value.primitive
    if primitive in ALONG_AXES and value.line_length == 1:
        return _of_one_element(value)
    if primitive is Structural.REDUCE and "totals" not in value.params:
        return summation.in_order(value)
    if primitive is Structural.MATMUL and value.dtype.is_float:
        return summation.in_chunks(value)
    if primitive is Elementwise.POWER and value.dtype.is_float:
        return _power(value)
    if primitive not in VIEWS or UNKNOWN in value.shape:
        return value
    (x,) = value.operands
    if primitive is Structural.RESHAPE and x.primitive is Structural.RESHAPE and x.gpu == value.gpu:
        return prim.reshape(x.operands[0], value.shape)
    return value


def _of_one_element(value: Value) -> Value:
    (x,) = value.operands
    if value.primitive is Structural.ARG_REDUCE:
        return prim.broadcast_to(constant(0, value.dtype), value.shape)
    is_float_sum = value.primitive is Structural.REDUCE and value.params["how"] == "add" and x.dtype.is_float
    return x.to(value.dtype) + 0 if is_float_sum else x  # A sum starts from 0.0, so it is never -0.0.


def _power(value: Value) -> Value:
    """With a constant exponent that has a definition of its own, a power can be compiled."""
    base, exponent = value.operands
    is_number = exponent.primitive is Structural.CONSTANT and not exponent.rank
    if is_number and (number := float(exponent.params["array"])) in powers.exponents(value.dtype):
        return powers.power(base, number)
    return value
