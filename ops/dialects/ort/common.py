"""What onnxruntime's declarations share."""

import inspect
from collections.abc import Callable
from typing import Any

from tensorops.ops.dialects.onnx.quantization import BYTES, zero_points_match
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Dialect, Lowering, Operand
from tensorops.ops.rules import all_same
from tensorops.schemas.dtypes import dtypes
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import Shape, show

dialect = Dialect("ort", dtype=all_same, evidence="Checked against onnxruntime 1.32.0 with random attrs.")

quantized = dialect.with_defaults(dtype=zero_points_match)

FLOAT32, INT32 = dtypes("float32"), dtypes("int32")


def float32s(*names: str, optional: bool = False) -> list[Operand]:
    return [Operand(name, FLOAT32, optional=optional) for name in names]


def eight_bit(*names: str, optional: bool = False) -> list[Operand]:
    return [Operand(name, BYTES, optional=optional) for name in names]


def shaped(name: str, x: Value, *shapes: Shape) -> Value:
    """x, which must have one of these shapes."""
    if x.shape not in shapes:
        raise ShapeMismatch(f"{name} needs shape {listing(map(show, shapes), 'or')}, got {show(x.shape)}")
    return x


def with_attrs_of(other: Callable[..., Any], *, without: str = "") -> Callable[[Lowering], Lowering]:
    """A lowering's `**attrs` are those of another."""

    def declare(lower: Lowering) -> Lowering:
        parameters = (each for function in (other, lower) for each in inspect.signature(function).parameters.values())
        attrs = [each for each in parameters if each.kind is each.KEYWORD_ONLY and each.name != without]
        lower.__signature__ = inspect.Signature(attrs)  # type: ignore[attr-defined]
        return lower

    return declare


# For examples.
def tensor(data: Any, dtype: str = "float32") -> dict[str, Any]:
    return {"dtype": dtype, "data": data}


TOKENS, PAIR = tensor([[[1, 2], [4, -3]]]), tensor([0.5, 2])
STEPS, HALF, ONE = tensor([[1, 2], [3, 40]], "uint8"), tensor(0.5), tensor(1, "uint8")
