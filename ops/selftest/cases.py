"""The calls whose bits are recorded. Their inputs come from a hash, so no library's generator enters."""

import hashlib
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from tensorops.schemas.dtypes import FLOATS, Array, DType
from tensorops.schemas.rounding import round_to
from tensorops.schemas.tensors import Shape

F32, F64 = DType.FLOAT32, DType.FLOAT64


class Case(NamedTuple):
    expr: str
    dtype: DType
    shapes: Mapping[str, Shape]
    title: str = ""
    """A model has one."""
    is_quick: bool = False
    """Whether the short test has it."""

    @property
    def is_model(self) -> bool:
        return bool(self.title)

    @property
    def name(self) -> str:
        return f"{self.title or self.expr} of {self.dtype} {' '.join(str([*shape]) for shape in self.shapes.values())}"

    def inputs(self) -> dict[str, Array]:
        return {name: self._seeded(name, shape) for name, shape in self.shapes.items()}

    def _seeded(self, name: str, shape: Shape) -> Array:
        """Floats lie between -1 and 1. Those named `u` and `v` also have every size, and start with special values."""
        words = np.frombuffer(hashlib.shake_128(f"{name}{shape}".encode()).digest(8 * prod(shape)), "<i8")
        bits = words.astype(f"i{self.dtype.itemsize}").view(self.dtype.numpy)
        if not self.dtype.is_float:
            return bits.reshape(shape)
        numbers = (words >> 10) / 2**53
        if name in ("u", "v"):
            numbers[::2] *= 1 << (words[::2] & 7)
            special = np.meshgrid(*[[0.0, -0.0, 0.5, 1, -1, 2, -3, np.inf, -np.inf, np.nan]] * 2)[name == "v"]
            numbers[: special.size] = special.ravel()
            return np.concatenate([round_to(numbers, self.dtype), bits])
        return round_to(numbers, self.dtype).reshape(shape)


def _elementwise() -> Iterator[Case]:
    one, two = {"u": (301,)}, {"u": (301,), "v": (301,)}
    unary = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"
    for dtype in (F32, F64):
        for name in unary.split():
            yield Case(f"{name}(u)", dtype, one, is_quick=name in ("exp", "sin"))
        for name in ("pow", "atan2", "hypot", "logaddexp", "floor_divide", "remainder", "nextafter"):
            yield Case(f"{name}(u, v)", dtype, two, is_quick=(name, dtype) == ("pow", F32))
    for dtype in FLOATS:
        for expr in ("u * v + u / v - sqrt(v)", "maximum(u, v)", "minimum(u, v)", "where(u < v, round(u), floor(v))"):
            yield Case(expr, dtype, two)
        for expr in ("onnx.Relu(u)", "onnx.Sigmoid(u)", "onnx.Gelu(u)", "onnx.Softplus(u)", "u ** 3"):
            yield Case(expr, dtype, one, is_quick=(expr, dtype) == ("onnx.Relu(u)", F32))
        for target in {*FLOATS, DType.UINT8, DType.INT32, DType.UINT64} - {dtype}:
            yield Case(f"astype(u, {target})", dtype, one)
    for dtype in (DType.INT8, DType.UINT16, DType.INT32, DType.INT64):
        for expr in ("u * v + u // v - u % v", "(u << (v & 127)) ^ (u >> (v & 127))", "astype(u, float32)"):
            yield Case(expr, dtype, two if "v" in expr else one)


def _random() -> Iterator[Case]:
    for dtype in (F32, F64):
        yield Case("normal(x), uniform(x, 2), categorical(x)", dtype, {"x": (21, 45)})
    yield Case("integers(x >> 1, 1 << 62)", DType.INT64, {"x": (301,)})


def _along_axes() -> Iterator[Case]:
    for dtype in (F32, F64):
        for shape in ((3, 5), (37, 19), (3, 2500), (2500, 3), (1100, 70)):
            for axis in (0, 1, None):
                yield Case(f"sum(x, axis={axis})", dtype, {"x": shape}, is_quick=(dtype, shape) == (F64, (1100, 70)))
        yield Case("sum(x)", dtype, {"x": (300_001,)})
        yield Case("sum(reshape(permute_dims(x), -1))", dtype, {"x": (50, 45)})
        for function in ("mean", "var", "prod", "cumulative_sum", "softmax", "log_softmax", "median"):
            for axis in (0, 1):
                yield Case(f"{function}(x, axis={axis})", dtype, {"x": (21, 45)})
        yield Case("max(u), min(-abs(u[:9])), argmax(u[100:301])", dtype, {"u": (301,)})
        yield Case("sort(u), argsort(u)", dtype, {"u": (1100,)})
        yield Case("top_k(x, k=5)", dtype, {"x": (3, 2500)})
        yield Case("scatter_add(x[:9], arange(300) * 7 % 9, x)", dtype, {"x": (300, 20)})
        yield Case("histogram(x, linspace(-1, 1, num=9), x * x)", dtype, {"x": (3000,)})


def _products() -> Iterator[Case]:
    shapes = [((1, 700), (700, 33)), ((19, 300), (300, 41)), ((33, 700), (700,)), ((2, 3, 7, 9), (3, 9, 5))]
    for dtype in (*FLOATS, DType.INT8, DType.INT32):
        for a, b in shapes:
            yield Case("a @ b", dtype, {"a": a, "b": b}, is_quick=dtype is F32)
        yield Case("a @ permute_dims(b)", dtype, {"a": (2, 40_000), "b": (3, 40_000)})
    for a, b in shapes[:2]:
        expr = "onnx.MatMulInteger(astype(a, uint8), b)"
        yield Case(expr, DType.INT8, {"a": a, "b": b}, is_quick=True)
    for attrs, filters in (("pads=[1, 1, 1, 1]", (20, 32)), ("group=32, strides=[2, 1]", (32, 1)), ("group=4", (8, 8))):
        shapes_by_name = {"a": (2, 32, 9, 8), "b": (*filters, 3, 3)}
        yield Case(f"onnx.Conv(a, b, {attrs})", F32, shapes_by_name)
        yield Case(f"onnx.ConvInteger(a, b, {attrs})", DType.INT8, shapes_by_name)
    yield Case("onnx.ConvTranspose(a, b, strides=[2, 2])", F32, {"a": (1, 8, 5, 6), "b": (8, 4, 3, 3)})
    yield Case("einsum('bi,ij,bj->b', a, b, a)", F32, {"a": (5, 40), "b": (40, 40)})


_ENCODER = """
    q = permute_dims(reshape(x @ wq, (-1, 4, 12)), (1, 0, 2)); k = permute_dims(reshape(x @ wk, (-1, 4, 12)), (1, 2, 0))
    v = permute_dims(reshape(x @ wv, (-1, 4, 12)), (1, 0, 2))
    h = onnx.LayerNormalization(x + reshape(permute_dims(softmax(q @ k * 0.03) @ v, (1, 0, 2)), (-1, 48)), g, b)
    mean(h + onnx.Gelu(h @ up * 0.1) @ down, axis=0)
"""
_CONVOLUTIONAL = """
    h = onnx.HardSwish(onnx.BatchNormalization(onnx.Conv(x, w, strides=[2, 2], pads=[1, 1, 1, 1]), g, b, b, g * g + 1))
    h = h + onnx.Conv(onnx.Relu(onnx.Conv(h, depthwise, group=24, pads=[1, 1, 1, 1])), pointwise, b)
    h = onnx.AveragePool(onnx.MaxPool(h, kernel_shape=[2, 2]), kernel_shape=[3, 3])
    log_softmax(onnx.Gemm(onnx.Flatten(onnx.GlobalAveragePool(h)), head, transB=1))
"""
_QUANTISED = """
    q = onnx.DynamicQuantizeLinear(x)
    h = astype(onnx.MatMulInteger(q.y, astype(w * 127, int8), q.y_zero_point), float32) * q.y_scale
    tflite.quantized_logistic(astype(clip(h, -127, 127), int8), x_scale=0.05, output_scale=0.00390625), h
"""


def _models() -> Iterator[Case]:
    attention = dict.fromkeys(("wq", "wk", "wv"), (48, 48))
    shapes: dict[str, Shape] = {"x": (13, 48), **attention, "g": (48,), "b": (48,), "up": (48, 300), "down": (300, 48)}
    yield Case(_ENCODER, F32, shapes, "a transformer layer", is_quick=True)
    filters = {"w": (24, 3, 3, 3), "depthwise": (24, 1, 3, 3), "pointwise": (24, 24, 1, 1)}
    shapes = {"x": (2, 3, 19, 22), **filters, "g": (24,), "b": (24,), "head": (10, 24)}
    yield Case(_CONVOLUTIONAL, F32, shapes, "a mobile net")
    yield Case(_QUANTISED, F32, {"x": (7, 1100), "w": (1100, 50)}, "a quantised layer")


CASES = sorted((*_elementwise(), *_random(), *_along_axes(), *_products(), *_models()), key=lambda case: case.name)
