"""The GELUs, and the activations that a product or a convolution has fused into it."""

import inspect
from collections.abc import Callable, Mapping

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.onnx import activations as functions
from tensorops.ops.dialects.onnx.common import floats
from tensorops.ops.dialects.ort.common import PAIR, TOKENS, dialect, shaped
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.schemas.errors import InvalidValue
from tensorops.schemas.messages import listing, quote

_FUSED: dict[str, Callable[..., Value]] = {
    "": composites.identity,
    "Clip": lambda x, low, high: composites.clamped(x, low, high),
    "Elu": functions.elu,
    "HardSigmoid": functions.hard_sigmoid,
    "HardSwish": functions.hard_swish,
    "LeakyRelu": functions.leaky_relu,
    "Relu": functions.relu,
    "Selu": functions.selu,
    "Sigmoid": functions.sigmoid,
    "Softplus": functions.softplus,
    "Softsign": functions.softsign,
    "Tanh": lambda x: prim.tanh(x),
    "ThresholdedRelu": functions.thresholded_relu,
}


def parameters_of(activation: str) -> list[str]:
    if activation not in _FUSED:
        raise InvalidValue(f"there is no activation {quote(activation)}; use {listing(filter(None, _FUSED), 'or')}")
    return [*inspect.signature(_FUSED[activation]).parameters][1:]


def activated(x: Value, activation: str, parameters: Mapping[str, float]) -> Value:
    if set(wanted := parameters_of(activation)) != parameters.keys():
        raise InvalidValue(f"the activation {quote(activation)} takes {listing(wanted) if wanted else 'no parameter'}")
    return _FUSED[activation](x, **parameters)


def _biased(name: str, x: Value, bias: Value | None) -> Value:
    return prim.widened(x) + prim.widened(shaped(name, bias, x.shape[-1:])) if bias else prim.widened(x)


@dialect.op("Gelu", floats("X"))
def gelu(x: Value) -> Value:
    """X times the normal distribution function at X."""
    return functions.gelu(prim.widened(x)).to(x.dtype)  # type: ignore[no-any-return]


@dialect.op("BiasGelu", floats("A", "B"), example={"inputs": [TOKENS, PAIR]})
def bias_gelu(x: Value, bias: Value) -> Value:
    """Gelu of A + B, where B is a vector along the last axis."""
    return gelu(_biased("B", x, bias)).to(x.dtype)


@dialect.op("FastGelu", [*floats("X"), *floats("bias", optional=True)])
def fast_gelu(x: Value, bias: Value | None) -> Value:
    """The approximation of Gelu by tanh, of X + bias."""
    return functions.gelu(_biased("bias", x, bias), approximate="tanh").to(x.dtype)  # type: ignore[no-any-return]


@dialect.op("QuickGelu", floats("X"))
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    """X * Sigmoid(alpha * X)."""
    return functions.swish(prim.widened(x), alpha=alpha).to(x.dtype)  # type: ignore[no-any-return]
