"""Attention, and the rotary embedding of its queries and keys. 16-bit floats are computed in float32."""

import math
from typing import Annotated, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.onnx.common import INT64, Count, DataType, floats, for_each_batch, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import replaced
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, indices
from tensorops.ops.rules import Arguments, all_same, as_given, rank_at_most, rank_of
from tensorops.schemas.dtypes import ANY, DType
from tensorops.schemas.errors import ArityMismatch, InvalidValue, ShapeMismatch
from tensorops.schemas.messages import about
from tensorops.schemas.tensors import show

Size: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]
Reach: TypeAlias = Annotated[int, Field(ge=-1, lt=2**63)]

HEAD = [[[[1.0, 0.0], [0.0, 1.0]]]]


def split_heads(x: Value, attr: str, heads: int | None) -> Value:
    """As `[batch, heads, length, size]`. At rank 3, the heads lie side by side on the last axis."""
    if x.rank == 4:
        return x
    if not heads or x.shape[2] % heads:
        raise ShapeMismatch(f"at rank 3, the attr {attr} must be given, and divide the last axis of {show(x.shape)}")
    return prim.transpose(prim.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), [0, 2, 1, 3])


def join_heads(x: Value, rank: int) -> Value:
    batch, heads, length, size = x.shape
    return x if rank == 4 else prim.reshape(prim.transpose(x, [0, 2, 1, 3]), [batch, length, heads * size])


def keys_like_queries(values: Arguments) -> list[DType]:
    """Q, K and past_key have one dtype. So do V and past_value."""
    for names in (("Q", "K", "past_key"), ("V", "past_value")):
        all_same([value for value in values if value.name in names])
    return as_given(values)


@within_rounding.op(
    "Attention",
    [
        *floats("Q", "K", "V"),
        Operand("attn_mask", ANY, optional=True),
        *floats("past_key", "past_value", optional=True),
        indices("nonpad_kv_seqlen", INT64, optional=True),
    ],
    dtype=keys_like_queries,
    shape=[*(rank_of(name, at_least=3) for name in "QKV"), rank_at_most(4)],
    optional_outputs=["present_key", "present_value", "qk_matmul_output"],
    notes=[
        "qk_matmul_output holds the scaled products in mode 0, after softcap in 1, after masking in 2 and after "
        "softmax in 3.",
        "A mask that is shorter than the keys hides the rest. A query that sees no key gives zeros.",
    ],
    example={"inputs": [HEAD] * 3},
)
def attention(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    past_keys: Value | None,
    past_values: Value | None,
    key_counts: Value | None,
    *,
    is_causal: bool = False,
    kv_num_heads: Count | None = None,
    left_window_size: Reach = -1,
    q_num_heads: Count | None = None,
    qk_matmul_output_mode: Annotated[int, Field(ge=0, le=3)] = 0,
    right_window_size: Reach = -1,
    scale: float | None = None,
    softcap: Annotated[float, Field(ge=0)] = 0.0,
    softmax_precision: DataType | None = None,
) -> list[Value]:
    """Scaled dot-product attention, with heads on axis 1, or side by side on the last of three axes."""
    if (past_keys is None) != (past_values is None) or (past_keys and key_counts):
        raise ArityMismatch("past_key and past_value come together, and never with nonpad_kv_seqlen")
    if softmax_precision and not softmax_precision.is_float:
        raise InvalidValue(f"softmax_precision must be a float dtype, got {softmax_precision}")
    q = split_heads(queries, "q_num_heads", q_num_heads)
    k, v = (split_heads(x, "kv_num_heads", kv_num_heads) for x in (keys, values))
    if past_keys and past_values:
        k, v = prim.concat([past_keys, k], 2), prim.concat([past_values, v], 2)
    (batch, heads, length, size), (_, groups, total, _) = q.shape, k.shape
    if (
        (k.shape[0], k.shape[3], v.shape[:3]) != (batch, size, k.shape[:3])
        or (q_num_heads or heads, kv_num_heads or groups) != (heads, groups)
        or not (groups and size)
        or heads % groups
    ):
        raise ShapeMismatch(
            "by head, Q, K and V need shapes [batch, q_num_heads, queries, size], [batch, kv_num_heads, keys, size] "
            f"and [batch, kv_num_heads, keys, any], where kv_num_heads divides q_num_heads, got {show(q.shape)}, "
            f"{show(k.shape)} and {show(v.shape)}"
        )

    def multiply_by_group(left: Value, right: Value) -> Value:
        rows = prim.reshape(left, [batch, groups, heads // groups * length, left.shape[3]])
        return prim.reshape(prim.matmul(rows, right.to(left.dtype)), [batch, heads, length, right.shape[3]])

    scaled = prim.widened(q) * (1 / math.sqrt(size) if scale is None else scale)
    products = multiply_by_group(scaled, prim.transpose(k, [0, 1, 3, 2]))
    masked = capped = softcap * prim.tanh(products / softcap) if softcap else products
    if mask:
        with about("attn_mask"):
            masked = _apply_mask(masked, mask)

    key, query = composites.positions(masked.shape, 3), composites.positions(masked.shape, 2)
    if key_counts:
        key_counts = for_each_batch("nonpad_kv_seqlen", key_counts, masked, 0)
        error = InvalidValue(f"nonpad_kv_seqlen must be between 0 and {total}")
        key_counts = prim.guard(key_counts, refuse=(key_counts < 0) | (key_counts > total), error=error)
        masked = select(key < key_counts, masked, -math.inf)
    ahead = key - query - (key_counts - length if key_counts else past_keys.shape[2] if past_keys else 0)
    if left_window_size >= 0:
        masked = select(ahead >= -left_window_size, masked, -math.inf)
    if is_causal or right_window_size >= 0:
        masked = select(ahead <= (0 if is_causal else right_window_size), masked, -math.inf)

    scores = masked.to(softmax_precision or masked.dtype)
    sees_nothing = prim.reduce("maximum", scores, 3, keepdims=True).eq(-math.inf)
    weights = select(sees_nothing, 0, composites.softmax(scores, 3)).to(masked.dtype)
    result = join_heads(multiply_by_group(weights, v), queries.rank)
    return [result.to(q.dtype), k, v, (products, capped, masked, weights)[qk_matmul_output_mode].to(q.dtype)]


def _apply_mask(scores: Value, mask: Value) -> Value:
    bias = select(mask, constant(0, scores.dtype), -math.inf) if mask.dtype is DType.BOOL else mask.to(scores.dtype)
    if bias.rank:
        bias = padding.with_value(bias, bias.rank - 1, 0, max(scores.shape[3] - bias.shape[-1], 0), -math.inf)
    bias = prim.broadcast_to(bias, scores.shape)
    return select(bias.eq(-math.inf), bias, scores + bias)


@within_rounding.op(
    "RotaryEmbedding",
    [*floats("X", "cos_cache", "sin_cache"), indices("position_ids", INT64, optional=True)],
    shape=[rank_of("X", at_least=3), rank_at_most(4)],
    example={"inputs": [HEAD, [[1.0], [0.0]], [[0.0], [1.0]], [[0, 1]]]},
)
def rotary_embedding(
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None,
    *,
    interleaved: bool = False,
    num_heads: Size | None = None,
    rotary_embedding_dim: Size = 0,
) -> Value:
    """Rotate pairs of each head's elements by the angles of their position."""
    heads = split_heads(prim.widened(x), "num_heads", num_heads)
    batch, count, length, size = heads.shape
    half, odd = divmod(width := rotary_embedding_dim or size, 2)
    if odd or width > size or (num_heads or count) != count:
        raise ShapeMismatch(
            "by head, X needs shape [batch, num_heads, length, size], and rotary_embedding_dim or else size must be "
            f"even and no more than size, got {show(heads.shape)}"
        )

    def look_up(name: str, cache: Value) -> Value:
        with about(name):
            cache = composites.take(cache, positions, 0) if positions else cache
            if cache.rank != 3 or cache.shape[2] < half:
                raise ShapeMismatch(f"needs {half} values for each batch and position, got shape {show(cache.shape)}")
            cache = prim.broadcast_to(prim.slice_axis(prim.widened(cache), 2, slice(half)), (batch, length, half))
        return composites.with_unit_axes(cache, 1)

    cos, sin = look_up("cos_cache", cosines), look_up("sin_cache", sines)
    halves = (slice(0, width, 2), slice(1, width, 2)) if interleaved else (slice(half), slice(half, width))
    a, b = (prim.slice_axis(heads, 3, each) for each in halves)
    turned, axis = (cos * a - sin * b, sin * a + cos * b), 4 if interleaved else 3
    pairs = prim.concat([composites.with_unit_axes(each, axis) for each in turned], axis)
    rotated = prim.reshape(pairs, replaced(heads.shape, 3, width))
    return join_heads(prim.concat([rotated, prim.slice_axis(heads, 3, slice(width, None))], 3), x.rank).to(x.dtype)
