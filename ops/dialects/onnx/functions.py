"""Operators that the standard defines by a body of other operators. Only their signatures are written here."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects.onnx.common import IMAGE, INDEX, INT64, Count, DataType, within_rounding
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Checker, Operand, indices
from tensorops.ops.rules import Arguments, all_same, as_given, one_element, rank_at_most, rank_of
from tensorops.schemas.dtypes import ANY, FLOATS, DType, dtypes
from tensorops.schemas.inputs import Int64

Reduction: TypeAlias = Literal["none", "sum", "mean"]
Axes: TypeAlias = Annotated[list[Int64], Field(max_length=32, fail_fast=True)]


def function(name: str, operands: Sequence[Operand], **declaration: Any) -> Callable[[Callable[..., None]], None]:
    """Declare an op whose attrs and summary are those of the decorated signature."""

    def declare(signature: Callable[..., None]) -> None:
        count = len(declaration.get("outputs", ["output"])) + len(declaration.get("optional_outputs", ()))

        @within_rounding.op(name, operands, takes_checker=True, **declaration)
        @wraps(signature)
        def lower(checker: Checker, *given: Value | None, **attrs: Any) -> list[Value]:
            from tensorops.ops.dialects.onnx.bodies import expand  # `onnx` is slow to import

            return expand(checker, name, given, attrs, count)

    return declare


def _floats(*names: str, optional: bool = False) -> list[Operand]:
    return [Operand(name, FLOATS, optional=optional) for name in names]


def keys_like_queries(values: Arguments) -> list[DType]:
    """Q, K and past_key have one dtype. So do V and past_value."""
    for names in (("Q", "K", "past_key"), ("V", "past_value")):
        all_same([value for value in values if value.name in names])
    return as_given(values)


HEAD = [[[[1.0, 0.0], [0.0, 1.0]]]]


@function(
    "Attention",
    [
        *_floats("Q", "K", "V"),
        Operand("attn_mask", ANY, optional=True),
        *_floats("past_key", "past_value", optional=True),
        indices("nonpad_kv_seqlen", INT64, optional=True),
    ],
    dtype=keys_like_queries,
    shape=[*(rank_of(name, at_least=3) for name in "QKV"), rank_at_most(4)],
    optional_outputs=["present_key", "present_value", "qk_matmul_output"],
    example={"inputs": [HEAD] * 3},
)
def attention(
    *,
    is_causal: bool = False,
    kv_num_heads: Count | None = None,
    q_num_heads: Count | None = None,
    qk_matmul_output_mode: Annotated[int, Field(ge=0, le=3)] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DataType | None = None,
) -> None:
    """Scaled dot-product attention, with heads on axis 1, or side by side on the last of three axes."""


@function(
    "RotaryEmbedding",
    [*_floats("X", "cos_cache", "sin_cache"), indices("position_ids", INT64, optional=True)],
    shape=[rank_of("X", at_least=3), rank_at_most(4)],
    example={"inputs": [HEAD, [[1.0], [0.0]], [[0.0], [1.0]], [[0, 1]]]},
)
def rotary_embedding(
    *,
    interleaved: bool = False,
    num_heads: Annotated[int, Field(ge=0, lt=2**31)] | None = None,
    rotary_embedding_dim: Annotated[int, Field(ge=0, lt=2**31)] = 0,
) -> None:
    """Rotate pairs of each head's elements by the angles of their position."""


@function("RMSNormalization", _floats("X", "scale"), dtype=as_given)
def rms_normalization(*, axis: Int64 = -1, epsilon: float = 1e-5, stash_type: DataType = DType.FLOAT32) -> None:
    """X over its root mean square on the axes from `axis` on, times scale."""


@function("DynamicQuantizeLinear", [Operand("x", dtypes("float32"))], outputs=["y", "y_scale", "y_zero_point"])
def dynamic_quantize_linear() -> None:
    """x as uint8, with the scale and zero point that fit its range and 0."""


@function(
    "CenterCropPad",
    [Operand("input_data"), indices("shape", INDEX)],
    notes=["The values of shape decide the result's, so a dry run needs them."],
    example={"inputs": [IMAGE, [1, 5]], "attrs": {"axes": [2, 3]}},
)
def center_crop_pad(*, axes: Axes | None = None) -> None:
    """Crop, or pad with zeros, evenly on both sides, to these sizes on these axes or on all."""


SCORES = {"inputs": [[[-0.1, -2.4], [-1.6, -0.2]], [0, 1]]}


@function(
    "NegativeLogLikelihoodLoss",
    [*_floats("input"), indices("target", INDEX), *_floats("weight", optional=True)],
    example=SCORES,
)
def negative_log_likelihood_loss(*, ignore_index: Int64 | None = None, reduction: Reduction = "mean") -> None:
    """Minus the input at each target's class, on axis 1, times that class's weight."""


@function(
    "SoftmaxCrossEntropyLoss",
    [*_floats("scores"), indices("labels", INDEX), *_floats("weights", optional=True)],
    optional_outputs=["log_prob"],
    example=SCORES,
)
def softmax_cross_entropy_loss(*, ignore_index: Int64 | None = None, reduction: Reduction = "mean") -> None:
    """NegativeLogLikelihoodLoss of the LogSoftmax of scores on axis 1."""


def _window(*, output_datatype: DataType = DType.FLOAT32, periodic: bool = True) -> None:
    """The window of this name, with size points. A periodic one leaves out its last, which equals its first."""


for _name in ("BlackmanWindow", "HammingWindow", "HannWindow"):
    function(_name, [indices("size", INDEX)], shape=[one_element("size")], example={"inputs": [4]})(_window)
