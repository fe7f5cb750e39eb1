"""The thirteen element types, their aliases and their categories."""

from enum import StrEnum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.messages import quote

Array: TypeAlias = NDArray[Any]


class DType(StrEnum):
    """An element type."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __init__(self, name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
        self.itemsize = self.numpy.itemsize
        self.bits = 8 * self.itemsize
        self.is_float = "float" in name
        self.is_integer = "int" in name
        self.is_signed = name.startswith("int")
        self.is_half = self.is_float and self.bits == 16

    __hash__ = str.__hash__  # Enum's own is written in Python, and dtypes are hashed on every request.

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The lowest and highest values: infinities for a float."""
        if self.is_integer:
            info = np.iinfo(self.numpy)
            return int(info.min), int(info.max)
        return (-np.inf, np.inf) if self.is_float else (False, True)

    @classmethod
    def _missing_(cls, spelling: object) -> "DType | None":
        return _SPELLINGS.get(spelling.strip().lower()) if isinstance(spelling, str) else None

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "DType":
        """The counterpart of a NumPy dtype of either byte order."""
        found = _BY_NUMPY.get(dtype) or _BY_NUMPY.get(dtype.newbyteorder("="))
        if found is not None:
            return found
        if dtype == "V2":
            raise InvalidTensor(
                "the dtype is V2, two bytes of no stated type, which is how NumPy saves bfloat16; "
                "send it as safetensors, or as a tensor with dtype bfloat16 and the raw bytes"
            )
        raise InvalidTensor(f"the dtype {quote(dtype)} is not supported; use one of {', '.join(cls)}")


def _spellings(dtype: DType) -> list[str]:
    if dtype is DType.BOOL:
        return ["bool", "boolean", "bool_", "b1", "|b1", "?"]
    if dtype is DType.BFLOAT16:
        return ["bfloat16", "bf16"]
    kind = dtype.numpy.kind
    by_bits = [f"{kind}{dtype.bits}", *([f"fp{dtype.bits}"] if dtype.is_float else [])]
    # Without a byte-order mark, i8 counts bits as in safetensors and MLIR. With one, it counts bytes as in NumPy.
    by_bytes = [f"{order}{kind}{dtype.itemsize}" for order in "<=|"]
    return [dtype.value, *by_bits, *by_bytes]


_SPELLINGS = {
    **{f"{dtype.numpy.kind}{dtype.itemsize}": dtype for dtype in DType if dtype is not DType.BFLOAT16},
    **{spelling: dtype for dtype in DType for spelling in _spellings(dtype)},
    "half": DType.FLOAT16,
    "single": DType.FLOAT32,
    "double": DType.FLOAT64,
}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}

DTypes: TypeAlias = frozenset[DType]

ANY: DTypes = frozenset(DType)
BOOL: DTypes = frozenset({DType.BOOL})
FLOATS: DTypes = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS: DTypes = frozenset(dtype for dtype in DType if dtype.is_integer)
SIGNED: DTypes = frozenset(dtype for dtype in DType if dtype.is_signed)
NUMERIC: DTypes = FLOATS | INTEGERS


def dtypes(names: str) -> DTypes:
    """The set that a string such as `"int32 float32"` names."""
    return frozenset(map(DType, names.split()))


def in_order(some: DTypes) -> list[DType]:
    return [dtype for dtype in DType if dtype in some]
