"""The positions of the k largest in each row. A heap holds the best so far, and few elements get past its least."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tensorops.ops.backends.cpu.codegen import ordering
from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.codegen.elementwise import stored_kind
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.launch import Loaded, Runtime
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.value import Value
from tensorops.ops.reference.sorting import top_k_in_runs
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import Limits

_LARGEST_K = 2048  # Past this, NumPy's partition is quicker.
_BLOCK = 64


def routine(value: Value, limits: Limits, runtime: Runtime) -> Callable[[Array], Array | None]:
    dtype, k, axis = value.operands[0].dtype, value.params["k"], value.params["axis"]
    spec, is_last = Spec(_select, (dtype,)), axis == value.rank - 1

    def run(x: Array) -> Array | None:
        if k > _LARGEST_K or not (loaded := runtime.load(spec, 8 * x.size, is_common=spec in COMMON)):
            return None
        rows = np.ascontiguousarray(x if is_last else np.moveaxis(x, axis, -1)).reshape(-1, x.shape[axis])
        found = top_k_in_runs(partial(_launch, loaded), rows, k).reshape(*replaced(x.shape, axis), k)
        return found if is_last else np.moveaxis(found, -1, axis)

    return run


def _launch(loaded: Loaded, rows: Array, k: int) -> Array:
    out, (count, length) = buffers.empty((len(rows), k), np.dtype(np.int64)), rows.shape
    loaded.launch(2, [rows.strides[0], length, k], count, count * (length * rows.itemsize + 2048 * k))(rows, out)
    return out


class _Heap:
    """A binary heap with its least entry first. An entry has a key above the complement of a position, so that of two
    equal keys the later is the lesser."""

    def __init__(self, f: Function, dtype: DType) -> None:
        self._f, self._key_kind, self._half = f, f"i{dtype.bits}", max(dtype.bits, 32)
        self._kind, self._step = f"i{2 * self._half}", self._half // 4
        self._memory = f.reserve((_LARGEST_K + 1) * self._step)

    def __getitem__(self, place: Register | int) -> Register:
        return self._f.load(self._memory + place * self._step, self._kind)

    def __setitem__(self, place: Register, entry: Register) -> None:
        self._f.store(self._memory + place * self._step, entry)

    def entry(self, key: Register, position: Register) -> Register:
        return (key.resize(self._kind, signed=True) << self._half) | (~position.resize("i32")).resize(self._kind)

    def least_key(self) -> Register:
        return (self[0] >> self._half).resize(self._key_kind)

    def least_position(self) -> Register:
        return (~self[0].resize("i32")).resize("i64")

    def sift_down(self, entry: Register, start: Register, size: Register) -> None:
        """Put an entry in the place of the one at `start`."""
        hole = Variable(start)
        for leave in self._f.forever():
            leave((left := 2 * hole.value + 1) >= size)
            child = left + ((left + 1 < size) & (self[left + 1] < self[left])).resize("i64")
            leave(entry <= (lesser := self[child]))
            self[hole.value], hole.value = lesser, child
        self[hole.value] = entry


def _select(f: Function, dtype: DType) -> None:
    """A task is a row, whose elements are contiguous."""
    x, out, stride, length, k = f.words(5)
    heap, zero = _Heap(f, dtype), f.constant(0)

    for number in f.range(f.start, f.stop):
        row = x + number * stride

        def keys(position: Register, lanes: int = 1, row: Register = row) -> Register:
            stored = f.load(row + position * dtype.itemsize, stored_kind(dtype), lanes)
            return ordering.rank_key(stored.ne(0).resize("i8") if dtype is DType.BOOL else stored, dtype, largest=True)

        def offer(position: Register) -> None:
            with f.when((entry := heap.entry(keys(position), position)) > heap[0]):
                heap.sift_down(entry, zero, k)

        # Nothing below all of the last k can be wanted. Without that bound, a rising row would be the worst case.
        floor = Variable(keys(length - 1))
        for turn in f.range(0, k):
            floor.value = floor.value.min(keys(length - 1 - turn))
            heap.sift_down(heap.entry(keys(k - 1 - turn), k - 1 - turn), k - 1 - turn, k)
        below = floor.value.max(ordering.lowest(dtype) + 1) - 1
        end = length - (length - k) % _BLOCK
        for first in f.range(k, end, _BLOCK):
            block, bar = keys(first, _BLOCK), heap.least_key().max(below)
            with f.when((_quarters_max(block) > bar).view("i16").ne(0)):
                waiting = Variable((block > bar).view("i64"))
                for leave in f.forever():
                    offer(first + f.call("llvm.cttz.i64", [waiting.value, f.constant(1, "i1")], "i64"))
                    waiting.value &= waiting.value - 1
                    leave(waiting.value.eq(0))
        for position in f.range(end, length):
            offer(position)
        for turn in f.range(0, k):
            last = k - 1 - turn
            f.store(out + 8 * (number * k + last), heap.least_position())
            heap.sift_down(heap[last], zero, last)


def _quarters_max(block: Register) -> Register:
    for _ in range(2):
        half = block.lanes // 2
        block = block.shuffle(range(half)).max(block.shuffle(range(half, 2 * half)))
    return block


COMMON = tuple(Spec(_select, (dtype,)) for dtype in (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16))
