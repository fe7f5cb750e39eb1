"""Loops. The primitive LOOP runs a body, and stands for all of its results, from which each RESULT picks one.

A body takes the carried tensors, a row of each scanned one, and the captured ones. It gives the next carried tensors,
a row for each stacked result, and last, if the loop has a condition, whether to go on.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.symbolic import hint, substituted
from tensorops.ops.ir.value import Value, as_sizes, constant, in_dependency_order, instantiate
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.messages import about, listing
from tensorops.schemas.tensors import UNKNOWN, Shape

FOREVER = 2**63 - 1

Step: TypeAlias = Callable[..., Sequence[Value]]
Body: TypeAlias = Callable[[Mapping[str | int, Array]], list[Array]]
"""It takes its inputs by their positions."""


@dataclass(eq=False, repr=False)
class Loop:
    carried: int
    scanned: int
    rows: Sequence[tuple[DType, Shape]]
    """Of the stacked results."""
    has_condition: bool
    body: Sequence[Value] | Body
    """Its outputs, if its shapes are fixed. If they change or depend on data, what plans and runs it."""
    context: about = field(default_factory=lambda: about(""))
    results: Sequence[Value] = ()
    kept: dict[Hashable, Any] = field(default_factory=dict)
    """The body's plans and executables."""

    def __getstate__(self) -> dict[str, Any]:
        """A job pickles it for each tile, also after it has run."""
        return vars(self) | {"kept": {}}

    def apply(self, count: Value | None, operands: Sequence[Value]) -> Sequence[Value]:
        """The last carried tensors, and the stacked ones. The int64 `count` is the most iterations that there are."""
        lengths = [each.shape[0] for each in operands[self.carried :][: self.scanned]]
        if any(length != lengths[0] for length in lengths):
            raise ShapeMismatch(f"the scanned tensors need one length, got {listing(map(str, lengths))}")
        count = count or constant(lengths[0] if lengths else FOREVER, DType.INT64)
        is_known = count.primitive in (Structural.CONSTANT, Structural.SIZES)
        most = min([max(as_sizes(count).item(), 0), *lengths]) if is_known else UNKNOWN
        whole = Value(Structural.LOOP, (count, *operands), DType.BOOL, (), {"loop": self, "most": most})
        forms = [(each.dtype, each.shape) for each in operands[: self.carried]]
        forms += [(dtype, (UNKNOWN if self.has_condition else most, *shape)) for dtype, shape in self.rows]
        self.results = [
            Value(
                Structural.RESULT, (whole,), dtype, (UNKNOWN,) * len(shape) if callable(self.body) else shape, {"n": n}
            )
            for n, (dtype, shape) in enumerate(forms)
        ]
        return self.results


def scan(
    step: Step, carried: Sequence[Value], scanned: Sequence[Value], captured: Sequence[Value] = ()
) -> Sequence[Value]:
    """One iteration for each row. `step` is a body that keeps the carried shapes, and uses only what it is given."""
    outputs = step(*body_inputs(carried, scanned, captured))
    rows = [(each.dtype, each.shape) for each in outputs[len(carried) :]]
    operands = [*fixed([*carried, *scanned, *captured], len(carried), len(scanned))]
    return Loop(len(carried), len(scanned), rows, False, outputs).apply(None, operands)


def body_inputs(carried: Sequence[Value], scanned: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
    """With the sizes of this call. What follows from constants alone is itself, so that weights are prepared once."""
    forms = [(each.dtype, each.shape) for each in carried] + [(each.dtype, each.shape[1:]) for each in scanned]
    inputs = [
        Value(Structural.INPUT, (), dtype, substituted(shape, hint), {"name": position})
        for position, (dtype, shape) in enumerate([*forms, *((each.dtype, each.shape) for each in captured)])
    ]
    return inputs[: len(forms)] + [
        instantiate([outer], hint)[outer] if is_constant(outer) else inner
        for outer, inner in zip(captured, inputs[len(forms) :], strict=True)
    ]


def fixed(operands: Sequence[Value], carried: int, scanned: int) -> list[Value]:
    """The operands of a loop on `body_inputs`. Only the scanned ones' length may stay symbolic."""
    kept = []
    for position, operand in enumerate(operands):
        substituted(operand.shape[carried <= position < carried + scanned :], int)
        if is_inside := position >= carried + scanned and is_constant(operand):
            instantiate([operand], int)
        kept.append(UNUSED if is_inside else operand)
    return kept


UNUSED = constant(False, DType.BOOL)
"""In the place of an operand that the body has within it."""


def is_constant(value: Value) -> bool:
    return not any(each.primitive in _VARYING for each in in_dependency_order([value]))


_VARYING = (Structural.INPUT, Structural.LOOP)


def loop_of(value: Value) -> Loop | None:
    """The loop of which a value is a result."""
    return value.operands[0].params["loop"] if value.primitive is Structural.RESULT else None
