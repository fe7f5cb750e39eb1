"""An LSTM with 8-bit weights."""

from typing import Any

from tensorops.ops.dialects.onnx.recurrent import Layer, lstm, run_lstm
from tensorops.ops.dialects.ort.common import INT32, eight_bit, float32s, quantized, shaped, tensor, with_attrs_of
from tensorops.ops.dialects.ort.products import dynamic_quantize_mat_mul
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.ops.op import indices
from tensorops.ops.rules import rank_of

_GATES, _SCALING = tensor([[[1, 2, 3, 4]]], "int8"), [tensor([0.25]), tensor([0], "int8")]


@quantized.op(
    "DynamicQuantizeLSTM",
    [
        *float32s("X"),
        *eight_bit("W", "R"),
        *float32s("B", optional=True),
        indices("sequence_lens", INT32, optional=True),
        *float32s("initial_h", "initial_c", "P", optional=True),
        *(each for name in "WR" for each in (*float32s(f"{name}_scale"), *eight_bit(f"{name}_zero_point"))),
    ],
    shape=[rank_of(name, exactly=3) for name in "XWR"],
    outputs=["Y"],
    optional_outputs=["Y_h", "Y_c"],
    notes=["X has one scale for all its steps, and the hidden state has one at each step. Both span the batch."],
    example={
        "inputs": [tensor([[[1]], [[-2]]]), _GATES, _GATES, *[None] * 5, *_SCALING * 2],
        "attrs": {"hidden_size": 1},
    },
)
@with_attrs_of(lstm, without="layout")
def dynamic_quantize_lstm(*operands: Any, **attrs: Any) -> list[Value]:
    """LSTM whose products are DynamicQuantizeMatMul. W and R have their last two axes swapped."""
    x, w, r, bias, lengths, h, c, p, *scalings = operands
    direction, hidden_size = attrs.pop("direction"), attrs.pop("hidden_size")
    ways, gates = 1 + (direction == "bidirectional"), r.shape[2]
    for name, scaling in zip(("W_scale", "W_zero_point", "R_scale", "R_zero_point"), scalings, strict=True):
        shaped(name, scaling, (ways,), (ways, gates))
    w, r = (prim.transpose(each, (0, 2, 1)) for each in (w, r))
    layer = Layer(
        x, w, r, bias, lengths, direction, 0, hidden_size, dynamic_quantize_mat_mul, scalings[:2], scalings[2:]
    )
    return run_lstm(layer, h, c, p, **attrs)
