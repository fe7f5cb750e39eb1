"""Activation functions. 16-bit floats are computed in float32 and rounded once."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.onnx.common import WIDE_NUMBERS, dialect, floats, on_onnxruntime
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.shapes import one_axis
from tensorops.ops.ir.value import Value, elementwise, select
from tensorops.ops.op import Operand
from tensorops.ops.rules import broadcast_to_first, equal_values
from tensorops.schemas.dtypes import FLOATS, NUMERIC, SIGNED, DType, DTypes


def activation(name: str, operand: str = "X", allowed: DTypes = FLOATS) -> Callable[[Callable[..., Value]], Any]:
    def declare(formula: Callable[..., Value]) -> Any:
        is_elementwise = "axis" not in inspect.signature(formula).parameters

        @(on_onnxruntime if is_elementwise else dialect).op(name, [Operand(operand, allowed)])
        @functools.wraps(formula)
        def lower(x: Value, **attrs: Any) -> Value:
            return formula(prim.widened(x), **attrs).to(x.dtype)

        return formula

    return declare


def _between_0_and_1(x: Value) -> Value:
    return prim.minimum(prim.maximum(x, 0), 1)


@activation("Relu", allowed=FLOATS | SIGNED)
def relu(x: Value) -> Value:
    """max(X, 0)."""
    return prim.maximum(x, 0)


@activation("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    """X where it is not negative, and else alpha * X."""
    return select(x < 0, alpha * x, x)


@on_onnxruntime.op("PRelu", [Operand("X", WIDE_NUMBERS), Operand("slope", WIDE_NUMBERS)], shape=[broadcast_to_first])
def prelu(x: Value, slope: Value) -> Value:
    """X where it is not negative, and else slope * X."""
    return select(x < 0, slope * x, x)


@activation("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    """X where it is above alpha, and else 0."""
    return select(x > alpha, x, 0)


@activation("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    """X where it is not negative, and else alpha * (exp(X) - 1)."""
    return select(x < 0, alpha * prim.expm1(x), x)


@activation("Selu")
def selu(x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Value:
    """gamma * Elu(X)."""
    return gamma * select(x < 0, alpha * prim.expm1(x), x)


@activation("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    """max(0, X) + min(0, alpha * (exp(X / alpha) - 1))."""
    return prim.maximum(x, 0) + prim.minimum(alpha * prim.expm1(x / alpha), 0)


@activation("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    """X times the normal distribution function at X, or its approximation by tanh."""
    if approximate == "tanh":
        return 0.5 * x * (1 + prim.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + prim.erf(x / math.sqrt(2)))


@activation("Sigmoid")
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-X))."""
    return composites.sigmoid(x)


@activation("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """alpha * X + beta, limited to the range from 0 to 1."""
    return _between_0_and_1(alpha * x + beta)


@activation("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    """X * Sigmoid(alpha * X)."""
    return x * composites.sigmoid(alpha * x)


@dialect.op("SwiGLU", floats("A", "B"), shape=[equal_values])
def swiglu(a: Value, b: Value, *, alpha: float = 1.0) -> Value:
    """Swish(A) * B."""
    gate: Value = swish(prim.widened(a), alpha=alpha)
    return (gate * prim.widened(b)).to(a.dtype)


@dialect.op("GeGLU", floats("A", "B"), shape=[equal_values])
def geglu(a: Value, b: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    """Gelu(A) * B."""
    gate: Value = gelu(prim.widened(a), approximate=approximate)
    return (gate * prim.widened(b)).to(a.dtype)


@activation("HardSwish")
def hard_swish(x: Value) -> Value:
    """X * HardSigmoid(X), with alpha 1/6 and beta 0.5."""
    return x * _between_0_and_1(x * (1 / 6) + 0.5)


@activation("Softplus")
def softplus(x: Value) -> Value:
    """log(exp(X) + 1), without overflow."""
    return elementwise(Elementwise.LOGADDEXP, x, 0)


@activation("Softsign", "input")
def softsign(x: Value) -> Value:
    """input / (1 + |input|)."""
    return x / (1 + abs(x))


@activation("Mish")
def mish(x: Value) -> Value:
    """X * tanh(Softplus(X))."""
    return x * prim.tanh(elementwise(Elementwise.LOGADDEXP, x, 0))


@activation("Shrink", "input", NUMERIC - {DType.BFLOAT16})
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """0 from -lambd to lambd, and beyond that the input moved toward 0 by bias."""
    real = x if x.dtype.is_float else x.to(DType.FLOAT64)
    is_whole = x.dtype.is_integer and float(bias).is_integer() and 0 <= bias <= x.dtype.bounds[1]
    x, shift = (x, int(bias)) if is_whole else (real, bias)  # float64 would round a large integer.
    return select(real < -lambd, x + shift, select(real > lambd, x - shift, 0))


@activation("Softmax", "input")
def softmax(x: Value, *, axis: int = -1) -> Value:
    """exp(input) over its sum along an axis."""
    return composites.softmax(x, axis)


@activation("LogSoftmax", "input")
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """The logarithm of Softmax."""
    return composites.log_softmax(x, axis)


@activation("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    """The logarithm of the running sum of exp(X) along an axis, without overflow."""
    along, total, reach = one_axis(axis, x.rank), x.to(DType.FLOAT64), 1
    while reach < x.shape[along]:  # Each pass doubles how many elements a total covers.
        earlier = padding.with_value(prim.slice_axis(total, along, slice(-reach)), along, reach, 0, -math.inf)
        total, reach = elementwise(Elementwise.LOGADDEXP, total, earlier), 2 * reach
    return total


@activation("Hardmax", "input")
def hardmax(x: Value, *, axis: int = -1) -> Value:
    """1 at the first largest element along an axis, and 0 elsewhere."""
    along = one_axis(axis, x.rank)
    if x.size == 0:
        return x
    return composites.positions(x.shape, along).eq(prim.arg_reduce("argmax", x, along, keepdims=True))


def _over_trailing_axes(name: str, along_one_axis: Callable[..., Value]) -> None:
    def lower(x: Value, *, axis: int = 1) -> Value:
        along = one_axis(axis, x.rank)
        matrix = prim.reshape(x, [math.prod(x.shape[:along]), math.prod(x.shape[along:])])
        return prim.reshape(along_one_axis(matrix), x.shape)

    lower.__doc__ = f"{name} as it was before opset 13: over all the axes from `axis` on, taken together."
    activation(f"{name}@11", "input", FLOATS - {DType.BFLOAT16})(lower)


_over_trailing_axes("Softmax", softmax)
_over_trailing_axes("LogSoftmax", log_softmax)
_over_trailing_axes("Hardmax", hardmax)
