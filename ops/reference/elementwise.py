"""Elementwise primitives in NumPy.

Where NumPy's answer depends on the processor, or on an element's position in a SIMD register, one
answer is fixed here: the one that x86-64's scalar instructions give.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.functions import Definition, definition
from tensorops.ops.ir.primitives import PREDICATES, Elementwise
from tensorops.ops.ir.value import Value
from tensorops.ops.reference.multiply_add import fma
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.rounding import round_to
from tensorops.schemas.tensors import clean_bools

Function: TypeAlias = Callable[..., Array]

_SIGN_BIT_ONLY = frozenset({Elementwise.NEGATIVE, Elementwise.ABSOLUTE, Elementwise.COPYSIGN})
_IN_CACHE = 2**13  # elements


@cache
def function(primitive: Elementwise, operand: DType, result: DType) -> Function:
    """One primitive, for values of dtype `operand`."""
    if defined := definition(primitive, operand):
        return partial(_by_definition, defined)
    if primitive is Elementwise.CAST:
        return partial(_cast, source=operand, target=result)
    if primitive is Elementwise.BITCAST:
        return lambda x: x.view(result.numpy).copy()
    if primitive in _SIGN_BIT_ONLY and operand is DType.BFLOAT16:  # ml_dtypes would drop a NaN's payload
        return partial(_as_float16_bits, getattr(np, primitive))
    if operand is DType.BFLOAT16 and primitive is not Elementwise.SELECT:
        wide = function(primitive, DType.FLOAT32, result if primitive in PREDICATES else DType.FLOAT32)
        return lambda *operands: wide(*(each.astype(np.float32) for each in operands)).astype(result.numpy)
    if primitive is Elementwise.ADD and operand.is_float:
        return _add
    if primitive in (Elementwise.MAXIMUM, Elementwise.MINIMUM) and operand.is_float and not operand.is_half:
        return partial(_extreme, getattr(np, primitive))
    ufunc: Function = _NOT_UFUNCS.get(primitive) or getattr(np, primitive)
    if operand is DType.BOOL and (primitive in PREDICATES or primitive is Elementwise.BITWISE_XOR):
        return lambda *operands: ufunc(*map(clean_bools, operands))  # Beside a broadcast, NumPy compares bytes.
    return ufunc


def _by_definition(defined: Definition, *operands: Array) -> Array:
    stretched = np.broadcast_arrays(*operands)
    flat, out = [each.reshape(-1) for each in stretched], np.empty(stretched[0].size, stretched[0].dtype)
    for start in range(0, out.size, _IN_CACHE):
        check_cancelled()
        result, *inputs = (each[start : start + _IN_CACHE] for each in (out, *flat))
        result[...], *is_rare = defined.expand(inputs, _take_step)
        if defined.rare and is_rare[0].any():
            result[is_rare[0]] = _by_definition(defined.rare, *(each[is_rare[0]] for each in inputs))
    return out.reshape(stretched[0].shape)


def _take_step(step: Value, *operands: Array) -> Array:
    if not operands:
        return step.params["array"]  # type: ignore[no-any-return]
    return np.asarray(function(step.primitive, step.operands[-1].dtype, step.dtype)(*operands))


def _extreme(ufunc: np.ufunc, a: Array, b: Array) -> Array:
    """Of two zeros, the second."""
    np.copyto(result := np.asarray(ufunc(a, b)), b, where=a == b)
    return result


def _as_float16_bits(ufunc: Function, *operands: Array) -> Array:
    return np.asarray(ufunc(*(operand.view(np.float16) for operand in operands))).view(DType.BFLOAT16.numpy)


def _add(a: Array, b: Array) -> Array:
    """IEEE 754 lets the sum of two NaNs carry either payload. We keep the first."""
    total = np.asarray(np.add(a, b))
    if np.count_nonzero(np.isnan(a if a.size < b.size else b)):
        np.add(a, a, out=total, where=np.isnan(a))
    return total


_NOT_UFUNCS: dict[Elementwise, Function] = {Elementwise.SELECT: np.where, Elementwise.FMA: fma}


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
