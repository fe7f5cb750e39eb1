"""Elementwise primitives in NumPy.

Where NumPy's answer depends on the processor, or on an element's position in a SIMD register, one
answer is fixed here: the one that x86-64's scalar instructions give.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from tensorops.ops.ir.primitives import PREDICATES, Elementwise
from tensorops.ops.planning.plan import Formula
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.rounding import round_to

Function: TypeAlias = Callable[..., Array]
"""Takes operands, and fills `out` if it is given one."""


def evaluator(formula: Formula) -> Function:
    """The formula, one whole-array instruction after another."""
    dtypes = formula.dtypes
    last_use = {register: index for index, step in enumerate(formula.instructions) for register in step.registers}
    program = [
        (function(primitive, dtypes[used[-1]], dtype), used, {each for each in used if last_use[each] == index})
        for index, (primitive, dtype, used) in enumerate(formula.instructions)
    ]

    if len(program) == 1 and program[0][1] == tuple(range(len(formula.inputs))):
        return program[0][0]

    def evaluate(*operands: Array) -> Array:
        registers = dict(enumerate(operands))
        for target, (apply, used, finished) in enumerate(program, len(operands)):
            registers[target] = np.asarray(apply(*[registers[each] for each in used]))
            for each in finished:
                del registers[each]
        return registers[len(dtypes) - 1]

    return evaluate


@cache
def function(primitive: Elementwise, operand: DType, result: DType) -> Function:
    """One primitive, for values of dtype `operand`."""
    if primitive is Elementwise.CAST:
        return _filling(partial(_cast, source=operand, target=result))
    if primitive is Elementwise.SELECT:
        return _filling(np.where)
    if primitive is Elementwise.NEXTAFTER:
        return np.nextafter
    if primitive in _SIGN_BIT_ONLY and operand is DType.BFLOAT16:  # ml_dtypes would drop a NaN's payload
        return _filling(partial(_as_float16_bits, getattr(np, primitive)))
    if operand is DType.BFLOAT16 or (operand is DType.FLOAT16 and primitive is Elementwise.ERF):
        wide = function(primitive, DType.FLOAT32, result if primitive in PREDICATES else DType.FLOAT32)
        return _filling(lambda *operands: wide(*(each.astype(np.float32) for each in operands)).astype(result.numpy))
    if primitive is Elementwise.ERF:
        return _erf
    if primitive is Elementwise.ADD and operand.is_float:
        return _add
    ufunc: Function = getattr(np, primitive)
    return ufunc


_SIGN_BIT_ONLY = frozenset({Elementwise.NEGATIVE, Elementwise.ABSOLUTE, Elementwise.COPYSIGN})


def _filling(compute: Callable[..., Array]) -> Function:
    def apply(*operands: Array, out: Array | None = None) -> Array:
        if out is None:
            return compute(*operands)
        np.copyto(out, compute(*operands))
        return out

    return apply


def _as_float16_bits(ufunc: Function, *operands: Array) -> Array:
    return np.asarray(ufunc(*(operand.view(np.float16) for operand in operands))).view(DType.BFLOAT16.numpy)


def _erf(x: Array, out: Array | None = None) -> Array:
    from scipy.special import erf  # slow to import, and needed by nothing else

    return np.asarray(erf(x, out=out))


def _add(a: Array, b: Array, out: Array | None = None) -> Array:
    """IEEE 754 lets the sum of two NaNs carry either payload. We keep the first."""
    total = np.asarray(np.add(a, b, out=out))
    first_is_nan = np.isnan(a)
    if np.count_nonzero(first_is_nan):
        np.add(a, a, out=total, where=first_is_nan)
    return total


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
