"""Seeded random calls of any elementwise or layout op. About a quarter break a rule on purpose."""

from typing import NamedTuple

import numpy as np

from support.random_layers import Draw
from support.random_tflite_layers import TFLITE_LAYERS
from support.random_tflite_operators import TFLITE_OPERATORS
from support.random_tosa_layers import TOSA_LAYERS
from support.tensors import edges, moderate, random_bits
from tensorops.ops.op import Role
from tensorops.schemas.dtypes import DType, in_order

ACTIVATIONS = ["NONE", "NONE", "RELU", "RELU_N1_TO_1", "RELU6"]
QUANTIZED_PAIRS = ("tflite.quantized_add", "tflite.quantized_sub", "tflite.quantized_mul")


class RandomCall(NamedTuple):
    inputs: list
    attrs: dict


def pick(rng, choices):
    choices = list(choices)
    return choices[rng.integers(len(choices))]


def some_shape(rng):
    if rng.random() < 0.06:
        return tuple(pick(rng, [1, 1, 2]) for _ in range(rng.integers(5, 11)))
    if rng.random() < 0.15:
        return (int(rng.integers(17, 70)),)  # long enough for a vectorised loop and its tail
    return tuple(pick(rng, [1, 2, 3, 4] * 10 + [0]) for _ in range(rng.integers(5)))


def shape_beside(rng, shape):
    """Mostly the same shape or one that broadcasts to it; sometimes its rows, or any other."""
    chance = rng.random()
    if chance < 0.55:
        return shape
    if chance < 0.9:
        stretched = tuple(size if rng.random() < 0.6 else 1 for size in shape)
        return stretched if chance < 0.78 else stretched[rng.integers(len(shape) + 1) :]
    return shape[:1] if chance < 0.96 else some_shape(rng)


def values(rng, dtype, shape, style):
    if style == "bits" and np.prod(shape):
        return random_bits(rng, dtype, shape)
    if style == "edges":
        return np.asarray(rng.choice(edges(dtype), shape)).astype(dtype.numpy)
    if style == "positive" and dtype is not DType.BOOL:
        return np.asarray(rng.uniform(0.1 if dtype.is_float else 1, 8, shape)).astype(dtype.numpy)
    return moderate(rng, dtype, shape)


def random_inputs(rng, op):
    operands = [operand for operand in op.operands if operand.role is not Role.CONSTANT]
    operands += operands[-1:] * (rng.integers(3) if operands[-1].variadic else 0)
    while operands[-1].optional and not op.all_or_none and rng.random() < 0.3:
        operands.pop()
    shape, style = some_shape(rng), pick(rng, ["bits", "edges", "moderate", "positive"])
    shared = pick(rng, DType if rng.random() < 0.12 else in_order(operands[-1].dtypes))
    inputs = []
    if op.name in QUANTIZED_PAIRS:  # On any other dtype, the runtime would take it for the plain op.
        shared = pick(rng, in_order(operands[0].dtypes))
    for operand in operands:
        dtype = shared if operand.role is Role.VALUE else pick(rng, in_order(operand.dtypes))
        dtype = pick(rng, DType) if rng.random() < 0.03 else dtype
        own_shape = () if operand.optional and not op.all_or_none else shape_beside(rng, shape)
        inputs.append(values(rng, dtype, own_shape, style))
    if op.name == "tosa.table":
        entries = values(
            rng,
            DType.of(inputs[1].dtype),
            (pick(rng, [256, 513]) if rng.random() < 0.1 else 513 - 257 * (shared is DType.INT8),),
            "bits",
        )
        inputs[1] = entries // 2 if entries.dtype == "int16" and rng.random() < 0.8 else entries
    return inputs


def new_shape(rng, x):
    sizes = [int(size) for size in rng.permutation([*x.shape, *[1] * rng.integers(2)])]
    if len(sizes) > 1 and rng.random() < 0.5:
        sizes = [sizes[0] * sizes[1], *sizes[2:]]
    if sizes and rng.random() < 0.25:
        sizes[rng.integers(len(sizes))] = pick(rng, [-1, -1, 5])
    return sizes


def permutation(rng, x):
    axes = rng.permutation(x.ndim).tolist()
    if axes and rng.random() < 0.2:
        axes[0] = pick(rng, [axes[0] - x.ndim, axes[-1], x.ndim])
    return axes


def zero_point(rng, dtype):
    is_allowed = dtype.is_integer and dtype.bits == 8
    return int(rng.integers(*dtype.bounds, endpoint=True)) if is_allowed else int(rng.random() < 0.03)


def rescaling(rng, x):
    out_dtype, scale32 = DType(pick(rng, ["int8", "int16", "int32"] * 6 + ["int64"])), bool(rng.random() < 0.7)
    flags = {flag: bool(rng.random() < 0.2) for flag in ("per_channel", "input_unsigned", "output_unsigned")}
    count = x.shape[-1] if flags["per_channel"] and x.ndim else 1
    bits = 31 if scale32 else 15

    def point(dtype, is_unsigned):
        if is_unsigned and dtype.is_signed:
            return pick(rng, [0, 32768]) if dtype is DType.INT16 else zero_point(rng, DType(f"u{dtype}"))
        return zero_point(rng, dtype)

    return {
        "out_dtype": out_dtype.value,
        "multiplier": rng.integers(-(2**bits) // 50, 2**bits, count).tolist(),
        "shift": rng.integers(*pick(rng, [(bits - 1, bits + 6)] * 3 + [(0, 65)]), count).tolist(),
        "input_zp": point(DType.of(x.dtype), flags["input_unsigned"]),
        "output_zp": point(out_dtype, flags["output_unsigned"]),
        "scale32": scale32,
        "rounding_mode": "DOUBLE_ROUND" if rng.random() < (0.5 if scale32 else 0.1) else "SINGLE_ROUND",
        **flags,
    }


def quantization(rng, x):
    spread = pick(rng, [1, 3, 3, 22])
    exponents = rng.uniform(-spread, spread, 3) - 5
    scales = 2.0 ** (exponents.round() if rng.random() < 0.3 else exponents)  # Powers of two make ties.
    attrs = {"fused_activation_function": pick(rng, ACTIVATIONS)}
    for name, scale in zip(("x", "y", "output"), scales.tolist(), strict=True):
        attrs |= {f"{name}_scale": scale, f"{name}_zero_point": zero_point(rng, DType.of(x.dtype))}
    return attrs


def random_attrs(rng, op, x):
    dtype, flag = DType.of(x.dtype), bool(rng.random() < 0.5)
    if op.name in ("tosa.rescale", *QUANTIZED_PAIRS):
        return (rescaling if op.dialect == "tosa" else quantization)(rng, x)
    makers = {
        "fused_activation_function": lambda: pick(rng, ACTIVATIONS),
        "nan_mode": lambda: pick(rng, ["PROPAGATE", "IGNORE"]),
        "shift": lambda: int(rng.integers(64)) if rng.random() < (0.6 if dtype is DType.INT32 else 0.05) else 0,
        "min_val": lambda: int(rng.integers(-4, 2)),
        "max_val": lambda: int(rng.integers(0, 7)),
        "multiples": lambda: [pick(rng, [1, 2] * 8 + [0]) for _ in x.shape],
        "direction": lambda: pick(rng, ["LEFT", "RIGHT"]),
        "approximate": lambda: pick(rng, ["none", "tanh"]),
        "shape": lambda: (
            new_shape(rng, x)
            if "reshape" in op.name
            else [2] * flag + [size if size != 1 and rng.random() < 0.95 else pick(rng, [1, 2]) for size in x.shape]
        ),
        **dict.fromkeys(["round", "fmod", "detect_negative"], lambda: flag),
        **dict.fromkeys(["alpha", "beta", "gamma", "bias", "lambd"], lambda: pick(rng, [0.25, 0.5, 1.0, 2.0])),
        **dict.fromkeys(["input1_zp", "output_zp"], lambda: zero_point(rng, dtype)),
        **dict.fromkeys(["perm", "perms"], lambda: permutation(rng, x)),
        **dict.fromkeys(["out_dtype", "out_data_type", "to"], lambda: pick(rng, DType).value),
    }
    constants = [operand.name for operand in op.operands if operand.role is Role.CONSTANT]
    return {name: makers[name]() for name in (*op.attr_names, *constants) if name in makers}


def random_call(rng, op):
    if layer := TOSA_LAYERS.get(op.name) or TFLITE_LAYERS.get(op.name) or TFLITE_OPERATORS.get(op.name):
        return RandomCall(*layer(Draw(rng)))
    inputs = random_inputs(rng, op)
    return RandomCall(inputs, random_attrs(rng, op, inputs[0]))
