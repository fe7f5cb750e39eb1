"""Seeded random expressions that NumPy can evaluate too. Their values are small whole numbers, so all are exact."""

import contextlib
import random
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np

from support.random_graphs import LAYOUTS

_SIZES = [1, 2, 3, 5, 8, 16, 17, 33, 70]
_LONG_SIDES = [1100, 4097, 5000, 60_000, 2**18 + 3, 2**21 + 5]


def _top_k(x, k, axis):
    indices = np.take(np.argsort(-x, axis, stable=True), range(k), axis)
    return SimpleNamespace(values=np.take_along_axis(x, indices, axis), indices=indices)


_NUMPY = {
    **vars(np),
    "concat": lambda *parts, axis: np.concat(parts, axis),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, repetitions: np.tile(x, repetitions),
    "argsort": lambda x, axis: np.argsort(x, axis, stable=True),
    "top_k": _top_k,
    "astype": lambda x, dtype: np.asarray(x).astype(dtype),
}


class RandomExpression:
    def __init__(self, seed, *, is_large=False):
        """A large one has millions of elements and a long axis, and so passes every threshold of size."""
        self.rng, self.numbers, self.inputs = random.Random(seed), np.random.default_rng(seed), {}
        self.dtype = self.rng.choice(["int64", "float64"])
        shape = self.rng.choices(_SIZES, k=self.rng.choice([1, 2, 2, 3]))
        self.largest = 5_000_000 if is_large else 50_000
        if is_large:
            side = self.rng.choice(_LONG_SIDES)
            shape = [side, *self.rng.choice([[], [1], [3]])]
            shape = self.rng.sample([*shape, max(1_200_000 // np.prod(shape).item(), 1)], len(shape) + 1)
        first = self.input(shape)
        self.terms = [(first, self.inputs[first])]
        for _ in range(self.rng.randint(2, 5 if is_large else 9)):
            text, value = self.terms[-1] if self.rng.random() < 0.75 else self.rng.choice(self.terms)
            if value.ndim and value.size and len(text) < 400:
                with contextlib.suppress(ValueError, IndexError):  # The shapes do not fit.
                    self.extend(self.rng.choice(self.around(text, value.shape))())
        self.text, self.expected = self.terms[-1]

    def input(self, shape, bound=5, dtype=None):
        array = np.asarray(self.numbers.integers(-bound, bound, shape), dtype or self.dtype)
        self.inputs[name := f"x{len(self.inputs)}"] = self.rng.choice(LAYOUTS)(array)
        return name

    def extend(self, text):
        value = np.asarray(eval(text, _NUMPY, self.inputs))
        if value.size < self.largest and value.ndim < 6 and np.abs(value).max(initial=0) < 2**22:
            self.terms.append((text, value))

    def may_meet(self, a, b):
        """Whether they are small enough if they broadcast."""
        return np.prod([max(pair) for pair in zip_longest(a[::-1], b[::-1], fillvalue=1)], dtype=float) < self.largest

    def around(self, x, shape):
        """Ways to write a longer term. Each is a function, so that only the chosen one adds inputs."""
        pick, between, rank = self.rng.choice, self.rng.randint, len(shape)
        others = [text for text, value in self.terms if self.may_meet(value.shape, shape)]
        axis, other, keeps = self.rng.randrange(rank), pick(others), pick([True, False])
        size, before, along = shape[axis], ":, " * axis, f"axis={axis}"

        spread = [each for each in _SIZES if each * np.prod(shape) < 4 * self.largest]

        def up_to(most):
            """A size that the axis can have."""
            return pick([each for each in _SIZES if each <= most and each * np.prod(shape) < size * self.largest])

        def like(length, *options):
            return self.input([*shape[:axis], length, *shape[axis + 1 :]], *options)

        def bound():
            return pick(["", between(-size, size)])

        return [
            lambda: f"({x} {pick('+-*')} {pick([other, like(1)])})",
            lambda: f"where({x} > {between(-2, 2)}, {other}, {x})",
            lambda: f"({x} {pick(['%', '//'])} 3)",
            lambda: f"{x}[{before}{bound()}:{bound()}:{pick([1, 1, -1, 2, -3])}]",
            lambda: f"{x}[{before}{pick([between(-size, size - 1), None, ':2'])}]",
            lambda: f"concat({x}, {pick([other, like(up_to(70))])}, {along})",
            lambda: f"concat({like(2)}, {x}, {x} * 2, {along})",
            lambda: f"stack({x}, {other}, {along})",
            lambda: f"roll({x}, shift={between(-9, 9)}, {along})",
            lambda: f"{pick(['flip', 'diff', 'sort'])}({x}, {along})",
            lambda: f"tile({x}, repetitions={self.rng.choices([1, 2, 3], k=rank)})",
            lambda: f"repeat({x}, 2, {along})",
            lambda: f"permute_dims({x}, axes={self.rng.sample(range(rank), rank)})",
            lambda: f"reshape({x}, shape={pick([[-1], [-1, size], [size, -1], [-1, 2]])})",
            lambda: f"{pick(['sum', 'max', 'min'])}({x}, {pick([along, 'axis=None'])}, keepdims={keeps})",
            lambda: f"({x} - {pick(['sum', 'max'])}({x}, {along}, keepdims=True))",
            lambda: f"astype({pick(['argmax', 'count_nonzero', 'any'])}({x}, {along}, keepdims={keeps}), {self.dtype})",
            lambda: f"cumulative_sum({x}, {along}, include_initial={keeps})",
            lambda: f"take_along_axis({x}, argsort({x}, {along}), {along})",
            lambda: f"take_along_axis({x}, {like(pick([size, up_to(70)]), size, 'int64')}, {along})",
            lambda: f"top_k({x}, k={up_to(size)}, {along}).values",
            lambda: f"astype(top_k({x}, k={up_to(size)}, {along}).indices, {self.dtype})",
            lambda: f"astype(2 * median({x}, {along}, keepdims={keeps}), {self.dtype})",
            lambda: f"astype(round({pick(['exp', 'sin'])}(astype({x}, float64) % 3) * 4), {self.dtype})",
            lambda: (
                f"take({x}, {self.input([up_to(20), *pick([[], [3]])][pick([0, 0, 1]) :], size, 'int64')}, {along})"
            ),
            lambda: f"take({self.input([5, pick(spread)])}, astype({x}, int64) % 5, axis=0)",
            lambda: f"({x} @ {self.input([shape[-1], pick(spread)])})",
        ]
