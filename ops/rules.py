"""Named dtype and shape rules that dialects share. A dialect that differs names another rule."""

from collections.abc import Sequence
from math import prod

from tensorops.ops.ir.shapes import try_broadcast
from tensorops.ops.op import Argument, Role, ShapeRule
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import DTypeMismatch, RankExceeded, RankMismatch, ShapeMismatch
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import Shape, show

Arguments = Sequence[Argument]


def names(arguments: Arguments) -> str:
    return listing(argument.name for argument in arguments)


def shapes(arguments: Arguments) -> str:
    return listing(show(argument.shape) for argument in arguments)


def stated(arguments: Arguments) -> list[Argument]:
    """All but bare scalars, which take whatever dtype, rank and shape a rule requires."""
    return [argument for argument in arguments if not argument.is_bare]


def leading_dtype(values: Arguments) -> DType:
    """The first tensor's dtype; among bare scalars alone, the widest kind's."""
    if tensors := stated(values):
        return tensors[0].dtype
    return max((value.dtype for value in values), key=[DType.BOOL, DType.INT64, DType.FLOAT64].index)


def all_same(values: Arguments) -> list[DType]:
    """The values have one dtype."""
    tensors = stated(values)
    if len({tensor.dtype for tensor in tensors}) > 1:
        got = listing(tensor.dtype for tensor in tensors)
        raise DTypeMismatch(f"{names(tensors)} need the same dtype, got {got}; cast them to one dtype first")
    return [leading_dtype(values)] * len(values)


def as_given(values: Arguments) -> list[DType]:
    """Each operand keeps its dtype."""
    return [value.dtype for value in values]


def broadcast(arguments: Arguments) -> None:
    """Shapes broadcast as in NumPy: aligned at the last axis, with size-1 and missing axes stretched."""
    if try_broadcast(*(argument.shape for argument in arguments)) is None:
        tensors = stated(arguments)
        raise ShapeMismatch(
            f"{names(tensors)} do not broadcast, got shapes {shapes(tensors)}; "
            "counting from the last axis, make the sizes equal or 1"
        )


def broadcast_to_first(arguments: Arguments) -> None:
    """The other operands broadcast to the first, which never grows."""
    first, *others = arguments
    for other in others:
        if not first.is_bare and try_broadcast(first.shape, other.shape) != first.shape:
            raise ShapeMismatch(
                f"{other.name} must broadcast to {first.name}, which never grows, got shapes {show(other.shape)} "
                f"and {show(first.shape)}; counting from the last axis, make each size of {other.name} equal or 1"
            )


def rank_at_most(most: int) -> ShapeRule:
    def rule(arguments: Arguments) -> None:
        for argument in arguments:
            if argument.rank > most:
                raise RankExceeded(
                    f"{argument.name} may have rank {most} at most, got rank {argument.rank}; merge some axes first"
                )

    rule.__doc__ = f"Rank {most} at most."
    return rule


def rank_of(name: str, *, exactly: int | None = None, at_least: int = 0) -> ShapeRule:
    wanted = f"rank {at_least} or more" if exactly is None else f"rank {exactly}"

    def rule(arguments: Arguments) -> None:
        for argument in arguments:
            if argument.operand.name == name and (argument.rank < at_least or exactly not in (None, argument.rank)):
                raise RankMismatch(f"{argument.name} needs {wanted}, got shape {show(argument.shape)}; reshape it")

    rule.__doc__ = f"`{name}` has {wanted}."
    return rule


def one_element(*operands: str) -> ShapeRule:
    def rule(arguments: Arguments) -> None:
        for argument in arguments:
            if argument.name in operands and prod(argument.shape) != 1:
                raise ShapeMismatch(f"{argument.name} must be a single value, got shape {show(argument.shape)}")

    rule.__doc__ = f"A single value for {listing(f'`{name}`' for name in operands)}."
    return rule


def equal_values(arguments: Arguments) -> None:
    """The values have equal shapes."""
    values = [argument for argument in stated(arguments) if argument.operand.role is Role.VALUE]
    if any(value.shape != values[0].shape for value in values):
        raise ShapeMismatch(
            f"{names(values)} need equal shapes, got {shapes(values)}; this op does not broadcast, so expand them first"
        )


def shape_of_values(arguments: Arguments) -> Shape:
    """The shape of a select's two equal values. If both are bare scalars, they take the condition's."""
    condition, *values = arguments
    return next(iter(stated(values)), condition).shape
