"""The layers of linear-time language models, which take a state and give the next one."""

from functools import partial
from math import sqrt
from typing import Annotated, Literal

from pydantic import Field

from tensorops.ops.dialects.composites import filled, with_unit_axes
from tensorops.ops.dialects.onnx.activations import swish
from tensorops.ops.dialects.onnx.common import Count, dialect, floats, require_shape
from tensorops.ops.dialects.onnx.convolution import biased
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir import loops
from tensorops.ops.ir.shapes import Window
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, Role
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import FLOATS, DType
from tensorops.schemas.errors import ArityMismatch, InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import Shape, show


def _past(state: Value | None, shape: Shape, dtype: DType) -> Value:
    return require_shape("past_state", state, shape) if state else filled(constant(0, dtype), shape)


@dialect.op(
    "CausalConvWithState",
    [*floats("input", "weight"), *floats("bias", "past_state", optional=True)],
    shape=[rank_of("input", exactly=3), rank_of("weight", exactly=3)],
    outputs=["output", "present_state"],
    example={"inputs": [[[[1.0, 2.0, 3.0]]], [[[0.5, 1.0]]]]},
)
def causal_conv(
    x: Value, weight: Value, bias: Value | None, state: Value | None, *,
    activation: Literal["none", "silu", "swish"] = "none", dilation: Count = 1,
) -> tuple[Value, Value]:  # fmt: skip
    """Convolve each channel of `[batch, channels, length]` with its own kernel. The state has the samples before."""
    (batch, channels, length), window = x.shape, Window(2, max(weight.shape[2], 1), 1, dilation)
    weight = prim.widened(require_shape("weight", weight, (channels, 1, window.length)))
    samples = prim.concat([_past(state, (batch, channels, window.span - 1), x.dtype), x], 2)
    total = biased(prim.reduce("add", prim.widened(prim.windows(samples, [window])) * weight, -1), bias)
    return (total if activation == "none" else swish(total)).to(x.dtype), prim.slice_axis(
        samples, 2, slice(length, None)
    )


def _by_head(name: str, x: Value, leading: Shape, heads: int, *widths: int) -> Value:
    """From `[batch, length, heads * width]` to `[length, batch, heads, width]`. Without `widths`, any will do."""
    width = x.shape[2] // heads
    if x.shape != (*leading, heads * width) or not width or (widths and width not in widths):
        wanted = " or ".join(str(heads * each) for each in widths) or f"a multiple of {heads}"
        raise ShapeMismatch(f"{name} needs shape [{leading[0]}, {leading[1]}, {wanted}], got {show(x.shape)}")
    return prim.transpose(prim.reshape(prim.widened(x), (*leading, heads, width)), (1, 0, 2, 3))


def _repeated(x: Value, heads: int) -> Value:
    return x if heads == x.shape[2] else prim.gather(x, prim.iota(heads) // (heads // x.shape[2]), 2)


@dialect.op(
    "LinearAttention",
    [
        *floats("query", "key", "value"),
        Operand("past_state", FLOATS, Role.CONTROL, optional=True),
        *floats("decay", "beta", optional=True),
    ],
    shape=[rank_of(name, exactly=3) for name in ("query", "key", "value", "decay", "beta")],
    outputs=["output", "present_state"],
    optional_outputs=["states"],
    example={
        "inputs": [[[[1.0], [2.0]]]] * 3,
        "attrs": {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"},
    },
)
def linear_attention(
    query: Value, key: Value, value: Value, past: Value | None, decay: Value | None, beta: Value | None, *,
    q_num_heads: Count, kv_num_heads: Count, v_num_heads: Annotated[int, Field(ge=0, lt=2**31)] = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta", scale: float = 0.0,
    chunk_size: int = 64,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """For each token, a head's state S decays, gains the outer product of key and value, and gives scale * query S.

    Under a delta rule, beta * (value - key S) stands for the value. chunk_size is a hint, and changes nothing.
    """
    if (bool(decay), bool(beta)) != ("gated" in update_rule, "delta" in update_rule):
        raise ArityMismatch(f"takes decay only under a gated rule and beta only under a delta rule, got {update_rule}")
    heads, readers, leading = v_num_heads or kv_num_heads, v_num_heads or q_num_heads, query.shape[:2]
    if readers % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise InvalidValue("kv_num_heads must divide q_num_heads, or else equal it and divide v_num_heads")
    q, v = _by_head("query", query, leading, q_num_heads), _by_head("value", value, leading, heads)
    depth, width = q.shape[3], v.shape[3]
    rows = [
        prim.reshape(_repeated(q, readers), (*q.shape[:2], heads, readers // heads, depth)),
        with_unit_axes(_repeated(_by_head("key", key, leading, kv_num_heads, depth), heads), -1),
        with_unit_axes(v, -2),
    ]
    if decay:
        rows.append(with_unit_axes(prim.exp(_by_head("decay", decay, leading, heads, 1, depth)), -1))
    if beta:
        rows.append(with_unit_axes(_by_head("beta", beta, leading, 1 if beta.shape[2] == 1 else heads, 1), -1))

    def step(state: Value, q: Value, k: Value, v: Value, *gates: Value, stacks_states: bool) -> list[Value]:
        state = state * gates[0] if decay else state
        update = gates[-1] * (v - prim.reduce("add", k * state, -2, keepdims=True)) if beta else v
        state = state + k * update
        return [state, state if stacks_states else prim.matmul(q, state)]

    first = _past(past, (leading[0], heads, depth, width), query.dtype)
    (last, read), (_, states) = (  # Two loops, so that the states are stacked only if they are asked for.
        loops.scan(partial(step, stacks_states=each), [first.to(q.dtype)], rows) for each in (False, True)
    )
    output, states = (prim.transpose(each, (1, 0, 2, 3, 4)) for each in (read * (scale or 1 / sqrt(depth)), states))
    return (
        prim.reshape(output, (*leading, readers * width)).to(query.dtype),
        last.to(first.dtype),
        states.to(first.dtype),
    )
