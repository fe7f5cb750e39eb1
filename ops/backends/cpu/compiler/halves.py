"""16-bit floats, which kernels hold as their bits."""

from typing import Any

from llvmlite import ir
from numba import types

from tensorops.ops.backends.cpu.compiler.intrinsics import I16, I32, intrinsic


def _widened_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


def _narrowed_float16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)


from_float16 = intrinsic(types.float32)(_widened_float16)
to_float16 = intrinsic(types.uint16)(_narrowed_float16)


@intrinsic(types.uint16)
def add_float16(builder: Any, a: Any, b: Any) -> Any:
    """Of two NaNs the first. It is looked for among the 16-bit words, of which a vector holds twice as many."""
    is_nan = builder.icmp_signed(">", builder.and_(a, I16(0x7FFF)), I16(0x7C00))
    b = builder.select(is_nan, I16(0), b)
    return _narrowed_float16(builder, builder.fadd(_widened_float16(builder, a), _widened_float16(builder, b)))


@intrinsic(types.float32)
def from_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), ir.FloatType())


@intrinsic(types.uint16)
def to_bfloat16(builder: Any, value: Any) -> Any:
    """Round to nearest even. A NaN keeps only its sign, as in ml_dtypes."""
    bits = builder.bitcast(value, I32)
    rounded = builder.add(bits, builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF)))
    nan = builder.or_(builder.and_(bits, I32(0x8000_0000)), I32(0x7FC0_0000))
    chosen = builder.select(builder.fcmp_unordered("uno", value, value), nan, rounded)
    return builder.trunc(builder.lshr(chosen, I32(16)), I16)


@intrinsic(types.uint32)
def paired(builder: Any, first: Any, second: Any) -> Any:
    return builder.or_(builder.zext(first, I32), builder.shl(builder.zext(second, I32), I32(16)))
