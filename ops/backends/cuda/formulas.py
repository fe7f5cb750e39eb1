"""Running a formula as one kernel: into memory, or straight into a reduction."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tensorops.ops.backends.cuda import sources
from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.launch import Axis, count, launch, merged
from tensorops.ops.backends.cuda.stream import Stream
from tensorops.ops.planning.plan import Formula
from tensorops.schemas.dtypes import DType

# Work is shared out by the shape alone, so that a float sum is the same on every GPU.
_ENOUGH_TASKS = 2**18
_SHORTEST_SHARE = 32
_SHORTEST_FLOAT_PRODUCT = 2048  # Whether a product overflows depends on its order, so short ones keep the CPU's.

_mapping = lru_cache(1024)(sources.mapping)
_reducing = lru_cache(1024)(sources.reducing)


def evaluate(stream: Stream, *operands: DeviceArray, formula: Formula) -> DeviceArray:
    out = stream.empty(np.broadcast_shapes(*(operand.shape for operand in operands)), formula.dtypes[-1])
    _fill(stream, out, formula, operands)
    return out


def copy_into(stream: Stream, out: DeviceArray, x: DeviceArray) -> None:
    _fill(stream, out, Formula((DType(f"uint{x.dtype.bits}"),), ()), [x])


def copy(stream: Stream, x: DeviceArray) -> DeviceArray:
    copy_into(stream, out := stream.empty(x.shape, x.dtype), x)
    return out


def contiguous(stream: Stream, x: DeviceArray) -> DeviceArray:
    return x if x.is_contiguous else copy(stream, x)


def reduce(stream: Stream, *operands: DeviceArray, formula: Formula, how: str, axes: tuple[int, ...]) -> DeviceArray:
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    out = stream.empty(tuple(1 if axis in axes else size for axis, size in enumerate(shape)), formula.dtypes[-1])
    _reduce_into(stream, out, formula, [operand.broadcast(shape) for operand in operands], how, axes)
    return out


def shares_of(length: int, lines: int, shortest: int = _SHORTEST_SHARE) -> int:
    """Among how many tasks to divide each of so many lines."""
    return max(min(-(-length // shortest), _ENOUGH_TASKS // max(lines, 1)), 1)


def _fill(stream: Stream, out: DeviceArray, formula: Formula, operands: Sequence[DeviceArray]) -> None:
    views = [out, *(operand.broadcast(out.shape) for operand in operands)]
    axes = merged(views, range(out.rank)) or [Axis(1, (0,) * len(views))]
    packs = -(-axes[-1].size // sources.lanes(formula))
    launch(stream, _mapping(formula), count(axes[:-1]) * packs, views, axes, packs)


def _reduce_into(
    stream: Stream, out: DeviceArray, formula: Formula, operands: list[DeviceArray], how: str, axes: tuple[int, ...]
) -> None:
    shape = operands[0].shape
    length = count(merged(operands, axes))
    is_float_product = how == "multiply" and out.dtype.is_float
    shares = shares_of(length, out.size, _SHORTEST_FLOAT_PRODUCT if is_float_product else _SHORTEST_SHARE)
    partials = stream.empty((*out.shape, shares), sources.accumulator(how, out.dtype)) if shares > 1 else None
    target = partials.lines() if partials else out
    views = [target.broadcast(shape), *operands]
    kept = merged(views, (axis for axis in range(len(shape)) if axis not in axes))
    is_along_last = all(size == 1 for size in shape[max(axes, default=-1) + 1 :])
    kernel, walked = _reducing(formula, how, target.dtype), kept + merged(views, axes)
    launch(stream, kernel, out.size * shares, views, walked, len(kept), length, shares, is_along_last)
    if partials:
        _reduce_into(stream, out.padded(0, 1), Formula((partials.dtype,), ()), [partials], how, (out.rank,))
