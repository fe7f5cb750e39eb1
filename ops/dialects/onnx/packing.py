"""Small codes, packed into the bits of words."""

from typing import Annotated, NamedTuple, Self, TypeAlias

from pydantic import Field

from tensorops.ops.dialects.composites import padding, with_unit_axes
from tensorops.ops.dialects.onnx.common import INT64, DataType, dialect, require_shape
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis, replaced, sizes_of
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import one_element
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import InvalidValue

Bits: TypeAlias = Annotated[int, Field(ge=1, le=8)] | None
Radix: TypeAlias = Annotated[int, Field(ge=2, le=256)] | None
GroupSize: TypeAlias = Annotated[int, Field(ge=1, le=62)] | None

_WORDS = dtypes("uint8 uint32")


class _Groups(NamedTuple):
    """`size` codes are the digits of one number, lowest first."""

    radix: int
    size: int

    @classmethod
    def of(cls, bits: Bits, radix: Radix, size: GroupSize) -> Self:
        if bits and not (radix or size):
            return cls(2**bits, 1)
        if bits or not (radix and size) or radix**size >= 2**63:
            raise InvalidValue("give either bits, or radix and group_size with radix ** group_size under 2 ** 63")
        return cls(radix, size)

    @property
    def largest(self) -> int:
        return int(self.radix**self.size) - 1

    @property
    def bits(self) -> int:
        return self.largest.bit_length()

    @property
    def dtype(self) -> DType:
        return DType.INT16 if self.bits < 15 else DType.INT64


def _joined(digits: Value, radix: int, count: int, dtype: DType) -> Value:
    """Each `count` digits of the last axis as a number. The last number is filled up with zeros."""
    numbers = -(-digits.shape[-1] // count)
    filled = padding.with_value(digits, digits.rank - 1, 0, numbers * count - digits.shape[-1])
    grouped = prim.reshape(filled, (*digits.shape[:-1], numbers, count)).to(dtype)
    return prim.reduce("add", grouped * constant([radix**place for place in range(count)], dtype), -1)


def _split(numbers: Value, radix: int, count: int, kept: int | None = None) -> Value:
    """Undoes `_joined`, and keeps so many digits."""
    digits = with_unit_axes(numbers, -1) // constant([radix**place for place in range(count)], numbers.dtype) % radix
    flat = prim.reshape(digits.to(DType.UINT8), (*numbers.shape[:-1], numbers.shape[-1] * count))
    return prim.slice_axis(flat, -1, slice(kept))


def _swapped_with_last(x: Value, axis: int) -> Value:
    return prim.transpose(x, [{axis: x.rank - 1, x.rank - 1: axis}.get(each, each) for each in range(x.rank)])


@dialect.op(
    "Pack",
    [Operand("X", dtypes("uint8"))],
    example={"inputs": [{"dtype": "uint8", "data": [1, 2, 3]}], "attrs": {"bits": 5}},
)
def pack(
    x: Value, *, axis: int = -1, bits: Bits = None, radix: Radix = None, group_size: GroupSize = None,
    output_type: DataType = DType.UINT8,
) -> Value:  # fmt: skip
    """Pack the codes along an axis into words, lowest bit first: each in `bits`, or in groups of digits of a radix."""
    groups, axis = _Groups.of(bits, radix, group_size), one_axis(axis, x.rank)
    if output_type not in _WORDS:
        raise InvalidValue(f"output_type must be uint8 or uint32, got {output_type}")
    codes = prim.guard(x, refuse=x > groups.radix - 1, error=InvalidValue(f"a code is over {groups.radix - 1}"))
    numbers = _joined(_swapped_with_last(codes, axis), groups.radix, groups.size, groups.dtype)
    return _swapped_with_last(_joined(_split(numbers, 2, groups.bits), 2, output_type.bits, output_type), axis)


@dialect.op(
    "Unpack",
    [Operand("X", _WORDS), known("count", INT64)],
    shape=[one_element("count")],
    example={"inputs": [{"dtype": "uint8", "data": [65, 12]}, 3], "attrs": {"bits": 5}},
)
def unpack(
    x: Value, count: Array, *, axis: int = -1, bits: Bits = None, radix: Radix = None, group_size: GroupSize = None
) -> Value:
    """Undo Pack, which was given `count` codes along the axis."""
    groups, axis, (length,) = _Groups.of(bits, radix, group_size), one_axis(axis, x.rank), sizes_of([count.item()])
    used = -(-length // groups.size) * groups.bits
    words = _swapped_with_last(require_shape("X", x, replaced(x.shape, axis, -(-used // x.dtype.bits))), axis)
    numbers = _joined(_split(words, 2, x.dtype.bits, used), 2, groups.bits, groups.dtype)
    if groups.largest + 1 < 2**groups.bits:
        error = InvalidValue(f"a group of codes stands for a number over {groups.largest}")
        numbers = prim.guard(numbers, refuse=numbers > groups.largest, error=error)
    return _swapped_with_last(_split(numbers, groups.radix, groups.size, length), axis)
