"""Running a step's kernel on a GPU."""

from collections.abc import Sequence
from math import prod

from tensorops.ops.backends.cuda import renderer
from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.launch import launch
from tensorops.ops.backends.cuda.stream import Stream
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.kernel import Address, Axis, Body, Kernel, Load, Store
from tensorops.schemas.dtypes import DType


def run(stream: Stream, *operands: DeviceArray, kernel: Kernel, results: Sequence[Value]) -> list[DeviceArray]:
    outs = [stream.empty(result.shape, result.dtype) for result in results]
    _launch(stream, kernel, [*operands, *outs])
    return outs


def copy_into(stream: Stream, out: DeviceArray, x: DeviceArray) -> None:
    steps = tuple(tuple(int(axis == other) for other in range(x.rank)) for axis in range(x.rank))
    body = Body((Load(DType(f"uint{x.dtype.bits}"), 0),), (Store(1, 0, is_inner=False),))
    if x.size:
        _launch(stream, Kernel(body, x.shape, (), tuple(Address(array, (), steps) for array in (0, 1))), [x, out])


def copy(stream: Stream, x: DeviceArray) -> DeviceArray:
    copy_into(stream, out := stream.empty(x.shape, x.dtype), x)
    return out


def contiguous(stream: Stream, x: DeviceArray) -> DeviceArray:
    return x if x.is_contiguous else copy(stream, x)


def _launch(stream: Stream, kernel: Kernel, arrays: Sequence[DeviceArray]) -> None:
    kept, reduced, offsets, index_strides = kernel.layout([array.strides for array in arrays])
    bases = [0 if address.array is None else arrays[address.array].address for address in kernel.addresses]
    starts = [base + offset for base, offset in zip(bases, offsets, strict=True)]
    kept = kept or [Axis(1, (0,) * len(starts))]
    length = prod(axis.size for axis in reduced) if reduced else -(-kept[-1].size // renderer.lanes(kernel.body))
    tasks = prod(axis.size for axis in kept) if reduced else prod(axis.size for axis in kept[:-1]) * length
    source = renderer.render(kernel.body, has_lines=bool(reduced))
    launch(stream, source, tasks, starts, [*kept, *reduced], len(kept), length, *index_strides)
