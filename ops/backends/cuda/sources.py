"""The CUDA C++ of each kernel. It is made of enum members and register numbers alone, and holds no size or constant."""

from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np

from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.planning.plan import Formula
from tensorops.schemas.dtypes import DType

ENTRY = "run"
BLOCK = 256  # threads
MOST_AXES = 40  # Axes of size 1 are dropped, so more would mean over 2^40 elements.
MOST_NUMBERS = 6
LONGEST_FORMULA = 48  # With three operands to an instruction, a Walk then still fits a kernel's 32,764 bytes.

OPTIONS = (
    "--std=c++17",
    "--minimal",
    "--device-as-default-execution-space",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
)

_WIDEST_LOAD = 16  # bytes
_MOST_UNROLLED = 128  # instructions; past that, width costs seconds of compiling


class Kernel(NamedTuple):
    """`function` does one task of a walk over so many views. `definitions` has whatever the headers lack."""

    function: str
    views: int
    definitions: str = ""

    @property
    def source(self) -> str:
        return f"""{_headers()}
{self.definitions}
using Argument = Walk<{self.views}>;

extern "C" __global__ void __launch_bounds__({BLOCK}) {ENTRY}(const __grid_constant__ Argument walk) {{
    const int64 task = int64(blockIdx.x) * {BLOCK} + threadIdx.x;
    if (task < walk.tasks) {self.function}(walk, task);
}}
"""


def lanes(formula: Formula) -> int:
    """How many neighbouring elements one task of `mapping` computes."""
    width = _WIDEST_LOAD // max(dtype.itemsize for dtype in (*formula.inputs, formula.dtypes[-1]))
    while width * len(formula.instructions) > _MOST_UNROLLED:
        width //= 2
    return width


def mapping(formula: Formula) -> Kernel:
    """Views: the result, then each input. Numbers: how many tasks share the last axis."""
    width, views = lanes(formula), len(formula.inputs) + 1
    loads = "\n    ".join(
        f"const auto in{n} = Pack<{dtype}, {width}>::load(row.at[{n}], walk.views[{n}].strides[last], start, count);"
        for n, dtype in enumerate(formula.inputs, 1)
    )
    operands = ", ".join(f"in{n}.lanes[lane]" for n in range(1, views))
    text = f"""
inline void map(const Walk<{views}>& walk, int64 task) {{
    const int last = walk.rank - 1;
    const int64 outer = last ? task / walk.numbers[0] : 0;
    const int64 start = (task - outer * walk.numbers[0]) * {width}, count = walk.shape[last] - start;
    const auto row = locate(walk, outer, last);
    {loads}
    Pack<{formula.dtypes[-1]}, {width}> out;
#pragma unroll
    for (int lane = 0; lane < {width}; ++lane) out.lanes[lane] = formula({operands});
    out.store(row.at[0], walk.views[0].strides[last], start, count);
}}
"""
    return Kernel("map", views, _function(formula) + text)


def reducing(formula: Formula, how: str, result: DType) -> Kernel:
    """Views: the result, then each input. The axes that are kept come first. Each task reduces one share.

    Numbers: how many axes are kept, how many elements go into a total, how many shares of them there are,
    and whether neighbouring tasks take neighbouring shares, or else neighbouring totals.
    """
    views, total = len(formula.inputs) + 1, accumulator(how, formula.dtypes[-1])
    operands = ", ".join(f"here.item<{dtype}>({n})" for n, dtype in enumerate(formula.inputs, 1))
    text = f"""
inline void reduce(const Walk<{views}>& walk, int64 task) {{
    const int64 kept = walk.numbers[0], count = walk.numbers[1], shares = walk.numbers[2], totals = walk.tasks / shares;
    const int64 share = walk.numbers[3] ? task % shares : task / totals;
    const auto line = locate(walk, walk.numbers[3] ? task / shares : task % totals, kept);
    {total} total = {_identity(how, total)};
    for (int64 index = share; index < count; index += shares) {{
        const auto here = moved(walk, line, index, kept, walk.rank);
        total = op::{Elementwise(how)}(total, cast<{total}>(formula({operands})));
    }}
    line.item<{result}>(0, share * {result.itemsize}) = cast<{result}>(total);
}}
"""
    return Kernel("reduce", views, _function(formula) + text)


def accumulator(how: str, dtype: DType) -> DType:
    """Floats are summed in float64, so that the order of a long sum hardly shows."""
    return DType.FLOAT64 if dtype.is_float and how == "add" else dtype


def _function(formula: Formula) -> str:
    dtypes = formula.dtypes
    parameters = ", ".join(f"{dtype} r{n}" for n, dtype in enumerate(formula.inputs))
    lines = [f"inline {dtypes[-1]} formula({parameters}) {{"]
    for n, (primitive, dtype, used) in enumerate(formula.instructions, len(formula.inputs)):
        name = f"cast<{dtype}>" if primitive is Elementwise.CAST else f"op::{primitive}"
        lines.append(f"    const {dtype} r{n} = {name}({', '.join(f'r{each}' for each in used)});")
    return "\n".join([*lines, f"    return r{len(dtypes) - 1};", "}", ""])


def _identity(how: str, dtype: DType) -> str:
    value = {"add": 0, "multiply": 1, "maximum": dtype.bounds[0], "minimum": dtype.bounds[1]}[how]
    bits = hex(np.array(value, dtype.numpy).view(f"u{dtype.itemsize}").item())
    return f"{dtype}{{{bits}}}" if dtype.is_float else f"{dtype}({bits}ULL)"


@cache
def _headers() -> str:
    folder = resources.files(__package__) / "include"
    texts = [(folder / f"{name}.cuh").read_text() for name in ("numbers", "elementwise", "walk", "structural")]
    return "\n".join([f"constexpr int MOST_AXES = {MOST_AXES}, MOST_NUMBERS = {MOST_NUMBERS};", *texts])
