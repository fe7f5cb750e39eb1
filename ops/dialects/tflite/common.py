"""What the TFLite declarations share."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Dialect, Operand
from tensorops.ops.rules import Arguments, all_same, broadcast, rank_at_most, stated
from tensorops.schemas.dtypes import dtypes

dialect = Dialect("tflite", dtype=all_same, evidence="Checked by running ai-edge-litert 2.4.1.")

as_layers = dialect.with_defaults(
    evidence="Checked against the reference kernels of ai-edge-litert 2.4.1, on random layers."
)

ACTIVATIONS = dtypes("float32 int8 uint8 int16")
MATRIX = [[1, 2, 3], [4, 5, 6]]
IMAGE = {"dtype": "float32", "data": [[[[1], [2], [3]], [[4], [5], [6]]]]}
MOST_AXES = 8
Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**31)]
Axes: TypeAlias = Annotated[Sequence[int], Field(max_length=32)]
Activation: TypeAlias = Literal["NONE", "RELU", "RELU_N1_TO_1", "RELU6"]
RANGES: dict[str, tuple[int | None, int | None]] = {
    "NONE": (None, None),
    "RELU": (0, None),
    "RELU_N1_TO_1": (-1, 1),
    "RELU6": (0, 6),
}
"""What each fused activation limits a result to."""


def activated(x: Value, activation: str) -> Value:
    low, high = RANGES[activation]
    return composites.clamped(x, low if low is None else max(low, x.dtype.bounds[0]), high)


def broadcast_up_to_rank_8(arguments: Arguments) -> None:
    """Shapes broadcast as in NumPy. Rank 8 at most, unless all shapes are equal."""
    if len({argument.shape for argument in stated(arguments)}) > 1:
        rank_at_most(MOST_AXES)(arguments)
        broadcast(arguments)


def pair(allowed: str) -> list[Operand]:
    return [Operand("x", dtypes(allowed)), Operand("y", dtypes(allowed))]
