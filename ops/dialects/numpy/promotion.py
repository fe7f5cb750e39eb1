"""NumPy 2's type promotion (NEP 50), as dtype rules.

NumPy itself is asked wherever it can answer. bfloat16 promotes as float16 does, and the two together give float32.
"""

from collections.abc import Iterable

import numpy as np

from tensorops.ops.op import Argument, Dialect, DTypeRule
from tensorops.ops.rules import Arguments, names, stated
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import DTypeMismatch, DTypeUnsupported
from tensorops.schemas.messages import listing


def _stand_ins(values: Arguments) -> list[np.dtype | type]:
    """What NumPy should take each value for: a dtype, or the type of a Python scalar."""
    both_halves = {DType.FLOAT16, DType.BFLOAT16} <= {value.dtype for value in values}
    for_bfloat16 = np.dtype(np.float32 if both_halves else np.float16)

    def stand_in(value: Argument) -> np.dtype | type:
        if type(value.scalar) in (int, float):
            return type(value.scalar)
        return for_bfloat16 if value.dtype is DType.BFLOAT16 else value.dtype.numpy

    return [stand_in(value) for value in values]


def _ours(answers: Iterable[np.dtype], values: Arguments) -> list[DType]:
    half = DType.BFLOAT16 if any(value.dtype is DType.BFLOAT16 for value in values) else DType.FLOAT16
    return [half if answer == np.float16 else DType.of(answer) for answer in answers]


def promoted(values: Arguments) -> list[DType]:
    """The values are promoted to one dtype, as in NumPy 2."""
    common = np.result_type(*(each() if isinstance(each, type) else each for each in _stand_ins(values)))
    return _ours([common] * len(values), values)


def promoted_for(ufunc: np.ufunc) -> DTypeRule:
    def rule(values: Arguments) -> list[DType]:
        given = _stand_ins(values) if stated(values) else [value.dtype.numpy for value in values]
        try:
            return _ours(ufunc.resolve_dtypes((*given, None))[: len(values)], values)
        except TypeError:
            got = listing(value.dtype for value in values)
            error = DTypeUnsupported if len({value.dtype for value in values}) == 1 else DTypeMismatch
            raise error(f"is not defined for {names(values)} of dtype {got}; cast them first") from None

    rule.__doc__ = f"As `numpy.{ufunc.__name__}` promotes them."
    return rule


def promoted_to_float(values: Arguments) -> list[DType]:
    """Integers and bools become the smallest float that holds them, as in `numpy.exp`."""
    return list(promoted_for(np.exp)(values))


def promoted_exactly(values: Arguments) -> list[DType]:
    """The values are promoted as in NumPy 2. Integers always compare exactly, whatever their dtypes."""
    if not all(value.dtype.is_integer for value in values):
        return promoted(values)
    common = promoted(values)[0]
    low, high = common.bounds
    if common.is_integer and all(value.scalar is None or low <= value.scalar <= high for value in values):
        return [common] * len(values)
    return [DType.UINT64 if _is_unsigned_only(value) else DType.INT64 for value in values]


def _is_unsigned_only(value: Argument) -> bool:
    return value.dtype is DType.UINT64 or (value.scalar or 0) >= 2**63


def promoted_with_loose_bounds(values: Arguments) -> list[DType]:
    """Promoted as in NumPy 2. A bare `min` below an integer dtype's range, or `max` above it, is ignored."""
    common = promoted(values)[0]
    low, high = common.bounds

    def is_loose(value: Argument) -> bool:
        return value.scalar is not None and {"min": value.scalar < low, "max": value.scalar > high}.get(
            value.name, False
        )

    return [DType.FLOAT64 if common.is_integer and is_loose(value) else common for value in values]


def promoted_in_place(values: Arguments) -> list[DType]:
    """As `x1 += x2`: the promoted dtype may be wider than that of `x1`, but not of a higher kind."""
    target, other = values
    common = promoted(values)[0]
    if not target.is_bare and not fits_in_place(common, target.dtype):
        raise DTypeMismatch(
            f"the sum of {target.dtype} and {other.dtype} is {common}, which cannot go into {target.name}; "
            f"cast {other.name} to {target.dtype} first"
        )
    return [common if target.is_bare else target.dtype, common]


def fits_in_place(result: DType, target: DType) -> bool:
    """NumPy's `same_kind` casting."""
    return _kind(result) <= _kind(target)


def first_decides(values: Arguments) -> list[DType]:
    """The others are cast to the dtype of the first."""
    return [values[0].dtype] * len(values)


def _kind(dtype: DType) -> int:
    return 3 if dtype.is_float else 2 if dtype.is_signed else 1 if dtype.is_integer else 0


dialect = Dialect("numpy", dtype=promoted, bools_are_numbers=True, evidence="Checked by running NumPy 2.")
