"""Repeating a graph."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, JsonValue

from tensorops.ops.dialects.numpy.promotion import dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Checker, LoopSpec, Operand, indices
from tensorops.ops.rules import as_given, one_element
from tensorops.schemas.dtypes import SIGNED, DType
from tensorops.schemas.errors import InvalidRequest

Names = Annotated[Sequence[str], Field(max_length=1024)]


@dialect.op(
    "loop",
    [indices("count", SIGNED, optional=True), Operand("inputs", optional=True, variadic=True)],
    dtype=as_given,
    shape=[one_element("count")],
    outputs=None,
    takes_checker=True,
    evidence="Checked against Python's own loops, and through ONNX's Loop and Scan against onnxruntime 1.32.0.",
    notes=[
        "`body` has `inputs`, which names the operands after `count`, and an `expr` of assignments or `nodes`.",
        "Or it is the name of a stored program, which takes those operands as it takes a list of inputs.",
        "`carry` maps an input to the tensor that it is in the next iteration. That may have another shape.",
        "An input in `scan` is one row of its operand in each iteration. Any other input is the same in all.",
        "It ends after `count` iterations, with the scanned rows, or after one in which the bool `condition` is false.",
    ],
    example={
        "inputs": [None, 0, [1, 2, 3]],
        "attrs": {
            "body": {"inputs": ["total", "x"], "expr": "next = total + x"},
            "carry": {"total": "next"},
            "scan": ["x"],
            "stack": ["next"],
        },
    },
)
def loop(
    checker: Checker,
    count: Value | None,
    *inputs: Value | None,
    body: dict[str, JsonValue] | str,
    carry: Annotated[dict[str, str], Field(max_length=1024)] = {},  # noqa: B006 (pydantic copies it)
    scan: Names = (),
    stack: Names = (),
    condition: str | None = None,
) -> Sequence[Value]:
    """Repeats a body. Gives what was carried last, and then each tensor in `stack`, with a row for each iteration."""
    if not (count or scan or condition):
        raise InvalidRequest("it would never end; give a count, a condition or something to scan")
    if not (carry or stack):
        raise InvalidRequest("it would give nothing; carry or stack something")
    count = count and prim.reshape(count, ()).to(DType.INT64)
    return checker.loop(LoopSpec(body, carry, scan, stack, condition), count, [*filter(None, inputs)])
