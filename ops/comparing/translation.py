"""Translates a select, an argwhere or an add into a graph of another dialect's ops.

The graph is bit-exact wherever the source op is defined. If no such graph exists, the call is refused.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorops.ops import catalogue
from tensorops.ops.comparing import families
from tensorops.ops.comparing.builder import Builder, Term, constant, is_lossless
from tensorops.ops.comparing.trace import as_tensors, operand_dtypes
from tensorops.ops.dialects.tflite.common import MOST_AXES, RANGES
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.calls import Reader, op_call, run_call
from tensorops.ops.op import Op
from tensorops.schemas.comparing import TranslateRequest
from tensorops.schemas.dtypes import DType, DTypes, in_order
from tensorops.schemas.errors import InvalidRequest, Unprocessable, Untranslatable
from tensorops.schemas.inputs import read_input
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.requests import OpRequest, RunRequest
from tensorops.schemas.tensors import UNKNOWN, Scalar, Tensor

_SELECTS = {
    "numpy": ["numpy.where"],
    "onnx": ["onnx.Where"],
    "tosa": ["tosa.select", "tosa.select@1.1"],
    "tflite": ["tflite.select_v2"],
    "nd4j": ["nd4j.where"],
    "popxl": ["popxl.where"],
}
TARGETS = list(_SELECTS)
_ROW_MASKS = ("tflite.select", "nd4j.where")


class _Original(NamedTuple):
    op: Op
    operands: Sequence[Term]
    dtypes: Sequence[DType]
    """What the op casts each operand to."""
    attrs: Mapping[str, Any]
    result: Tensor


def translate(engine: Engine, request: TranslateRequest, read: Reader) -> dict[str, Any]:
    """A `TranslateReply`. A call that its own dialect refuses is refused in the same words."""
    if (target := request.to.lower()) not in TARGETS:
        raise InvalidRequest(f"to must be {listing(TARGETS, 'or')}, got {quote(request.to)}", ("to",))
    family, form = families.find(request.op, len(request.inputs), {})
    if family.name not in _REWRITES:
        raise Untranslatable(f"{form.op.name}: only the select, coordinates and add families are translated", ("op",))
    call = op_call(form.op, OpRequest(inputs=request.inputs, attrs=request.attrs), read, engine.limits)
    (result,) = engine.describe(call)
    (node,), given = call.graph.nodes, list(call.inputs.values())
    # A bare scalar's dtype depends on the op, so it becomes a constant with the dtype that the source op gives it.
    terms = [
        constant(_json_value(tensor), tensor.dtype, ())
        if isinstance(each, Scalar)
        else Term(name, tensor.dtype, tensor.shape)
        for name, each, tensor in zip(call.inputs, given, as_tensors(node, given), strict=True)
    ]
    builder, source = Builder(target), _Original(form.op, terms, operand_dtypes(node, given), node.attrs, result.tensor)
    try:
        if target == form.op.dialect and not form.is_in_place and not any(isinstance(each, Scalar) for each in given):
            builder.node(form.op, *terms, dtype=result.tensor.dtype, shape=result.tensor.shape, attrs=request.attrs)
        else:
            _REWRITES[family.name](builder, source)
        builder.nodes[-1]["name"] = "output"
        graph = {"nodes": builder.nodes, "outputs": ["output"]}
        inputs = {str(name): each for name, each in call.inputs.items()}
        reader = partial(read_input, limits=engine.limits)
        engine.describe(run_call(RunRequest.model_validate({**graph, "inputs": inputs}), reader, engine.limits))
    except Unprocessable as error:
        reason = (
            error.detail if isinstance(error, Untranslatable) else f"it would take {error.detail.partition(';')[0]}"
        )
        raise Untranslatable(f"{form.op.name} on these operands has no equivalent in {target}: {reason}") from None
    return graph


def _json_value(scalar: Tensor) -> Any:
    value = scalar.values.item()
    return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(repr(value), value)


def _working_dtype(dtype: DType, allowed: DTypes, what: str) -> DType:
    """The dtype itself, or else the narrowest of its kind that holds its values."""
    fitting = [each for each in in_order(allowed) if is_lossless(each, dtype) and each.is_float == dtype.is_float]
    if not fitting:
        raise Untranslatable(f"{what} takes neither {dtype} nor a dtype that holds all its values")
    return min(fitting, key=lambda each: (each is not dtype, each.bits))


def _aligned(builder: Builder, terms: Sequence[Term], result: Tensor, *, equal_shapes: bool = False) -> list[Term]:
    """Reshapes or broadcasts the operands explicitly, where the target lacks NumPy's broadcasting."""
    if builder.dialect == "tosa":
        return [builder.with_rank(term, len(result.shape)) for term in terms]
    if equal_shapes or (builder.dialect == "tflite" and len(result.shape) > MOST_AXES):
        return [builder.broadcast(term, result.shape) for term in terms]
    return list(terms)


def _select(builder: Builder, source: _Original) -> Term:
    (mask, *values), dtype, shape = source.operands, source.result.dtype, source.result.shape
    versions = [catalogue.OPS[name] for name in _SELECTS[builder.dialect]]
    op = next((each for each in versions if dtype in each.operands[1].dtypes), versions[0])
    working = _working_dtype(dtype, op.operands[1].dtypes, op.name)
    if dtype.is_float and working is not dtype:
        raise Untranslatable(f"{op.name} does not take {dtype}, and a cast would not keep the bits of a NaN")
    if mask.dtype not in op.operands[0].dtypes:
        mask = builder.cast(mask, DType.BOOL)
    if source.op.unversioned_name in _ROW_MASKS and mask.shape not in (shape, ()):
        mask = builder.reshape(mask, (shape[0], *[1] * (len(shape) - 1)))
    values = [builder.cast(builder.cast(value, dtype), working) for value in values]
    operands = _aligned(builder, [mask, *values], source.result, equal_shapes=builder.dialect == "nd4j")
    return builder.cast(builder.node(op, *operands, dtype=working, shape=shape), dtype)


def _coordinates(builder: Builder, source: _Original) -> Term:
    (mask,), rank = source.operands, len(source.operands[0].shape)
    if not any(form.op.dialect == builder.dialect for form in families.COORDINATES.forms):
        raise Untranslatable(f"no {builder.dialect} op has a result whose size depends on data")
    op = builder.form("argwhere").op
    if mask.dtype not in op.operands[0].dtypes:
        mask = builder.cast(mask, DType.BOOL)
    if builder.dialect == "tflite" and not rank:
        # It refuses a scalar. One coordinate too many, broadcast against none, leaves [count, 0].
        found = builder.node(op, builder.reshape(mask, (1,)), dtype=DType.INT64, shape=(UNKNOWN, 1))
        found = builder.node(
            "tflite.add", found, constant([], DType.INT64, (0,)), dtype=DType.INT64, shape=(UNKNOWN, 0)
        )
    else:
        found = builder.node(op, mask, dtype=DType.INT64, shape=(UNKNOWN, rank))
    return builder.transpose(found) if (builder.dialect == "onnx") != (source.op.dialect == "onnx") else found


def _add(builder: Builder, source: _Original) -> Term:
    op, shape, dtype = builder.form("add").op, source.result.shape, source.dtypes[-1]
    working = _working_dtype(dtype, op.operands[0].dtypes, op.name)
    values = [builder.cast(builder.cast(value, dtype), working) for value in source.operands]
    x, y = _aligned(builder, values, source.result)
    if builder.dialect == "tosa" and dtype.is_integer and working is dtype and source.op.dialect != "tosa":
        total = _wrapping_sum(builder, x, y, source.result)
    else:
        total = builder.node(op, x, y, dtype=working, shape=shape)
    total = builder.cast(builder.cast(total, dtype), source.result.dtype)
    low, high = RANGES[source.attrs.get("fused_activation_function", "NONE")]
    return _clamped(builder, _clamped(builder, total, low, is_upper=False), high, is_upper=True)


def _wrapping_sum(builder: Builder, x: Term, y: Term, result: Tensor) -> Term:
    """TOSA leaves overflow undefined. Only operands of one sign can overflow, so there x has its sign bit flipped
    before the sum, and the sum has it flipped back."""
    node = partial(builder.node, dtype=x.dtype, shape=result.shape)
    sign_bit = constant([x.dtype.bounds[0]], x.dtype, (1,) * len(result.shape))
    flip = node("tosa.bitwise_and", node("tosa.bitwise_not", node("tosa.bitwise_xor", x, y)), sign_bit)
    return node("tosa.bitwise_xor", node("tosa.add", node("tosa.bitwise_xor", x, flip), y), flip)


def _clamped(builder: Builder, x: Term, bound: int | None, *, is_upper: bool) -> Term:
    """A fused activation's bound, by a comparison and a select: a maximum could change the sign of a zero."""
    if bound is None:
        return x
    greater = builder.form("greater").op
    wide = builder.cast(x, _working_dtype(x.dtype, greater.operands[0].dtypes, greater.name))
    limits = [constant([bound], each.dtype, (1,) * len(x.shape)) for each in (wide, x)]
    pair = (wide, limits[0]) if is_upper else (limits[0], wide)
    beyond = builder.node(greater, *pair, dtype=DType.BOOL, shape=x.shape)
    where = catalogue.OPS["numpy.where"]
    return _select(builder, _Original(where, [beyond, limits[1], x], [], {}, Tensor(x.dtype, x.shape)))


_REWRITES: dict[str, Callable[[Builder, _Original], Term]] = {
    families.SELECT.name: _select,
    families.COORDINATES.name: _coordinates,
    families.ADD.name: _add,
}
