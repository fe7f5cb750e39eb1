"""Taking a step a number of times, which may depend on data."""

from collections.abc import Sequence

from tensorops.ops.ir import loops
from tensorops.ops.ir.value import Value, constant
from tensorops.schemas.dtypes import DType

_MOST_UNROLLED = 4


def repeat(
    step: loops.Step, count: Value | int, carried: Sequence[Value], captured: Sequence[Value]
) -> Sequence[Value]:
    """The last carried tensors. `step` uses only what it is given, and may give last whether to go on.

    A few steps are written out, which keeps sizes symbolic.
    """
    outputs = step(*loops.body_inputs(carried, (), captured))
    has_condition = len(outputs) > len(carried)
    if isinstance(count, int) and count <= _MOST_UNROLLED and not has_condition:
        for _ in range(count):
            carried = step(*carried, *captured)
        return carried
    loop, operands = loops.Loop(len(carried), 0, (), has_condition, outputs), [*carried, *captured]
    count = constant(count, DType.INT64) if isinstance(count, int) else count
    return loop.apply(count, loops.fixed(operands, len(carried), 0))
