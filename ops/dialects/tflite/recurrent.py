"""The sequence LSTM and SVDF. Their states are operands, and the new states further results."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.dialects.tflite import gemmlowp, tables
from tensorops.ops.dialects.tflite.arithmetic import biased, by_transpose, quantized_batches
from tensorops.ops.dialects.tflite.common import Activation, Count, activated, as_layers
from tensorops.ops.dialects.tflite.fixed_point import Scale, ScaleOrZero, as_float32
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir import loops
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand
from tensorops.ops.rules import as_given, rank_of
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import DTypeMismatch, InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import Shape, show

_GATES = ("input", "forget", "cell", "output")
_WEIGHTS = [f"{side}_to_{gate}_weights" for side in ("input", "recurrent") for gate in _GATES]
_BIASES = [f"{gate}_gate_bias" for gate in _GATES]
_GATE_BITS = 12  # of fraction, in an int16 gate's sum
Clip: TypeAlias = Annotated[float, Field(ge=0, le=3.5e38)]


def _require(name: str, x: Value, dtype: DType, shape: Shape) -> None:
    if x.dtype is not dtype:
        raise DTypeMismatch(f"{name} must be {dtype} beside the other operands, got {x.dtype}")
    if x.shape != shape:
        raise ShapeMismatch(f"{name} needs shape {show(shape)}, got {show(x.shape)}")


def _gates(sums: Value) -> list[Value]:
    size = sums.shape[-1] // 4
    return [prim.slice_axis(sums, -1, slice(n * size, (n + 1) * size)) for n in range(4)]


@as_layers.op(
    "unidirectional_sequence_lstm",
    [
        *(Operand(name, dtypes("float32 int8")) for name in ("input", *_WEIGHTS)),
        *(Operand(name, dtypes("float32 int32")) for name in _BIASES),
        Operand("output_state", dtypes("float32 int8")),
        Operand("cell_state", dtypes("float32 int16")),
    ],
    dtype=as_given,
    shape=[rank_of("input", exactly=3), rank_of(_WEIGHTS[0], exactly=2)],
    optional_outputs=["new_output_state", "new_cell_state"],
    notes=[
        "All is float32; or the weights are int8; or so are the input and output_state, with int32 biases and an int16 "
        "cell_state whose scale is a power of two. weight_scales has one scale for each of the eight weights.",
        "There are no peepholes, projection or layer normalisation, so proj_clip has no effect.",
    ],
    example={
        "inputs": [
            {"dtype": "float32", "data": data} for data in ([[[1], [2]]], *[[[0.5]]] * 8, *[[0]] * 4, [[0]], [[0]])
        ]
    },
)
def unidirectional_sequence_lstm(
    x: Value,
    *operands: Value,
    time_major: bool = False,
    fused_activation_function: Literal["TANH"] = "TANH",
    cell_clip: Clip = 0.0,
    proj_clip: Clip = 0.0,
    asymmetric_quantize_inputs: bool = False,
    input_scale: Scale | None = None,
    input_zero_point: int = 0,
    weight_scales: Annotated[list[ScaleOrZero], Field(min_length=8, max_length=8)] | None = None,
    output_state_scale: Scale | None = None,
    output_state_zero_point: int = 0,
    cell_state_scale: Scale | None = None,
    hidden_scale: Scale | None = None,
    hidden_zero_point: int = 0,
) -> list[Value]:
    """Long short-term memory over `[batch, time, features]`, or with time first. A cell_clip of 0 is none."""
    turn = composites.identity if time_major else partial(prim.transpose, axes=(1, 0, 2))
    x, weights, biases, (hidden, cell) = turn(x), operands[:8], operands[8:12], operands[12:]
    (_, batch, features), size, is_float = x.shape, int(weights[0].shape[0]), x.dtype.is_float
    for place, (name, each) in enumerate(zip(_WEIGHTS, weights, strict=True)):
        _require(name, each, weights[0].dtype if is_float else x.dtype, (size, features if place < 4 else size))
    for name, each in zip(_BIASES, biases, strict=True):
        _require(name, each, x.dtype if is_float else DType.INT32, (size,))
    _require("output_state", hidden, x.dtype, (batch, size))
    _require("cell_state", cell, x.dtype if is_float else DType.INT16, (batch, size))
    if not size or not features:
        raise ShapeMismatch("the weights may not be empty")
    forward, recurrent, bias = (prim.concat(each, 0) for each in (weights[:4], weights[4:], biases))
    scales = [] if forward.dtype.is_float else fixed.required(weight_scales=weight_scales)[0]

    if is_float:
        product = partial(_float_product, is_asymmetric=asymmetric_quantize_inputs)
        inputs = product(x, forward, np.repeat(scales[:4], size).tolist()) + bias

        def step(hidden: Value, cell: Value, inputs: Value, recurrent: Value) -> list[Value]:
            admit, forget, new, emit = _gates(inputs + product(hidden, recurrent, np.repeat(scales[4:], size).tolist()))
            cell = composites.sigmoid(forget) * cell + composites.sigmoid(admit) * prim.tanh(new)
            cell = composites.clamped(cell, -cell_clip, cell_clip) if cell_clip else cell
            return [hidden := composites.sigmoid(emit) * prim.tanh(cell), cell, hidden]

        hidden, cell, y = loops.scan(step, [hidden, cell], [inputs], [recurrent])
        return [turn(y), hidden, cell]

    by_input, by_state, by_cell, by_hidden = fixed.required(
        input_scale=input_scale,
        output_state_scale=output_state_scale,
        cell_state_scale=cell_state_scale,
        hidden_scale=hidden_scale,
    )
    if not (exponents := fixed.exponents_of(by_cell)) or not -15 <= exponents[0] <= -9:
        raise InvalidValue("cell_state_scale must be a power of two from 2^-15 to 2^-9")
    clip = int(min(as_float32(cell_clip / by_cell), 2**15 - 1))

    def to_gates(sums: Value, scale: float, scales: Sequence[float]) -> Value:
        factors = [as_float32(each * scale) * 2**_GATE_BITS for each in scales]
        return fixed.scaled(sums, np.repeat(factors, size).tolist(), "twice").to(DType.INT32)

    def integer_step(hidden: Value, cell: Value, inputs: Value, recurrent: Value) -> list[Value]:
        recalled = to_gates(_integer_product(hidden, output_state_zero_point, recurrent), by_state, scales[4:])
        cell, emitted = _integer_cell(_int16(inputs.to(DType.INT32) + recalled), cell, -exponents[0], clip)
        hidden = fixed.requantized(emitted, [as_float32(2**-30 / by_hidden)], "twice", x.dtype, hidden_zero_point)
        return [hidden, cell, hidden]

    inputs = _int16(to_gates(_integer_product(x, input_zero_point, forward) + bias, by_input, scales[:4]))
    hidden, cell, y = loops.scan(integer_step, [hidden, cell], [inputs], [recurrent])
    return [turn(y), hidden, cell]


def _float_product(x: Value, weights: Value, scales: Sequence[float], *, is_asymmetric: bool) -> Value:
    """int8 weights have one scale or one for each row, and each row of x is then quantised to its own range."""
    if weights.dtype.is_float:
        return by_transpose(x, weights, x.dtype)
    steps, scale = quantized_batches(x, is_asymmetric=is_asymmetric, batch_axes=x.rank - 1)
    sums = by_transpose(steps, weights.to(steps.dtype), DType.INT32)
    return sums.to(x.dtype) * (scale * constant(np.array(scales), x.dtype))


def _integer_product(x: Value, zero_point: int, weights: Value) -> Value:
    return by_transpose(fixed.centred(x, zero_point, DType.INT16), weights.to(DType.INT16), DType.INT32)


def _int16(x: Value) -> Value:
    return fixed.limited(x, DType.INT16, 0)


def _integer_cell(sums: Value, cell: Value, cell_bits: int, clip: int) -> tuple[Value, Value]:
    """The new cell, which has `cell_bits` of fraction, and the output with 30."""

    def sigmoid(x: Value) -> Value:
        return tables.looked_up(constant(gemmlowp.logistic_table(_GATE_BITS), x.dtype), x).to(DType.INT32)

    def tanh(x: Value, bits: int) -> Value:
        return tables.looked_up(constant(gemmlowp.tanh_table(bits), x.dtype), x).to(DType.INT32)

    admit, forget, new, emit = _gates(sums)
    kept = fixed.shifted_right(sigmoid(forget) * cell.to(DType.INT32), 15)
    cell = _int16(kept + fixed.shifted_right(sigmoid(admit) * tanh(new, _GATE_BITS), 30 - cell_bits))
    cell = composites.clamped(cell, -clip, clip) if clip else cell
    return cell, sigmoid(emit) * tanh(cell, cell_bits)


@as_layers.op(
    "svdf",
    [
        Operand("input", dtypes("float32 int8")),
        Operand("weights_feature", dtypes("float32 int8")),
        Operand("weights_time", dtypes("float32 int8 int16")),
        Operand("bias", dtypes("float32 int32"), optional=True),
        Operand("state", dtypes("float32 int8 int16")),
    ],
    dtype=as_given,
    shape=[rank_of("input", exactly=2), rank_of("weights_time", exactly=2)],
    optional_outputs=["new_state"],
    notes=[
        "All is float32; or both weights are int8; or the input and weights_feature are int8, the bias is int32, and "
        "weights_time and the state are both int16 or both int8.",
        "For int8, LiteRT demands the activation RELU but applies none, and leaves it to the result's range. So does "
        "this op, which takes NONE too.",
    ],
    example={"inputs": [{"dtype": "float32", "data": data} for data in ([[1, 2]], [[3, 4]], [[1, 2]], [0], [[5, 6]])]},
)
def svdf(
    x: Value,
    by_feature: Value,
    by_time: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: Count = 1,
    fused_activation_function: Activation = "NONE",
    asymmetric_quantize_inputs: bool = False,
    input_scale: Scale | None = None,
    input_zero_point: int = 0,
    weights_feature_scale: ScaleOrZero | None = None,
    weights_time_scale: ScaleOrZero | None = None,
    state_scale: Scale | None = None,
    state_zero_point: int = 0,
    output_scale: Scale | None = None,
    output_zero_point: int = 0,
) -> list[Value]:
    """One step of filters over time. The state has each filter's last inputs, and a unit adds up `rank` filters."""
    (batch, features), (filters, memory), is_float = x.shape, by_time.shape, x.dtype.is_float
    if filters % rank or not memory:
        raise ShapeMismatch(f"weights_time needs a multiple of {rank} rows, none empty, got {show(by_time.shape)}")
    _require("weights_feature", by_feature, by_feature.dtype if is_float else x.dtype, (filters, features))
    _require(
        "state",
        state,
        x.dtype if is_float else DType.INT8 if state.dtype is DType.INT8 else DType.INT16,
        (batch, filters * memory),
    )
    _require("weights_time", by_time, by_feature.dtype if is_float else state.dtype, by_time.shape)
    if bias:
        _require("bias", bias, x.dtype if is_float else DType.INT32, (filters // rank,))
    given = {"weights_feature_scale": weights_feature_scale, "weights_time_scale": weights_time_scale}
    of_feature, of_time = [1.0, 1.0] if by_time.dtype.is_float else fixed.required(**given)

    def remembered(newest: Value) -> Value:
        older = prim.slice_axis(prim.reshape(state, [batch, filters, memory]), 2, slice(1, None))
        return prim.reshape(prim.concat([older, composites.with_unit_axes(newest, 2)], 2), state.shape)

    def filtered(history: Value, weights: Value) -> Value:
        terms = history * prim.reshape(weights, [weights.size])
        return biased(prim.reduce("add", prim.reshape(terms, [batch, filters // rank, rank * memory]), 2), bias)

    if is_float:
        new = remembered(_float_product(x, by_feature, [of_feature], is_asymmetric=asymmetric_quantize_inputs))
        return [activated(filtered(new, by_time.to(x.dtype) * of_time), fused_activation_function), new]
    if fused_activation_function not in ("NONE", "RELU"):
        raise InvalidValue("for int8, fused_activation_function must be NONE or RELU")
    before, within, after = fixed.required(input_scale=input_scale, state_scale=state_scale, output_scale=output_scale)
    fixed.require_zero_points(state.dtype, state_zero_point)
    sums = _integer_product(x, input_zero_point, by_feature)
    # As in LiteRT for Microcontrollers, which alone takes a state of int8, its zero point comes last, and may wrap.
    new = remembered(
        fixed.requantized(sums, [before * of_feature / within], "twice", state.dtype, 0) + state_zero_point
    )
    sums = filtered(fixed.centred(new, state_zero_point), by_time.to(DType.INT32))
    return [fixed.requantized(sums, [within * of_time / after], "twice", x.dtype, output_zero_point), new]
