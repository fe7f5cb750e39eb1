"""Layer normalisation, with the sum or the embeddings before it. 16-bit floats are computed in float32."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.onnx.common import DataType, floats
from tensorops.ops.dialects.onnx.normalization import layer_normalization, stashed
from tensorops.ops.dialects.onnx.quantization import dequantize_linear
from tensorops.ops.dialects.ort.common import (
    HALF,
    INT32,
    ONE,
    PAIR,
    STEPS,
    TOKENS,
    dialect,
    eight_bit,
    float32s,
    quantized,
    shaped,
    tensor,
)
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import indices
from tensorops.ops.rules import as_given, broadcast_to_first, one_element, rank_of
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ArityMismatch, ShapeMismatch
from tensorops.schemas.messages import about
from tensorops.schemas.tensors import show


@dialect.op(
    "SimplifiedLayerNormalization",
    floats("X", "scale"),
    dtype=as_given,
    shape=[broadcast_to_first],
    optional_outputs=["inv_std_var"],
    notes=["In a file it has the default domain."],
    example={"inputs": [TOKENS, PAIR]},
)
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DataType = DType.FLOAT32
) -> tuple[Value, Value]:
    """X over its root mean square on the axes from `axis` on, times scale, whose dtype the result has."""
    wide = stashed(x, stash_type)
    inverse = 1 / prim.sqrt(composites.mean(wide * wide, range(one_axis(axis, x.rank), x.rank), True) + epsilon)
    return (wide * inverse * scale.to(wide.dtype)).to(scale.dtype), inverse.to(stash_type)


def _with_skip(name: str, *optional: str) -> Callable[[Any], Any]:
    return dialect.op(
        name,
        [*floats("input", "skip", "gamma"), *floats(*optional, optional=True)],
        shape=[broadcast_to_first],
        optional_outputs=["mean", "inv_std_var", "input_skip_bias_sum"],
        example={"inputs": [TOKENS, TOKENS, PAIR]},
    )


def _sum(*terms: Value | None) -> Value:
    return reduce(composites.add, (prim.widened(term) for term in terms if term))


@_with_skip("SkipLayerNormalization", "beta", "bias")
def skip_layer_normalization(
    x: Value, skip: Value, gamma: Value, beta: Value | None, bias: Value | None, *, epsilon: float = 1e-12
) -> list[Value]:
    """LayerNormalization of input + skip + bias, over the last axis."""
    result, mean, inverse = layer_normalization(total := _sum(x, skip, bias), gamma, beta, epsilon=epsilon)
    return [result.to(x.dtype), mean, inverse, total.to(x.dtype)]


@_with_skip("SkipSimplifiedLayerNormalization", "bias")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None, *, epsilon: float = 1e-12
) -> list[Value]:
    """SimplifiedLayerNormalization of input + skip + bias, over the last axis. Its mean is 0."""
    result, inverse = simplified_layer_normalization(total := _sum(x, skip, bias), gamma, epsilon=epsilon)
    return [result, composites.filled(constant(0, inverse.dtype), inverse.shape), inverse, total.to(x.dtype)]


_TABLES = ("word_embedding", "position_embedding", "segment_embedding")
_IDS = [indices("input_ids", INT32), indices("segment_ids", INT32, optional=True)]
_MASK = indices("mask", INT32, optional=True)
_TWO_IDS, _TABLE = tensor([[1, 0]], "int32"), tensor([[1, 2], [4, -3]])


def _looked_up(ids: Value, segments: Value | None, places: Value | None, tables: Sequence[Value | None]) -> list[Value]:
    """The rows for the words, for the positions, and for any segments."""
    if (segments is None) != (tables[2] is None):
        raise ArityMismatch("segment_ids and segment_embedding come together")
    places = shaped("position_ids", places, ids.shape, (1, ids.shape[1])) if places else prim.iota(ids.shape[1])
    picks, found = (ids, places, segments and shaped("segment_ids", segments, ids.shape)), list[Value]()
    for name, table, picked in zip(_TABLES, tables, picks, strict=True):
        if table and picked:
            if table.rank != 2 or (found and table.shape[1] != found[0].shape[-1]):
                raise ShapeMismatch(f"{name} needs shape [rows, hidden size], got {show(table.shape)}")
            with about(name):
                found.append(composites.take(table, picked, 0))
    return found


def _embedded(rows: Sequence[Value], gamma: Value, beta: Value, mask: Value | None, epsilon: float) -> list[Value]:
    total = _sum(*rows)
    gamma, beta = shaped("gamma", gamma, total.shape[2:]), shaped("beta", beta, total.shape[2:])
    if mask:
        counts = prim.reduce("add", shaped("mask", mask, total.shape[:2]).eq(1).to(DType.INT32), 1)
    else:
        counts = composites.filled(constant(0, DType.INT32), total.shape[:1])
    return [layer_normalization(total, gamma, beta, epsilon=epsilon)[0].to(gamma.dtype), counts, total.to(gamma.dtype)]


@dialect.op(
    "EmbedLayerNormalization",
    [
        *_IDS,
        *floats(*_TABLES[:2]),
        *floats(_TABLES[2], optional=True),
        *floats("gamma", "beta"),
        _MASK,
        indices("position_ids", INT32, optional=True),
    ],
    shape=[rank_of("input_ids", exactly=2)],
    optional_outputs=["mask_index", "embedding_sum"],
    notes=["mask_index counts the ones in each row of mask. mask_index_type says only whether a node has it."],
    example={"inputs": [_TWO_IDS, _TWO_IDS, _TABLE, _TABLE, _TABLE, PAIR, PAIR]},
)
def embed_layer_normalization(
    *operands: Any, epsilon: float = 1e-12, mask_index_type: Literal[0, 1] = 1
) -> list[Value]:
    """LayerNormalization of the sum of each token's embeddings: of its word, its position and its segment."""
    ids, segments, *tables, gamma, beta, mask, places = operands
    return _embedded(_looked_up(ids, segments, places, tables), gamma, beta, mask, epsilon)


def _for_each_tensor(suffix: str) -> list[str]:
    return [f"{name}_{suffix}" for name in (*_TABLES, "gamma", "beta")]


@quantized.op(
    "QEmbedLayerNormalization",
    [
        operand._replace(optional=operand.optional or operand.name.startswith("segment"))
        for operand in (
            *_IDS,
            *eight_bit(*_for_each_tensor("quant")),
            _MASK,
            *float32s(*_for_each_tensor("scale")),
            *eight_bit(*_for_each_tensor("zero_point")),
        )
    ],
    shape=[rank_of("input_ids", exactly=2), one_element(*_for_each_tensor("scale"), *_for_each_tensor("zero_point"))],
    optional_outputs=["mask_index"],
    example={
        "inputs": [_TWO_IDS, _TWO_IDS, *[STEPS] * 3, *[tensor([2, 5], "uint8")] * 2, _TWO_IDS, *[HALF] * 5, *[ONE] * 5]
    },
)
def q_embed_layer_normalization(
    ids: Value, segments: Value | None, *operands: Any, epsilon: float = 1e-12
) -> list[Value]:
    """EmbedLayerNormalization with quantised embeddings, gamma and beta."""
    tables, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]
    if segments and not scales[2]:
        raise ArityMismatch("segment_ids needs segment_embedding_scale")
    rows = _looked_up(ids, segments, None, tables[:3])
    steps: list[Any] = [*rows, *[None] * (3 - len(rows)), *tables[3:]]
    *rows, gamma, beta = (dequantize_linear(*each) for each in zip(steps, scales, zeros, strict=True) if each[0])
    return _embedded(rows, gamma, beta, mask, epsilon)[:2]
