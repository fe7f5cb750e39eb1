"""Graphcore's PopXL."""

from typing import Annotated

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, select
from tensorops.ops.op import Dialect, Operand, condition
from tensorops.ops.rules import all_same, broadcast, broadcast_to_first
from tensorops.schemas.dtypes import ANY, NUMERIC, DType
from tensorops.schemas.errors import DTypeUnsupported, PlacementMismatch, ShapeMismatch
from tensorops.schemas.inputs import Ints
from tensorops.schemas.tensors import Placement

dialect = Dialect("popxl", dtype=all_same, evidence="Read from PopXL's source, not run.")

VALUES = ANY - {DType.BFLOAT16}
NUMBERS = NUMERIC - {DType.BFLOAT16}


dialect.add(
    "where",
    [condition("condition", ANY), Operand("lhs", VALUES), Operand("rhs", VALUES)],
    select,
    "Pick from lhs where the condition is not zero, and else from rhs.",
    shape=[broadcast],
)

dialect.add(
    "add",
    [Operand("lhs", NUMBERS), Operand("rhs", NUMBERS)],
    composites.add,
    "Add elementwise. Integers wrap.",
    shape=[broadcast],
)

dialect.add(
    "add_",
    [Operand("lhs", NUMBERS), Operand("rhs", NUMBERS)],
    composites.add,
    "Add rhs into lhs. Integers wrap. A resident lhs is updated; otherwise the sum is returned.",
    shape=[broadcast_to_first],
    updates=True,
)


T = [Operand("t", VALUES)]


@dialect.op(
    "cast",
    T,
    evidence="Read from PopXL's source, not run. Its rounding is taken to be that of C++.",
    example={"attrs": {"data_type": "int32"}},
)
def cast(t: Value, *, data_type: DType) -> Value:
    """Cast to any dtype but bfloat16. Floats round to nearest even, or toward zero into an integer; integers wrap."""
    if data_type not in VALUES:
        raise DTypeUnsupported(f"data_type may not be {data_type}; use float32")
    return t.to(data_type)


@dialect.op("reshape", T, example={"attrs": {"shape": [1, -1]}})
def reshape(t: Value, *, shape: Ints) -> Value:
    """The same elements in another shape. One size may be -1, and none may be 0."""
    sizes = [shape] if isinstance(shape, int) else shape
    if 0 in sizes:
        raise ShapeMismatch("no size in shape may be 0; use a positive size, or -1")
    return prim.reshape(t, sizes)


@dialect.op("transpose", T)
def transpose(t: Value, *, permutation: Ints | None = None) -> Value:
    """Put the axes in this order, or reverse them."""
    return composites.permuted(t, permutation)


def _on_an_ipu(placement: Placement) -> Placement:
    if placement.device and not placement.device.startswith("ipu:"):
        raise PlacementMismatch(f"t must be on an IPU, got {placement.device}; move it there with to_device")
    return placement


def _to_destination(placement: Placement, *, destination: int) -> Placement:
    return _on_an_ipu(placement)._replace(device=f"ipu:{destination}")


def _to_other_tiles(placement: Placement) -> Placement:
    return _on_an_ipu(placement)._replace(tile_set="compute" if placement.tile_set == "io" else "io")


ON_IPU_0 = {"dtype": "float32", "data": [1, 2], "device": "ipu:0"}


@dialect.op(
    "ipu_copy", [Operand("t")], place=_to_destination, example={"inputs": [ON_IPU_0], "attrs": {"destination": 1}}
)
def ipu_copy(t: Value, *, destination: Annotated[int, Field(ge=0, lt=10**6)]) -> Value:
    """Copy a tensor to another IPU. It keeps its tile set."""
    return t


@dialect.op("io_tile_copy", [Operand("t")], place=_to_other_tiles, example={"inputs": [ON_IPU_0]})
def io_tile_copy(t: Value) -> Value:
    """Copy a tensor between its IPU's compute and IO tiles. One that states no tile set is on the compute tiles."""
    return t
