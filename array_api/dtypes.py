"""The dtypes, which are NumPy's own objects, and the functions on them."""

import builtins
from typing import NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from tensorops.array_api.array_object import Array, Dtype
from tensorops.array_api.graph import apply
from tensorops.array_api.refusals import catchable
from tensorops.ops.dialects.numpy.promotion import promoted
from tensorops.ops.op import Argument, Operand
from tensorops.schemas.dtypes import BOOL, FLOATS, INTEGERS, NUMERIC, SIGNED, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.tensors import ANYWHERE
from tensorops.schemas.values import infer_dtype

Kind: TypeAlias = Dtype | str | tuple[Dtype | str, ...]

bool = DType.BOOL.numpy
int8 = DType.INT8.numpy
int16 = DType.INT16.numpy
int32 = DType.INT32.numpy
int64 = DType.INT64.numpy
uint8 = DType.UINT8.numpy
uint16 = DType.UINT16.numpy
uint32 = DType.UINT32.numpy
uint64 = DType.UINT64.numpy
float16 = DType.FLOAT16.numpy
bfloat16 = DType.BFLOAT16.numpy
float32 = DType.FLOAT32.numpy
float64 = DType.FLOAT64.numpy

_KINDS = {
    "bool": BOOL,
    "signed integer": SIGNED,
    "unsigned integer": INTEGERS - SIGNED,
    "integral": INTEGERS,
    "real floating": FLOATS,
    "complex floating": frozenset(),
    "numeric": NUMERIC,
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: Dtype


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: Dtype


def dtype_of(given: Array | DTypeLike) -> DType:
    """An array's dtype, or a dtype by any of its names."""
    if isinstance(given, Array | np.ndarray | np.generic):
        given = given.dtype
    try:
        return DType.of(np.dtype(given))
    except InvalidTensor as error:
        raise catchable(error, builtin=TypeError) from None


def astype(x: Array, dtype: DTypeLike, /, *, copy: builtins.bool = True, device: str | None = None) -> Array:
    """Cast. Floats round to nearest even, or toward zero into an integer; integers wrap."""
    if not copy and isinstance(x, Array) and dtype_of(x) is dtype_of(dtype) and device in (None, x.device):
        return x
    cast = Array(apply("astype", x, dtype=dtype_of(dtype).value), is_scalar=isinstance(x, Array) and x._is_scalar)
    return cast if device is None else cast.to_device(device)


def can_cast(from_: Array | DTypeLike, to: DTypeLike, /) -> builtins.bool:
    """Whether promotion takes one dtype to the other."""
    return dtype_of(result_type(from_, to)) is dtype_of(to)


def finfo(type: Array | DTypeLike, /) -> FloatInfo:
    """The limits of a float dtype."""
    dtype = dtype_of(type).numpy
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: Array | DTypeLike, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = dtype_of(type).numpy
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, int(info.max), int(info.min), dtype)


def isdtype(dtype: Dtype, kind: Kind) -> builtins.bool:
    """Whether a dtype is another, or of a kind such as `"integral"`, or any in a tuple of those."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    if unknown := [each for each in kinds if isinstance(each, str) and each not in _KINDS]:
        raise ValueError(f"{unknown[0]!r} is not a kind of dtype; use one of {', '.join(_KINDS)}")
    return any(dtype_of(dtype) in (_KINDS[each] if isinstance(each, str) else [dtype_of(each)]) for each in kinds)


def result_type(*arrays_and_dtypes: Array | DTypeLike | int | float) -> Dtype:
    """The dtype that these are promoted to, as in NumPy 2."""
    if not arrays_and_dtypes:
        raise ValueError("result_type needs at least one array or dtype")
    arguments = [
        Argument("x", Operand("x"), infer_dtype([each]), (), ANYWHERE, each)
        if isinstance(each, int | float) and not isinstance(each, np.generic)
        else Argument("x", Operand("x"), dtype_of(each), (), ANYWHERE)
        for each in arrays_and_dtypes
    ]
    return promoted(arguments)[0].numpy
