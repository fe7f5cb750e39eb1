"""Holding an input to what a program declares, whether a request gives it or a node of another graph."""

from collections.abc import Sequence
from typing import Any, TypeGuard

from tensorops.ops.graphs.program_ops import Reader
from tensorops.ops.op import Argument, Op, Operand
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import DTypeMismatch, PlacementMismatch, RankMismatch, ShapeMismatch
from tensorops.schemas.messages import clip
from tensorops.schemas.requests import DeclaredInput, Quantization
from tensorops.schemas.tensors import UNKNOWN, Input, Placement, Scalar, Shape, Tensor, show
from tensorops.schemas.values import flatten


def is_bare(document: Any) -> bool:
    return type(document) in (list, bool, int, float, str)


def has_no_dtype(given: Input) -> bool:
    """Whether it was read from bare values."""
    return isinstance(given, Scalar) or given.is_bare


def is_deferred(given: Input) -> TypeGuard[Tensor]:
    """Among a program's own inputs: whether it only stands in for a `ref`, which is read at each call."""
    return isinstance(given, Tensor) and given.origin is not None


def with_unknowns(shape: Sequence[int | None]) -> Shape:
    return tuple(UNKNOWN if size is None else size for size in shape)


def as_declared(document: Any, declared: DeclaredInput, quantization: Quantization | None, read: Reader) -> Input:
    """Bare values take the declared dtype. Anything that states its own must agree."""
    if quantization and is_bare(document):
        _refuse_floats(flatten(document)[0], declared, quantization)
    given = read({"dtype": declared.dtype, "data": document} if is_bare(document) and declared.dtype else document)
    if isinstance(given, Scalar) and not declared.shape:
        return given
    tensor = given if isinstance(given, Tensor) else read({"data": given.value})
    assert isinstance(tensor, Tensor)
    _require_form(tensor.dtype, tensor.shape, declared, quantization)
    return tensor._replace(placement=_placed(tensor.placement, declared))


def input_op(declared: DeclaredInput, quantization: Quantization | None) -> Op:
    """Does the same as a node, which passes its operand on."""

    def dtype_of(arguments: Sequence[Argument]) -> list[DType]:
        (given,) = arguments
        if quantization:
            _refuse_floats([given.scalar], declared, quantization)
        dtype = declared.dtype if given.is_bare and declared.dtype else given.dtype
        _require_form(dtype, given.shape, declared, quantization)
        return [dtype]

    return Op("input", lambda x: x, "", [Operand("it")], dtype_of, "", place=lambda stated: _placed(stated, declared))


def _require_form(dtype: DType, shape: Shape, declared: DeclaredInput, quantization: Quantization | None) -> None:
    if declared.dtype not in (None, dtype):
        remedy = _how_to_quantise(quantization) if quantization else "cast it first"
        raise DTypeMismatch(f"the program takes {declared.dtype}, got {dtype}; {remedy}")
    wanted = shape if declared.shape is None else with_unknowns(declared.shape)
    if len(wanted) != len(shape) or any(size not in (UNKNOWN, own) for size, own in zip(wanted, shape, strict=True)):
        error = ShapeMismatch if len(wanted) == len(shape) else RankMismatch
        raise error(f"the program takes shape {show(wanted)}, got {show(shape)}")


def _placed(placement: Placement, declared: DeclaredInput) -> Placement:
    places = list(zip((declared.device, declared.tile_set), placement, strict=True))
    for required, stated in places:
        if required and stated and required != stated:
            raise PlacementMismatch(f"the program takes it on {required}, got {stated}; nothing moves implicitly")
    return Placement(*(required or stated for required, stated in places))


def _refuse_floats(bare: Any, declared: DeclaredInput, quantization: Quantization) -> None:
    if float in map(type, bare):
        raise DTypeMismatch(f"the program takes {declared.dtype}, got floats; {_how_to_quantise(quantization)}")


def _how_to_quantise(quantization: Quantization) -> str:
    scale, zero_point = (clip(each) for each in (quantization.scale, quantization.zero_point))
    return f"it is quantised with scale {scale} and zero point {zero_point}, so send round(x / scale) + zero point"
