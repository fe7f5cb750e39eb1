"""The functions of floats that IEEE 754 does not pin down, written once over primitives that it does.

Every back end expands these definitions, so all give the same bits. tests/ops/test_functions.py holds them to 2 ulp.
The generator of random bits is defined here too, so that a kernel has room for it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import NamedTuple, TypeVar

from tensorops.ops.ir.functions import arithmetic, exponentials, logarithms, threefry, trigonometry
from tensorops.ops.ir.functions.floats import Branch
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.schemas.dtypes import DType

FUNCTIONS: dict[Elementwise, Callable[..., Value | Branch]] = {
    Elementwise(name): getattr(module, name)
    for module, names in (
        (arithmetic, "floor_divide remainder nextafter hypot"),
        (exponentials, "exp expm1 sinh cosh tanh erf"),
        (logarithms, "log log2 log10 log1p logaddexp asinh acosh atanh power"),
        (threefry, "threefry"),
        (trigonometry, "sin cos tan asin acos atan atan2"),
    )
    for name in names.split()
}

T = TypeVar("T")


class Definition(NamedTuple):
    """A function of scalars, as its steps in order."""

    inputs: Sequence[Value]
    steps: Sequence[Value]
    results: Sequence[Value]
    """Its result. If it has a `rare` form, then also where that holds instead."""
    rare: "Definition | None" = None

    @classmethod
    def of(cls, inputs: Sequence[Value], results: Sequence[Value], rare: "Definition | None" = None) -> "Definition":
        return cls(inputs, in_dependency_order(results, inputs), results, rare)

    def expand(self, operands: Sequence[T], take_step: Callable[..., T]) -> list[T]:
        """The results in a back end's own terms. `take_step` is given each step, and then its operands."""
        known = dict(zip(self.inputs, operands, strict=True))
        for step in self.steps:
            known[step] = take_step(step, *map(known.__getitem__, step.operands))
        return [known[result] for result in self.results]


@cache
def definition(primitive: Elementwise | Structural, dtype: DType) -> Definition | None:
    """There is none for an exact primitive. float16 and bfloat16 are computed in float32, and rounded once."""
    is_defined = dtype.is_float or primitive is Elementwise.THREEFRY
    if not (isinstance(primitive, Elementwise) and primitive in FUNCTIONS and is_defined):
        return None
    inputs = [Value(Structural.INPUT, (), dtype, ()) for _ in signature(FUNCTIONS[primitive]).parameters]
    wide = DType.FLOAT32 if dtype.is_half and primitive is not Elementwise.NEXTAFTER else dtype
    result = FUNCTIONS[primitive](*(each.to(wide) for each in inputs))
    if isinstance(result, Value):
        return Definition.of(inputs, [result.to(dtype)])
    rare = Definition.of(inputs, [result.rare.to(dtype)])
    return Definition.of(inputs, [result.usual.to(dtype), result.is_rare], rare)


def step_count(primitive: Elementwise | Structural, dtype: DType) -> int:
    """How many exact primitives it usually takes."""
    return len(defined.steps) if (defined := definition(primitive, dtype)) else 1
