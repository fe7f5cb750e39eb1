"""DequantizePacked: the blocks in which GGUF files keep quantised weights. Each format reads its fields in turn."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Annotated, NamedTuple

from pydantic import Field

from tensorops.ops.dialects.onnx.common import DataType, dialect, require_shape
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import show

_IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_TWICE_FLOAT4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


class _Fields:
    """Each field comes as `[blocks, elements]`."""

    def __init__(self, blocks: Value) -> None:
        self._blocks, self._read = blocks, 0

    def bytes(self, count: int, dtype: DType = DType.UINT8) -> Value:
        self._read += count
        return prim.slice_axis(self._blocks, 1, slice(self._read - count, self._read)).to(dtype).to(DType.INT32)

    def float(self, dtype: DType = DType.FLOAT16) -> Value:
        shifts = constant([*range(0, dtype.bits, 8)], DType.INT32)
        bits = prim.reduce("add", self.bytes(dtype.itemsize) << shifts, 1, keepdims=True)
        return prim.bitcast(bits.to(DType(f"int{dtype.bits}")), dtype).to(DType.FLOAT32)

    def codes(self, count: int, bits: int, run: int) -> Value:
        """`count` codes. A run of bytes has one in the lowest bits of each, and then one in the next bits of each."""
        blocks, nbytes = self._blocks.shape[0], count * bits // 8
        runs = prim.reshape(self.bytes(nbytes), (blocks, nbytes // run, 1, run))
        shifts = prim.reshape(constant([*range(0, 8, bits)], DType.INT32), (8 // bits, 1))
        return prim.reshape(runs >> shifts & 2**bits - 1, (blocks, count))


def _scaled(scales: Value, codes: Value, offsets: Value | None = None) -> Value:
    """Each of a block's scales and offsets is for an equal share of its codes."""
    (blocks, count), shares = codes.shape, scales.shape[1]
    values = prim.reshape(scales, (blocks, shares, 1)) * _real(prim.reshape(codes, (blocks, shares, count // shares)))
    return values + prim.reshape(offsets, (blocks, shares, 1)) if offsets else values


def _real(x: Value) -> Value:
    return x.to(DType.FLOAT32)


def _looked_up(table: list[int], codes: Value) -> Value:
    return prim.gather(constant(table, DType.FLOAT32), codes.to(DType.INT64), 0)


def _q4_or_q5(f: _Fields, bits: int, has_offset: bool) -> Value:
    scale, offset = f.float(), f.float() if has_offset else None
    codes = (f.codes(32, 1, 1) << 4 if bits == 5 else 0) + f.codes(32, 4, 16)
    return _scaled(scale, codes if has_offset else codes - 2 ** (bits - 1), offset)


def _q8_1(f: _Fields) -> Value:
    scale, _sum = f.float(), f.float()
    return _scaled(scale, f.bytes(32, DType.INT8))


def _q2_k(f: _Fields) -> Value:
    steps, codes = f.bytes(16), f.codes(256, 2, 32)
    return _scaled(f.float() * _real(steps & 15), codes, -(f.float() * _real(steps >> 4)))


def _q3_k(f: _Fields) -> Value:
    codes = (f.codes(256, 1, 32) << 2 | f.codes(256, 2, 32)) - 4
    steps = (f.codes(16, 4, 8) | f.codes(16, 2, 4) << 4) - 32
    return _scaled(f.float() * _real(steps), codes)


def _q4_k_or_q5_k(f: _Fields, bits: int) -> Value:
    scale, offset, first, second, rest = f.float(), f.float(), f.bytes(4), f.bytes(4), f.bytes(4)
    steps, lows = (
        _real(prim.concat([own & 63, own >> 6 << 4 | nibbles], 1))
        for own, nibbles in ((first, rest & 15), (second, rest >> 4))
    )
    codes = (f.codes(256, 1, 32) << 4 if bits == 5 else 0) + f.codes(256, 4, 32)
    return _scaled(scale * steps, codes, -(offset * lows))


def _q6_k(f: _Fields) -> Value:
    codes = (f.codes(256, 4, 64) | f.codes(256, 2, 32) << 4) - 32
    return _scaled(_real(f.bytes(16, DType.INT8)) * f.float(), codes)


def _iq4_xs(f: _Fields) -> Value:
    scales = f.float() * _real((f.codes(8, 2, 1) << 4 | f.codes(8, 4, 1)) - 32)
    return _scaled(scales, _looked_up(_IQ4_LEVELS, f.codes(256, 4, 16)))


def _mxfp4(f: _Fields) -> Value:
    exponent = f.bytes(1)
    half_scale = prim.bitcast(select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23), DType.FLOAT32)
    return _scaled(half_scale, _looked_up(_TWICE_FLOAT4, f.codes(32, 4, 16)))


class _Format(NamedTuple):
    elements: int
    nbytes: int
    decode: Callable[[_Fields], Value]


_FORMATS = {
    "gguf:q4_0": _Format(32, 18, partial(_q4_or_q5, bits=4, has_offset=False)),
    "gguf:q4_1": _Format(32, 20, partial(_q4_or_q5, bits=4, has_offset=True)),
    "gguf:q5_0": _Format(32, 22, partial(_q4_or_q5, bits=5, has_offset=False)),
    "gguf:q5_1": _Format(32, 24, partial(_q4_or_q5, bits=5, has_offset=True)),
    "gguf:q8_0": _Format(32, 34, lambda f: _scaled(f.float(), f.bytes(32, DType.INT8))),
    "gguf:q8_1": _Format(32, 36, _q8_1),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, partial(_q4_k_or_q5_k, bits=4)),
    "gguf:q5_k": _Format(256, 176, partial(_q4_k_or_q5_k, bits=5)),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda f: _scaled(f.float(DType.FLOAT32), f.bytes(256, DType.INT8))),
    "gguf:iq4_nl": _Format(32, 18, lambda f: _scaled(f.float(), _looked_up(_IQ4_LEVELS, f.codes(32, 4, 16)))),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:mxfp4": _Format(32, 17, _mxfp4),
}


@dialect.op(
    "DequantizePacked",
    [Operand("x", dtypes("uint8"))],
    notes=[f"The formats are {', '.join(_FORMATS)}."],
    example={
        "inputs": [{"dtype": "uint8", "data": [0, 60, *range(16)]}],
        "attrs": {"format": "gguf:q4_0", "shape": [32]},
    },
)
def dequantize_packed(
    x: Value, *, format: str, output_dtype: DataType = DType.FLOAT32,
    shape: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=32, fail_fast=True)],
) -> Value:  # fmt: skip
    """Decode the bytes of a tensor of this shape, in one of GGUF's formats."""
    if format not in _FORMATS:
        raise InvalidValue(f"the format {quote(format)} is not supported; use one of {', '.join(_FORMATS)}")
    if not output_dtype.is_float:
        raise InvalidValue(f"output_dtype must be a float, got {output_dtype}")
    elements, nbytes, decode = _FORMATS[format]
    if shape[-1] % elements:
        raise ShapeMismatch(f"the last axis needs whole blocks of {elements} elements, got shape {show(tuple(shape))}")
    count = prod(shape) // elements
    blocks = prim.reshape(require_shape("x", x, (count * nbytes,)), (count, nbytes))
    return prim.reshape(decode(_Fields(blocks)), shape).to(output_dtype)
