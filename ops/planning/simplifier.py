"""Rewriting a graph before it is fused: equal values are merged, constants folded, and long sums cut up."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.functions.logarithms import simple_exponents, simple_power
from tensorops.ops.ir.primitives import ALONG_AXES, VIEWS, Elementwise, Structural
from tensorops.ops.ir.value import Value, constant, in_dependency_order, place
from tensorops.ops.planning import products, summation
from tensorops.ops.planning.folding import KNOWN, LARGEST_FOLDED, fold
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import UNKNOWN


class Simplified(NamedTuple):
    checks: list[Value]
    """The guards, in the order in which they must pass. No other value has one among its operands."""
    results: list[Value]


def simplify(values: Sequence[Value], results: Sequence[Value]) -> Simplified:
    """`values` has everything that the results need, operands first."""
    simplifier, simplified = _Simplifier(), dict[Value, Value]()
    for value in values:
        check_cancelled()
        simplified[value] = simplifier.add(value.of(tuple([simplified[operand] for operand in value.operands])))
    return Simplified(list(simplifier.checks.values()), [simplified[result] for result in results])


def folded(results: Sequence[Value]) -> list[Value] | None:
    """The results as constants, if they come to that and pass their guards."""
    checks, simplified = simplify(in_dependency_order(results), results)
    return None if checks or {each.primitive for each in simplified} - KNOWN else simplified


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
        place([rewritten], value.gpu, self._known, value.node)
        twins: dict[Value, Value] = {}
        for new in in_dependency_order([rewritten], self._known):
            twins[new] = self.add(new.of(tuple([twins.get(each, each) for each in new.operands])))
        return twins.get(rewritten, rewritten)

    def _guarded(self, guard: Value) -> Value:
        x, refused = guard.operands
        if refused.primitive is not Structural.CONSTANT or refused.params["array"]:
            self.checks.setdefault(refused, replace(guard, operands=(refused, refused), dtype=DType.BOOL, shape=()))
            self._unchecked.add(x)  # Nothing may be computed from it ahead of the check.
        return x

    def _merged(self, value: Value) -> Value:
        value = fold(value) if self._unchecked.isdisjoint(value.operands) else value
        value = self._by_key.setdefault(_key(value), value)
        self._known.add(value)
        return value


def _key(value: Value) -> Hashable:
    if value.primitive is Structural.CONSTANT and value.size <= LARGEST_FOLDED:
        return value.dtype, value.shape, value.params["array"].tobytes()
    if value.primitive in (Structural.INPUT, Structural.CONSTANT):
        return value
    return value.primitive, value.operands, value.dtype, value.shape, value.gpu, repr(value.params)


def _rewritten(value: Value) -> Value:
    primitive = value.primitive
    if primitive in ALONG_AXES and value.line_length == 1:
        return _of_one_element(value)
    if primitive is Structural.REDUCE and "totals" not in value.params:
        return summation.in_pieces(value)
    if primitive is Structural.MATMUL:
        return summation.in_blocks(value) if (rewritten := products.rewrite(value)) is value else rewritten
    if primitive is Structural.CONCAT and value.size and not all(part.size for part in value.operands):
        return prim.concat([part for part in value.operands if part.size], value.axes[0])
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
    return x.to(value.dtype) + 0 if summation.is_float_sum(value) else x  # A sum starts from 0.0, so it is never -0.0.


def _power(value: Value) -> Value:
    """For some constant exponents, the part of the definition that serves them. No bit changes."""
    base, exponent = value.operands
    is_number = exponent.primitive is Structural.CONSTANT and not exponent.rank
    if is_number and (number := float(exponent.params["array"])) in simple_exponents(value.dtype):
        return simple_power(prim.widened(base), number).to(value.dtype)
    return value
