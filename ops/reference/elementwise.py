"""Elementwise primitives in NumPy.

Where NumPy's answer depends on the processor, or on an element's position in a SIMD register, one
answer is fixed here: the one that x86-64's scalar instructions give.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from tensorops.ops.ir import powers
from tensorops.ops.ir.primitives import EXACT, PREDICATES, Elementwise, Structural
from tensorops.ops.ir.transcendentals import definition
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.rounding import round_to
from tensorops.schemas.tensors import clean_bools

Function: TypeAlias = Callable[..., Array]

_SIGN_BIT_ONLY = frozenset({Elementwise.NEGATIVE, Elementwise.ABSOLUTE, Elementwise.COPYSIGN})
_IN_CACHE = 2**14  # elements


@cache
def function(primitive: Elementwise, operand: DType, result: DType) -> Function:
    """One primitive, for values of dtype `operand`."""
    if steps := definition(primitive, operand):
        return partial(_by_definition, steps)
    if primitive is Elementwise.CAST:
        return partial(_cast, source=operand, target=result)
    if primitive is Elementwise.BITCAST:
        return lambda x: x.view(result.numpy).copy()
    if primitive in _SIGN_BIT_ONLY and operand is DType.BFLOAT16:  # ml_dtypes would drop a NaN's payload
        return partial(_as_float16_bits, getattr(np, primitive))
    if operand is DType.BFLOAT16 and primitive not in (Elementwise.SELECT, Elementwise.NEXTAFTER):
        wide = function(primitive, DType.FLOAT32, result if primitive in PREDICATES else DType.FLOAT32)
        return lambda *operands: wide(*(each.astype(np.float32) for each in operands)).astype(result.numpy)
    if primitive is Elementwise.ADD and operand.is_float:
        return _add
    if primitive is Elementwise.POWER and operand.is_float:
        x = Value(Structural.INPUT, (), operand, ())
        return partial(
            _power, {each: in_dependency_order([powers.power(x, each)]) for each in powers.exponents(operand)}
        )
    ufunc: Function = _NOT_UFUNCS.get(primitive) or getattr(np, primitive)
    if operand is DType.BOOL and (primitive in PREDICATES or primitive is Elementwise.BITWISE_XOR):
        return lambda *operands: ufunc(*map(clean_bools, operands))  # Beside a broadcast, NumPy compares bytes.
    return ufunc if primitive in EXACT or not operand.is_float else partial(_whatever_the_layout, ufunc)


def _by_definition(steps: Sequence[Value], x: Array) -> Array:
    flat, out = x.reshape(-1), np.empty(x.size, x.dtype)
    for start in range(0, x.size, _IN_CACHE):
        arrays: dict[Value, Array] = {}
        for step in steps:
            if not step.operands:
                arrays[step] = step.params.get("array", flat[start : start + _IN_CACHE])
            else:
                arrays[step] = function(step.primitive, step.operands[-1].dtype, step.dtype)(
                    *map(arrays.get, step.operands)
                )
        out[start : start + _IN_CACHE] = arrays[steps[-1]]
    return out.reshape(x.shape)


def _whatever_the_layout(ufunc: Function, *operands: Array) -> Array:
    """NumPy has other loops, with other last places, for some strides, and for a broadcast or a single element."""
    stretched = np.broadcast_arrays(*operands) if operands[1:] else operands
    shape, size = stretched[0].shape, stretched[0].size
    dense = (each.repeat(2) if size == 1 else np.require(each, requirements=["C", "A"]) for each in stretched)
    return ufunc(*dense).reshape(-1)[:size].reshape(shape)


def _power(definitions: Mapping[float, Sequence[Value]], x: Array, y: Array) -> Array:
    if y.size == 1 and y.item() in definitions:
        return _by_definition(definitions[y.item()], x).reshape(np.broadcast_shapes(x.shape, y.shape))
    result = _whatever_the_layout(np.power, x, y)
    for exponent, steps in definitions.items():
        if (is_defined := y == exponent).any():
            np.copyto(result, _by_definition(steps, x), where=is_defined)
    return result


def _as_float16_bits(ufunc: Function, *operands: Array) -> Array:
    return np.asarray(ufunc(*(operand.view(np.float16) for operand in operands))).view(DType.BFLOAT16.numpy)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


def _fma(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in float64. A sum that looks like a tie may not have been one, and is rounded to odd."""
    product = np.multiply(a, b, dtype=np.float64)
    total = np.asarray(product + c)
    bits = total.view(np.int64)
    if (may_be_a_tie := bits & 2**28 - 1 == 0).any():
        part = total - product
        lost = (product - (total - part)) + (c - part)  # Knuth's TwoSum
        bits += np.where((lost > 0) == (total > 0), 1, -1) * (may_be_a_tie & (np.abs(lost) > 0))
    return total.astype(np.float32)


def _add(a: Array, b: Array) -> Array:
    """IEEE 754 lets the sum of two NaNs carry either payload. We keep the first."""
    total = np.asarray(np.add(a, b))
    if np.count_nonzero(np.isnan(a if a.size < b.size else b)):
        np.add(a, a, out=total, where=np.isnan(a))
    return total


_NOT_UFUNCS: dict[Elementwise, Function] = {Elementwise.SELECT: np.where, Elementwise.ERF: _erf, Elementwise.FMA: _fma}


def _cast(x: Array, source: DType, target: DType) -> Array:
    if source is target:
        return x.copy()
    if source is DType.BFLOAT16:
        return _cast(x.astype(np.float32), DType.FLOAT32, target)
    if source.is_float and target.is_integer:
        return _truncate(x.astype(np.float32) if source.is_half else x, target)
    if not target.is_float:
        return x.astype(target.numpy)
    result = np.asarray(round_to(x, target))
    if source.is_float and DType.FLOAT16 in (source, target):
        # NumPy converts float16 in software, which leaves a signalling NaN signalling. Hardware makes it quiet.
        np.add(result, result, out=result, where=np.isnan(x))
    return result


def _truncate(x: Array, target: DType) -> Array:
    """Round toward zero, by way of int32 or int64. NaN, and what does not fit those, become their lowest value."""
    carrier = DType.INT64 if target.bits == 64 or target is DType.UINT32 else DType.INT32
    edge = 2.0 ** (carrier.bits - 1)
    if x.size and -edge <= x.min() and x.max() < edge:
        return x.astype(carrier.numpy).astype(target.numpy, copy=False)
    if target is DType.UINT64:
        high = x >= edge
        return np.asarray(_truncate(np.where(high, x - edge, x), carrier).astype(np.uint64) ^ high.astype("u8") << 63)
    return np.where(np.abs(x) < edge, x, -edge).astype(carrier.numpy).astype(target.numpy, copy=False)
