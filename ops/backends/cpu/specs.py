"""Which kernels there can be, and which are compiled ahead of need."""

import platform
from functools import cache
from typing import Literal, TypeAlias

from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.plan import Formula, Instruction
from tensorops.schemas.dtypes import DType

KernelSpec: TypeAlias = Formula | Literal["walk", "tally", "coordinates", "lead", "follow"]
"""A formula's loop over contiguous operands, or one of the hand-written kernels."""

LONGEST_FORMULA = 32

# Primitives whose result is exactly defined. The others always run in NumPy, so compiling never changes an answer.
EXACT = frozenset(
    Elementwise(name)
    for name in """
        cast select add subtract multiply divide maximum minimum negative absolute floor ceil trunc rint sqrt
        bitwise_and bitwise_or bitwise_xor invert left_shift right_shift equal not_equal less less_equal isnan isinf
    """.split()  # noqa: SIM905
)

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


@cache
def host() -> tuple[str, str]:
    """The processor's name and features, as LLVM spells them."""
    from llvmlite import binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def compilable(value: Value) -> bool:
    source, target = value.operands[-1].dtype, value.dtype
    if value.primitive is Elementwise.SELECT or (value.primitive is Elementwise.CAST and source is target):
        return True
    if DType.FLOAT16 in (source, target) and _IS_X86 and "+f16c" not in host()[1]:
        return False
    if value.primitive is Elementwise.CAST and target.is_half:  # Kernels go through float32, which must not round.
        return source.bits <= 16 or source is DType.FLOAT32
    if value.primitive in (Elementwise.MAXIMUM, Elementwise.MINIMUM) and source.is_float:
        return _IS_X86  # Which of two zeros NumPy picks depends on the processor.
    return value.primitive in EXACT


def _single(primitive: Elementwise, inputs: tuple[DType, ...], result: DType) -> Formula:
    return Formula(inputs, (Instruction(primitive, result, tuple(range(len(inputs)))),))


COMMON: tuple[KernelSpec, ...] = (
    "walk",
    "tally",
    "coordinates",
    "lead",
    "follow",
    *(_single(Elementwise.SELECT, (DType.BOOL, dtype, dtype), dtype) for dtype in DType),
    *(_single(Elementwise.ADD, (dtype, dtype), dtype) for dtype in DType if dtype is not DType.BOOL),
    *(_single(Elementwise.CAST, (dtype,), DType.BOOL) for dtype in DType if dtype is not DType.BOOL),
    *(_single(Elementwise.CAST, (half,), DType.FLOAT32) for half in (DType.FLOAT16, DType.BFLOAT16)),
    *(_single(Elementwise.CAST, (DType.FLOAT32,), half) for half in (DType.FLOAT16, DType.BFLOAT16)),
)
