"""Seeded random graphs of primitives, on inputs of every awkward kind."""

import contextlib
import ctypes
import mmap
from math import prod

import numpy as np

from support.tensors import edges, moderate, random_bits, strided, unaligned
from tensorops.errors import TensorOpsError
from tensorops.ops.dialects import composites
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.shapes import Window, replaced, try_broadcast
from tensorops.ops.ir.value import Value, constant, elementwise, select
from tensorops.schemas.dtypes import DType

SIZES = [1, 2, 3, 4, 5, 8, 15, 16, 17, 24, 33, 64, 70, 130, 300]
_LARGEST = 60_000
_mprotect = ctypes.CDLL(None).mprotect


def fenced(shape, dtype, at_the_start=False):
    """An array that ends, or else starts, against a page that cannot be touched."""
    nbytes = prod(shape) * dtype.itemsize
    inner = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, inner + mmap.PAGESIZE):
        assert _mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (0 if at_the_start else inner - nbytes)
    return memory[start : start + nbytes].view(dtype).reshape(shape)


def behind_a_fence(array, at_the_start=False):
    np.copyto(copy := fenced(array.shape, array.dtype, at_the_start), array)
    return copy


LAYOUTS = [
    *[behind_a_fence] * 3,
    lambda array: behind_a_fence(array, at_the_start=True),
    lambda array: behind_a_fence(array.T).T,
    unaligned,
    strided,
]


class RandomGraph:
    def __init__(self, seed, steps=8, *, is_portable=False, kinds=None):
        """A portable graph has no transcendental function in float64, where each platform has its own library.

        With only the first so many `kinds` of step, a seed keeps its graph when more are added.
        """
        self.is_portable = is_portable
        self.rng, self.inputs = np.random.default_rng(seed), {}
        self.dtype = self.pick([DType.FLOAT32] * 8 + list(DType))
        shape = [
            self.pick(SIZES) if self.rng.random() > 0.01 else 0 for _ in range(self.pick([0, 1, 2, 2, 2, 3, 3, 4]))
        ]
        while prod(shape) > _LARGEST:
            shape[int(np.argmax(shape))] //= 3
        self.values = [self.input(tuple(shape), self.dtype)]
        for _ in range(self.rng.integers(1, steps + 1)):
            x = self.values[-1] if self.rng.random() < 0.8 else self.pick(self.values)
            with contextlib.suppress(TensorOpsError):
                if (made := self.pick(_STEPS[:kinds])(self, x)).size <= 4 * _LARGEST and made.rank <= 6:
                    self.values.append(made)
        self.results = [self.values[-1], *(self.pick(self.values) for _ in range(self.pick([0, 0, 1, 2])))]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def axis(self, x):
        return int(self.rng.integers(max(x.rank, 1)))

    def input(self, shape, dtype, array=None):
        if array is None:
            kind = self.rng.random()
            array = (random_bits if kind < 0.15 else moderate)(self.rng, dtype, shape)
            if dtype.is_float and kind > 0.4:
                array = np.asarray(self.rng.normal(size=shape) * 10.0 ** self.rng.integers(-2, 2, shape)).astype(
                    dtype.numpy
                )
            if array.size and kind > 0.8:
                array.reshape(-1)[self.rng.integers(0, array.size, 3)] = self.rng.choice(edges(dtype), 3)
        self.inputs[name := len(self.inputs)] = self.pick(LAYOUTS)(np.asarray(array))
        return Value(Structural.INPUT, (), dtype, shape, {"name": name})

    def partner(self, x):
        """An earlier value or a new input, which broadcasts with x."""
        earlier = [each for each in self.values if try_broadcast(each.shape, x.shape) is not None]
        if earlier and self.rng.random() < 0.6:
            return self.cast(self.pick(earlier), x.dtype)
        shape = tuple(size if self.rng.random() < 0.7 else 1 for size in x.shape)
        return self.input(shape[self.pick([0, 0, self.axis(x), x.rank]) :], x.dtype)

    def cast(self, x, dtype):
        """To a 16-bit float by way of float32, as kernels can."""
        return (x.to(DType.FLOAT32) if dtype.is_half and x.dtype is not dtype else x).to(dtype)

    def narrowed(self, x):
        return x.to(DType.FLOAT32) if self.is_portable and x.dtype is DType.FLOAT64 else x

    def combined(self, x):
        y = self.partner(x)
        if self.rng.random() < 0.2:
            return select(x < y, y, x)
        names = ["add", "multiply", "maximum", "minimum"] + ["subtract"] * (x.dtype is not DType.BOOL)
        return elementwise(Elementwise(self.pick(names + ["divide"] * x.dtype.is_float)), x, y)

    def mapped(self, x):
        if x.dtype.is_float and self.rng.random() < 0.7:
            return self.pick([prim.exp, prim.log, prim.tanh, prim.erf, prim.sqrt, abs])(self.narrowed(x))
        return self.cast(x, self.pick([self.dtype, *DType]))

    def transposed(self, x):
        return prim.transpose(x, self.rng.permutation(x.rank).tolist())

    def sliced(self, x):
        axis = self.axis(x)
        if x.rank and x.shape[axis] and self.rng.random() < 0.2:
            return prim.slice_axis(x, axis, int(self.rng.integers(-x.shape[axis], x.shape[axis])))
        start, stop = (self.pick([None, None, None, *each]) for each in ([1, 2], [-1, 16]))
        step = self.pick([1, 1, 1, 2, 3, -1, -1, -2])
        return prim.slice_axis(x, axis, slice(start, stop, step) if step > 0 else slice(stop, start, step))

    def reshaped(self, x):
        sizes, rest = [], x.size
        for _ in range(self.rng.integers(3)):
            sizes.append(self.pick([size for size in (*SIZES, *x.shape) if size and rest % size == 0]))
            rest //= sizes[-1]
        return prim.reshape(x, self.rng.permutation([*sizes, rest]).tolist())

    def stretched(self, x):
        x = composites.with_unit_axes(x, axis := int(self.rng.integers(x.rank + 1)))
        return prim.broadcast_to(x, replaced(x.shape, axis, self.pick([2, 3, 17])))

    def windowed(self, x):
        axes = [axis for axis in range(x.rank) if self.rng.random() < 0.4]
        windows = [Window(axis, *(self.pick([1, 1, 2, 3]) for _ in range(3))) for axis in axes]
        seen = prim.windows(x, windows)
        return prim.reduce(self.pick(["add", "maximum"]), seen, range(x.rank, seen.rank)) if self.pick([0, 1]) else seen

    def reinterpreted(self, x):
        """From integers, whose bits are sure. A NaN's are not."""
        floats = [dtype for dtype in DType if dtype.is_float and dtype.bits == x.dtype.bits and x.dtype.is_integer]
        return prim.bitcast(prim.bitcast(x, self.pick(floats)), x.dtype) if floats else x

    def padded(self, x):
        axis = self.axis(x)
        shapes = [replaced(x.shape, axis, self.pick([1, 2, 19])) if x.rank else () for _ in range(2)]
        others = [composites.filled(constant(1, x.dtype), shapes[0]), self.input(shapes[1], x.dtype), x]
        parts = [x, *(self.pick(others) for _ in range(self.pick([1, 1, 2, 5])))]
        return prim.concat([parts[number] for number in self.rng.permutation(len(parts))], axis)

    def gathered(self, x):
        axis, shape = self.axis(x), tuple(self.pick([1, 3, 20]) for _ in range(self.rng.integers(3)))
        if not x.rank or not x.shape[axis]:
            return x
        if self.rng.random() < 0.3:
            return composites.take_along(x, prim.arg_reduce("argmax", x, axis, keepdims=True), axis)
        indices = self.rng.integers(-x.shape[axis], x.shape[axis], shape, np.int32)
        return composites.take(x, self.input(shape, DType.INT32, indices), axis)

    def counted(self, x):
        return x + self.cast(composites.positions(x.shape, self.axis(x)), x.dtype) if x.rank else x

    def reduced(self, x):
        axes = [axis for axis in range(x.rank) if self.rng.random() < 0.3] or [self.axis(x)]
        how = self.pick(["add", "add", "add", "maximum", "minimum", "multiply"])
        total = prim.reduce(how, x, axes, keepdims=(keepdims := self.rng.random() < 0.7))
        return x * total if keepdims and self.rng.random() < 0.6 else total

    def normalised(self, x):
        return composites.softmax(self.narrowed(x), self.axis(x)) if x.dtype.is_float else x

    def searched(self, x):
        return prim.arg_reduce(self.pick(["argmax", "argmin"]), x, self.axis(x), keepdims=self.rng.random() < 0.5)

    def scanned(self, x):
        return prim.scan(self.pick(["add", "add", "multiply"]), x, self.axis(x))


_STEPS = [
    getattr(RandomGraph, name)
    for name in """
        combined combined combined mapped mapped transposed transposed sliced sliced reshaped reshaped stretched
        padded gathered counted reduced reduced reduced normalised searched scanned windowed windowed
        reinterpreted
    """.split()  # noqa: SIM905
]
