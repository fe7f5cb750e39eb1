"""Attention, and the rotary embedding of its queries and keys. 16-bit floats are computed in float32."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.onnx.attention import Reach, Size, join_heads, rotary_embedding, split_heads
from tensorops.ops.dialects.onnx.common import INT64, Count, floats
from tensorops.ops.dialects.ort.common import (
    HALF,
    INT32,
    TOKENS,
    dialect,
    eight_bit,
    float32s,
    quantized,
    shaped,
    tensor,
    with_attrs_of,
)
from tensorops.ops.dialects.ort.products import mat_mul_integer_to_float
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.value import Value, as_sizes, constant, select
from tensorops.ops.op import Checker, indices
from tensorops.ops.rules import one_element, rank_at_most, rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ArityMismatch, InvalidValue, ShapeMismatch
from tensorops.schemas.messages import about
from tensorops.schemas.tensors import show

_LOWEST = float(np.finfo(np.float32).min)
_MASKS = (
    "A mask is `[batch, keys]` or `[batch, queries, keys]`, with 0 for a hidden key. As a vector, it has where each "
    "row's keys end, and then perhaps where they start. A hidden key has mask_filter_value added to its score."
)


def _by_group(left: Value, right: Value) -> Value:
    """A product for each head, where neighbouring heads share one of the right operand's."""
    (batch, heads, length, size), groups = left.shape, right.shape[1]
    rows = prim.reshape(left, [batch, groups, heads // groups * length, size])
    return prim.reshape(prim.matmul(rows, right, prim.widened(left).dtype), [batch, heads, length, right.shape[3]])


def _scores(q: Value, k: Value, v: Value, scale: float) -> Value:
    if (k.shape[0], k.shape[3], v.shape[:3]) != (q.shape[0], q.shape[3], k.shape[:3]) or not q.shape[3]:
        raise ShapeMismatch(
            "by head, the queries, keys and values need shapes [batch, heads, queries, size], [batch, heads, keys, "
            f"size] and [batch, heads, keys, any], got {show(q.shape)}, {show(k.shape)} and {show(v.shape)}"
        )
    return _by_group(q, prim.transpose(k, [0, 1, 3, 2])) * (scale or 1 / math.sqrt(q.shape[3]))


def _biased(scores: Value, bias: Value | None) -> Value:
    with about("attention_bias"):
        return scores + prim.broadcast_to(prim.widened(bias), scores.shape) if bias else scores


def _is_seen(mask: Value, scores: Value) -> Value:
    batch, _, length, total = scores.shape
    shaped("the mask", mask, (batch,), (2 * batch,), (batch, total), (batch, 1), (1, 1), (batch, length, total))
    if mask.rank > 1:
        return composites.with_unit_axes(mask, (1, 2) if mask.rank == 2 else 1) > 0
    key, bounds = prim.iota(total), prim.reshape(mask.to(DType.INT64), [mask.size, 1, 1, 1])
    is_before_end = key < prim.slice_axis(bounds, 0, slice(batch))
    return (
        is_before_end if mask.size == batch else is_before_end & (key >= prim.slice_axis(bounds, 0, slice(batch, None)))
    )


def _attend(
    heads: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    past: Sequence[Value],
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Value]:
    """From the queries, keys and values by head: the result, all the keys and values so far, and the scores."""
    q, k, v = heads
    if past:
        with about("the past"):
            k, v = prim.concat([past[0], k], 2), prim.concat([past[1], v], 2)
    scores = _biased(_scores(q, k, v, scale), bias)
    if mask:
        scores += select(_is_seen(mask, scores), constant(0, scores.dtype), mask_filter_value)
    if unidirectional:  # The last query sees every key, even where there are more keys than queries.
        key, query = composites.positions(scores.shape, 3), composites.positions(scores.shape, 2)
        is_seen = (key <= query + (past[0].shape[2] if past else 0)) | query.eq(q.shape[2] - 1)
        scores = select(is_seen, scores, _LOWEST)
    return [join_heads(_by_group(composites.softmax(scores, 3), v), 3).to(q.dtype), k, v, scores.to(q.dtype)]


def _parts(name: str, x: Value, widths: Sequence[int]) -> list[Value]:
    """The queries', the keys' and the values', which lie side by side."""
    shaped(name, x, (*x.shape[:-1], sum(widths)))
    return [prim.slice_axis(x, -1, slice(*ends)) for ends in pairwise(accumulate(widths, initial=0))]


def _attend_to_itself(
    projected: Value,
    widths: Sequence[int] | None,
    mask: Value | None,
    bias: Value | None,
    past: Value | None,
    *,
    do_rotary: Literal[0] = 0,
    num_heads: Count,
    past_present_share_buffer: Literal[0] = 0,
    **attrs: Any,
) -> list[Value]:
    parts = _parts("the projected input", projected, widths or [projected.shape[2] // 3] * 3)
    if past and (past.rank != 5 or past.shape[0] != 2):
        raise ShapeMismatch(f"past needs shape [2, batch, num_heads, length, size], got {show(past.shape)}")
    earlier = [prim.slice_axis(past, 0, half).to(projected.dtype) for half in (0, 1)] if past else []
    result, k, v, _ = _attend([split_heads(x, "num_heads", num_heads) for x in parts], mask, bias, earlier, **attrs)
    if k.shape != v.shape:  # The call fails only if it asks for present.
        error = InvalidValue("present needs keys and values of one size")
        v = prim.guard(k, refuse=constant(True, DType.BOOL), error=error)
    return [result, prim.concat([composites.with_unit_axes(x, 0) for x in (k, v)], 0)]


_WEIGHTS = [[1, 0, 2, 0, 1, 3], [0, 1, 0, 1, 2, 1]]


@dialect.op(
    "Attention",
    [
        *floats("input", "weights"),
        *floats("bias", optional=True),
        indices("mask_index", INT32, optional=True),
        *floats("past", "attention_bias", optional=True),
    ],
    shape=[rank_of("input", exactly=3), rank_of("weights", exactly=2)],
    optional_outputs=["present"],
    notes=[_MASKS],
    example={"inputs": [TOKENS, tensor(_WEIGHTS), tensor([0] * 6)], "attrs": {"num_heads": 1, "scale": 0.125}},
)
@with_attrs_of(_attend)
@with_attrs_of(_attend_to_itself)
def attention(
    *operands: Any,
    qkv_hidden_sizes: Annotated[list[Count], Field(min_length=3, max_length=3)] | None = None,
    **attrs: Any,
) -> list[Value]:
    """Self-attention. input times weights, plus bias, has the queries, keys and values side by side."""
    x, weights, bias, mask, past, attention_bias = operands
    projected = prim.matmul(x, weights, prim.widened(x).dtype)
    projected = projected + prim.widened(shaped("bias", bias, weights.shape[1:])) if bias else projected
    results = _attend_to_itself(projected, qkv_hidden_sizes, mask, attention_bias, past, **attrs)
    return [each.to(x.dtype) for each in results]


@quantized.op(
    "QAttention",
    [
        *eight_bit("input", "weight"),
        *float32s("bias", "input_scale", "weight_scale"),
        indices("mask_index", INT32, optional=True),
        *eight_bit("input_zero_point", "weight_zero_point", optional=True),
        *float32s("past", optional=True),
    ],
    shape=[rank_of("input", exactly=3), rank_of("weight", exactly=2), one_element("input_scale", "input_zero_point")],
    optional_outputs=["present"],
    example={
        "inputs": [tensor([[[1, 2], [4, 3]]], "uint8"), tensor(_WEIGHTS, "int8"), tensor([0] * 6), HALF, HALF],
        "attrs": {"num_heads": 1},
    },
)
@with_attrs_of(_attend)
@with_attrs_of(_attend_to_itself)
def q_attention(*operands: Any, **attrs: Any) -> list[Value]:
    """Attention whose input and weight are quantised. After their product, it is in floats."""
    x, weights, bias, x_scale, w_scale, mask, x_zero, w_zero, past = operands
    projected = mat_mul_integer_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return _attend_to_itself(projected, None, mask, None, past, **attrs)


@dialect.op(
    "MultiHeadAttention",
    [
        *floats("query", "key", "value"),
        *floats("bias", optional=True),
        indices("key_padding_mask", INT32, optional=True),
        *floats("attention_bias", "past_key", "past_value", optional=True),
    ],
    shape=[rank_of("query", exactly=3), rank_of("key", at_least=3), rank_of("value", at_least=3), rank_at_most(4)],
    optional_outputs=["present_key", "present_value", "qk"],
    notes=[_MASKS, "A key and a value of rank 4 are by head already, and take no bias."],
    example={"inputs": [TOKENS] * 3, "attrs": {"num_heads": 1, "scale": 0.125}},
)
@with_attrs_of(_attend)
def multi_head_attention(*operands: Any, num_heads: Count, **attrs: Any) -> list[Value]:
    """Scaled dot-product attention, with the heads side by side. bias has the query's, the key's and the value's."""
    *given, bias, mask, attention_bias, past_keys, past_values = operands
    if (past_keys is None) != (past_values is None):
        raise ArityMismatch("past_key and past_value come together")
    if any(x.rank == 4 and x.shape[1] != num_heads for x in given):
        raise ShapeMismatch(f"at rank 4, key and value need {num_heads} heads on axis 1")
    if bias:
        widths = [x.shape[2] if x.rank == 3 else num_heads * x.shape[3] for x in given]
        biases = _parts("bias", shaped("bias", bias, (sum(widths),)), widths)
        given = [x + own if x.rank == 3 else x for x, own in zip(given, biases, strict=True)]
    heads = [split_heads(x, "num_heads", num_heads) for x in given]
    return _attend(heads, mask, attention_bias, [past_keys, past_values] if past_keys else [], **attrs)


@dialect.op(
    "RotaryEmbedding",
    [*floats("input"), indices("position_ids", INT64), *floats("cos_cache", "sin_cache")],
    shape=[rank_of("input", at_least=3), rank_at_most(4), *(rank_of(f"{f}_cache", exactly=2) for f in ("cos", "sin"))],
    example={"inputs": [TOKENS, [0], tensor([[1], [0]]), tensor([[0], [1]])]},
)
def rotary(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: Size = 0,
    rotary_embedding_dim: Size = 0,
    scale: Annotated[float, Field(ge=1, le=1)] = 1.0,
) -> Value:
    """Rotate pairs of each head's elements by the angles of their position. A lone position is that of the first."""
    length = x.shape[-2]
    shaped("position_ids", positions, (), (1,), (x.shape[0], length))
    if positions.rank < 2:
        positions = positions + prim.reshape(prim.iota(length), (1, length))
    if x.rank == 3 and not (rotary_embedding_dim or num_heads):
        num_heads = x.shape[2] // max(2 * cosines.shape[1], 1)
    attrs: Any = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cosines, sines, positions, **attrs)


def _cached(past: Value | None, new: Value, starts: Value, room: int) -> Value:
    """For each row: its past up to its start, then what is new, and then zeros."""
    batch, heads, length, size = new.shape
    place = prim.iota(room) - starts
    rows = prim.reshape(prim.transpose(new, [0, 2, 1, 3]), [batch * length, heads, size])
    picked = composites.positions(place.shape, 0) * length + prim.minimum(prim.maximum(place, 0), length - 1)
    place = prim.reshape(place, [batch, 1, room, 1])
    later = select(place < length, prim.transpose(prim.gather(rows, picked, 0), [0, 2, 1, 3]), 0)
    if not past:
        return later
    shaped("the past", past, replaced(new.shape, 2, past.shape[2]))
    return select(place < 0, padding.with_value(past, 2, 0, room - past.shape[2]), later)


@dialect.op(
    "GroupQueryAttention",
    [
        *floats("query"),
        *floats("key", "value", "past_key", "past_value", optional=True),
        indices("seqlens_k", INT32),
        indices("total_sequence_length", INT32),
        *floats("cos_cache", "sin_cache", optional=True),
        indices("position_ids", INT64, optional=True),
        *floats("attention_bias", "head_sink", optional=True),
    ],
    shape=[
        *(rank_of(name, exactly=3) for name in ("query", "key", "value")),
        *(rank_of(name, exactly=4) for name in ("past_key", "past_value")),
        *(rank_of(name, exactly=2) for name in ("cos_cache", "sin_cache")),
        one_element("total_sequence_length"),
    ],
    optional_outputs=["present_key", "present_value"],
    takes_checker=True,
    notes=[
        "Without key and value, query has all three side by side.",
        "seqlens_k is each row's number of keys, less 1. The new ones are its last, unless total_sequence_length is "
        "the length of query: then they are the first, and may be padded on the right.",
        "qk_norm_epsilon concerns only operands that are not supported, so it has no effect.",
    ],
    example={
        "inputs": [*[tensor([[[0.5, 1] * 4, [1, -1] * 4]])] * 3, None, None, tensor([1], "int32"), tensor(2, "int32")],
        "attrs": {"num_heads": 1, "kv_num_heads": 1},
    },
)
def group_query_attention(
    checker: Checker, query: Value, key: Value | None, value: Value | None, past_keys: Value | None,
    past_values: Value | None, last_keys: Value, total_length: Value, cosines: Value | None, sines: Value | None,
    positions: Value | None, bias: Value | None, sinks: Value | None, *,
    causal: bool = True, do_rotary: bool = False, kv_num_heads: Count, local_window_size: Reach = -1, num_heads: Count,
    rotary_interleaved: bool = False, scale: float = 0.0, smooth_softmax: Literal[-1, 0, 1] = -1,
    softcap: Annotated[float, Field(ge=0)] = 0.0,
    k_quant_type: Literal["NONE"] = "NONE", v_quant_type: Literal["NONE"] = "NONE", qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0, sliding_window_cache: Literal[0] = 0,
) -> list[Value]:  # fmt: skip
    """Attention over a cache, in which groups of the query's heads share a head of the keys and values."""
    if (key is None) != (value is None) or (past_keys is None) != (past_values is None):
        raise ArityMismatch("key and value come together, and so do past_key and past_value")
    counts, (batch, length, width) = (num_heads, kv_num_heads, kv_num_heads), query.shape
    is_a_size = total_length.primitive is Structural.SIZES  # Then one plan serves every step of a decoder.
    total = (as_sizes(total_length) if is_a_size else checker.values_of(total_length)).item()
    if num_heads % kv_num_heads or not 0 < length <= total:
        raise ShapeMismatch("kv_num_heads must divide num_heads, and query needs 1 to total_sequence_length tokens")
    given = [query, key, value] if key and value else _parts("query", query, [width // sum(counts) * n for n in counts])
    q, k, v = (split_heads(x, "num_heads", count) for x, count in zip(given, counts, strict=True))
    for name, x in (("key", k), ("value", v)):
        shaped(f"{name}, by head,", x, replaced(q.shape, 1, kv_num_heads))

    held = past_keys.shape[2] if past_keys else 0
    if past_keys and past_values:
        shaped("past_value", past_values, past_keys.shape)
    ends = prim.reshape(shaped("seqlens_k", last_keys, (batch,), (batch, 1)), (batch, 1)).to(DType.INT64) + 1
    starts = ends * 0 if total == length else ends - length
    error = InvalidValue("seqlens_k + 1 must count a row's past and its new tokens, within total_sequence_length")
    starts = prim.guard(starts, refuse=(ends < 1) | (ends > total) | (starts < 0) | (starts > held), error=error)
    places = starts + prim.iota(length)
    if do_rotary:
        if not (cosines and sines):
            raise ArityMismatch("do_rotary needs cos_cache and sin_cache")
        turns = shaped("position_ids", positions, places.shape) if positions else places
        if positions and total == length:  # Of a first prompt's, only the first counts.
            turns = places + prim.slice_axis(prim.reshape(positions, [positions.size]), 0, 0)
        attrs: Any = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cosines.shape[1]}
        q, k = (rotary_embedding(x, cosines, sines, turns, **attrs) for x in (q, k))
    room = max(total, held)
    k, v = _cached(past_keys, k, starts, room), _cached(past_values, v, starts, room)

    scores = _scores(q, k, v, scale)
    scores = softcap * prim.tanh(scores / softcap) if softcap else scores
    if bias:
        bias = padding.with_value(
            shaped("attention_bias", bias, (*bias.shape[:3], total)), bias.rank - 1, 0, room - total
        )
    keys, places = prim.iota(room), prim.reshape(places, [batch, 1, length, 1])
    is_seen = keys < prim.reshape(ends, [batch, 1, 1, 1])
    is_seen = is_seen & (keys <= places) if causal else is_seen
    is_seen = is_seen & (places - keys < local_window_size) if local_window_size >= 0 else is_seen
    scores = select(is_seen, _biased(scores, bias), _LOWEST)
    if sinks or smooth_softmax == 1:
        sink = (
            prim.reshape(shaped("head_sink", sinks, (num_heads,)), [num_heads, 1, 1]) if sinks else constant(0, q.dtype)
        )
        weights = _softmax_beside(scores, prim.widened(sink))
    else:
        weights = composites.softmax(scores, 3)
    return [join_heads(_by_group(weights, v), 3).to(q.dtype), k, v]


def _softmax_beside(scores: Value, sink: Value) -> Value:
    """With one more score in each row, which takes its share and is dropped."""
    peak = prim.maximum(prim.reduce("maximum", scores, 3, keepdims=True), sink)
    powers = prim.exp(scores - peak)
    return powers / (prim.reduce("add", powers, 3, keepdims=True) + prim.exp(sink - peak))
