"""What is computed. Operands are described by a seed, so that every process can make the same ones."""

import random
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np

from benchmarks.harness.equality import fingerprint

KI, MI = 2**10, 2**20
FIVE_OPS = "where(x + y > z, (x + y) * z, x - z)"
SUM = "x + y"
COORDINATES = "nonzero(c)"


class Operand(NamedTuple):
    """Floats uniform between -1 and 1, or a random mask with this share of true elements."""

    dtype: str
    shape: tuple[int, ...]
    seed: int
    share: float = 0.5

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize


class Workload(NamedTuple):
    expr: str
    operands: Mapping[str, Operand]
    op: str | None = None
    """The tensorops op that does it all, if there is one."""

    @property
    def input_bytes(self) -> int:
        return sum(operand.nbytes for operand in self.operands.values())

    @property
    def result(self) -> Operand:
        """For elementwise work, the operand whose dtype and shape the result has."""
        return self.operands["x"]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: _generate(operand) for name, operand in self.operands.items()}

    def function(self, library: Any) -> Callable[..., Any]:
        """The expression as a function of its operands, in a library whose names are NumPy's."""
        names = {name: getattr(library, name) for name in ("where", "nonzero") if name in self.expr}
        return eval(f"lambda {', '.join(self.operands)}: {self.expr}", names)

    def fingerprint(self) -> str:
        """That of NumPy's result, which every contender must match."""
        return _fingerprint(self.expr, tuple(self.operands.items()), self.op)


def where(size: int) -> Workload:
    return masked((size,), (size,), (size,))


def masked(mask: tuple[int, ...], x: tuple[int, ...], y: tuple[int, ...], op: str = "where") -> Workload:
    operands = {"c": Operand("bool", mask, 0), "x": Operand("float32", x, 1), "y": Operand("float32", y, 2)}
    return Workload("where(c, x, y)", operands, op)


def add(size: int, dtype: str = "float32") -> Workload:
    return summed((size,), (size,), dtype)


def summed(x: tuple[int, ...], y: tuple[int, ...], dtype: str = "float32") -> Workload:
    return Workload(SUM, {"x": Operand(dtype, x, 1), "y": Operand(dtype, y, 2)}, "add")


def chain(size: int, expr: str = FIVE_OPS) -> Workload:
    return Workload(expr, {name: Operand("float32", (size,), seed) for seed, name in enumerate("xyz", 1)})


def coordinates(shape: tuple[int, ...], share: float) -> Workload:
    return Workload(COORDINATES, {"c": Operand("bool", shape, 0, share)}, "nd4j.where")


def distinct_chains() -> list[str]:
    """Thousands of chains of the same length as `FIVE_OPS`, all different, in a fixed random order."""
    choices = product("+-*/", ("<", "<=", ">", ">="), "+-*/", "xyz", "xyz", "+-*/", "xyz")
    chains = [f"where(x {a} y {test} z, (x {a} y) {b} {p}, {q} {c} {r})" for a, test, b, p, q, c, r in choices]
    random.Random(0).shuffle(chains)
    return chains


def count(size: int) -> str:
    return f"{size // MI} Mi" if size >= MI else f"{size // KI} Ki" if size >= KI else str(size)


@cache
def _fingerprint(expr: str, operands: tuple[tuple[str, Operand], ...], op: str | None) -> str:
    workload = Workload(expr, dict(operands), op)
    arrays = workload.arrays()
    if expr == COORDINATES:
        return fingerprint(np.argwhere(arrays["c"]))
    if op == "tflite.select":
        arrays["c"] = arrays["c"][:, None]
    with np.errstate(all="ignore"):
        return fingerprint(workload.function(np)(**arrays))


@lru_cache(4)
def _generate(operand: Operand) -> np.ndarray:
    generator = np.random.default_rng(operand.seed)
    if operand.dtype == "bool":
        return generator.integers(0, 1000, operand.shape, np.uint16) < round(1000 * operand.share)
    # In place, as a temporary would show in the peak memory.
    values = generator.random(operand.shape, np.float32)
    values *= 2
    values -= 1
    return values.astype(operand.dtype, copy=False)
