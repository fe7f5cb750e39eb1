"""Seeded random expressions that NumPy can evaluate too. Their values are small whole numbers, so all are exact."""

import contextlib
import random

import numpy as np

from support.random_graphs import LAYOUTS

_SIZES = [1, 2, 3, 5, 8, 16, 17, 33, 70]
_NUMPY = {
    **vars(np),
    "concat": lambda *parts, axis: np.concat(parts, axis),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, repetitions: np.tile(x, repetitions),
    "argsort": lambda x, axis: np.argsort(x, axis, stable=True),
    "astype": lambda x, dtype: np.asarray(x).astype(dtype),
}


class RandomExpression:
    def __init__(self, seed):
        self.rng, self.numbers, self.inputs = random.Random(seed), np.random.default_rng(seed), {}
        self.dtype = self.rng.choice(["int64", "float64"])
        first = self.input(self.rng.choices(_SIZES, k=self.rng.choice([1, 2, 2, 3])))
        self.terms = [(first, self.inputs[first])]
        for _ in range(self.rng.randint(2, 9)):
            text, value = self.terms[-1] if self.rng.random() < 0.75 else self.rng.choice(self.terms)
            if value.ndim and value.size and len(text) < 400:
                self.extend(self.rng.choice(self.around(text, value.shape))())
        self.text, self.expected = self.terms[-1]

    def input(self, shape, bound=5, dtype=None):
        array = np.asarray(self.numbers.integers(-bound, bound, shape), dtype or self.dtype)
        self.inputs[name := f"x{len(self.inputs)}"] = self.rng.choice(LAYOUTS)(array)
        return name

    def extend(self, text):
        with contextlib.suppress(ValueError, IndexError):  # The shapes do not fit.
            value = np.asarray(eval(text, _NUMPY, self.inputs))
            if value.size < 50_000 and value.ndim < 6 and np.abs(value).max(initial=0) < 2**20:
                self.terms.append((text, value))

    def around(self, x, shape):
        """Ways to write a longer term. Each is a function, so that only the chosen one adds inputs."""
        pick, between, rank = self.rng.choice, self.rng.randint, len(shape)
        axis, other, keeps = self.rng.randrange(rank), pick(self.terms)[0], pick([True, False])
        size, before, along = shape[axis], ":, " * axis, f"axis={axis}"

        def like(length):
            return self.input([*shape[:axis], length, *shape[axis + 1 :]])

        def bound():
            return pick(["", between(-size, size)])

        return [
            lambda: f"({x} {pick('+-*')} {pick([other, like(1)])})",
            lambda: f"where({x} > {between(-2, 2)}, {other}, {x})",
            lambda: f"({x} {pick(['%', '//'])} 3)",
            lambda: f"{x}[{before}{bound()}:{bound()}:{pick([1, 1, -1, 2, -3])}]",
            lambda: f"{x}[{before}{pick([between(-size, size - 1), None, ':2'])}]",
            lambda: f"concat({x}, {pick([other, like(pick(_SIZES))])}, {along})",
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
            lambda: f"take({x}, {self.input(self.rng.choices([1, 3, 20], k=between(0, 2)), size, 'int64')}, {along})",
            lambda: f"take({self.input([5, pick(_SIZES)])}, astype({x}, int64) % 5, axis=0)",
            lambda: f"({x} @ {self.input([shape[-1], pick(_SIZES)])})",
        ]
