"""The graphs that people run every day, each written as its users would write it in each library."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np

from benchmarks.harness.rows import Missing

_TOLERANCE = {"float64": 1e-12, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}


class Sample(NamedTuple):
    """Floats that are uniform in a `span` or else normal, a mask that is mostly true, or integers under `limit`."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    limit: int = 256
    span: tuple[float, float] | None = None

    def array(self, seed: int) -> np.ndarray:
        generator = np.random.default_rng(seed)
        if self.span:
            return generator.uniform(*self.span, self.shape).astype(self.dtype)
        if "float" in self.dtype:
            return generator.standard_normal(self.shape, np.float32).astype(self.dtype, copy=False)
        if self.dtype == "bool":
            return generator.random(self.shape) < 0.9
        return generator.integers(0, self.limit, self.shape, self.dtype)


class Graph(NamedTuple):
    operands: Mapping[str, Sample]
    expr: str
    torch: str
    jax: str
    numpy: str | None = None
    op: None = None

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: sample.array(seed) for seed, (name, sample) in enumerate(self.operands.items())}

    def function(self, source: str, **names: Any) -> Callable[..., Any]:
        return eval(f"lambda {', '.join(self.operands)}: {source}", names)


def require_close(found: np.ndarray, ours: np.ndarray) -> None:
    """Integers must be equal. Floats may differ by a share of the largest, since the peers sum in float32."""
    tolerance = _TOLERANCE.get(ours.dtype.name, 0)
    found, ours = found.astype(np.float64), ours.astype(np.float64)
    if found.shape != ours.shape or not np.allclose(found, ours, 0, tolerance * np.abs(ours).max()):
        raise Missing("its result is not that of tensorops")


_X = {"x": Sample((4096, 1024))}
_VOCABULARY = (8, 128_256)
_LOGITS = {"x": Sample(_VOCABULARY)}


def _search(dtype: str) -> Graph:
    operands = {"table": Sample((100_000, 384), dtype), "query": Sample((384,), dtype)}
    return Graph(operands, "top_k(table @ query, k=10)", "(table @ query).topk(10)", "lax.top_k(table @ query, 10)")


def _same(operands: Mapping[str, Sample], expr: str) -> Graph:
    return Graph(operands, expr, expr, expr)


def _function(name: str, operands: Mapping[str, Sample] = _X, axis: int | None = None, jax: str = "jnp") -> Graph:
    along = "" if axis is None else f", axis={axis}"
    return Graph(
        operands, f"{name}(x{along})", f"torch.{name}(x{along.replace('axis', 'dim')})", f"{jax}.{name}(x{along})"
    )


GRAPHS = {
    "bfloat16 blend, mask and top 20": Graph(
        {"a": Sample(_VOCABULARY, "bfloat16"), "b": Sample(_VOCABULARY, "bfloat16"), "c": Sample((128_256,), "bool")},
        "top_k(where(c, 0.75 * a + 0.25 * b, -inf), k=20)",
        "torch.where(c, 0.75 * a + 0.25 * b, -torch.inf).topk(20)",
        "lax.top_k(jnp.where(c, 0.75 * a + 0.25 * b, -jnp.inf), 20)",
    ),
    "top 50": Graph(_LOGITS, "top_k(x, k=50)", "x.topk(50)", "lax.top_k(x, 50)"),
    "softmax": _function("softmax", axis=-1, jax="nn")._replace(
        numpy="(e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)"
    ),
    "log_softmax": _function("log_softmax", _LOGITS, -1, "nn"),
    "layer norm": Graph(
        {**_X, "g": Sample((1024,)), "b": Sample((1024,))},
        "(x - mean(x, axis=-1, keepdims=True)) / sqrt(var(x, axis=-1, keepdims=True) + 1e-5) * g + b",
        "F.layer_norm(x, (1024,), g, b)",
        "(x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * g + b",
        "(x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g + b",
    ),
    "GELU": Graph(_X, "0.5 * x * (1 + erf(x * 0.7071067811865476))", "F.gelu(x)", "nn.gelu(x, approximate=False)"),
    "sigmoid": _function("sigmoid", jax="nn")._replace(numpy="1 / (1 + np.exp(-x))"),
    "tanh": _function("tanh"),
    "exp": _function("exp"),
    "sum of all": _function("sum"),
    "sum of each row": _function("sum", axis=1)._replace(numpy="x.sum(1)"),
    "sum of each column": _function("sum", axis=0),
    "sum of each row of 3": _function("sum", {"x": Sample((1_400_000, 3))}, 1),
    "max of each row": Graph(_X, "max(x, axis=1)", "x.amax(1)", "x.max(1)"),
    "argmax of each row": _function("argmax", axis=1),
    "argmax over axis 0": _function("argmax", {"x": Sample((21, 512, 512))}, 0),
    "running sum of each row": Graph(_X, "cumulative_sum(x, axis=1)", "x.cumsum(1)", "x.cumsum(1)"),
    "sort of each row": Graph({"x": Sample((1024, 1024))}, "sort(x)", "x.sort().values", "jnp.sort(x)"),
    "stable argsort": Graph({"x": Sample((2**20,))}, "argsort(x)", "x.argsort(stable=True)", "jnp.argsort(x)"),
    "transpose": Graph(_X, "permute_dims(x, axes=[1, 0])", "x.T.contiguous()", "x.T"),
    "images to channels first": Graph(
        {"x": Sample((32, 224, 224, 3), "uint8"), "m": Sample((3,)), "s": Sample((3,))},
        "permute_dims((astype(x, float32) / 255 - m) / s, axes=[0, 3, 1, 2])",
        "((x.float() / 255 - m) / s).permute(0, 3, 1, 2).contiguous()",
        "((x.astype('float32') / 255 - m) / s).transpose(0, 3, 1, 2)",
    ),
    "mean of embedding bags": Graph(
        {"table": Sample((200_000, 128)), "ids": Sample((1024, 32), "int64", 200_000)},
        "mean(take(table, ids, axis=0), axis=1)",
        "F.embedding_bag(ids, table, mode='mean')",
        "table[ids].mean(1)",
    ),
    "search, float32": _search("float32"),
    "search, float16": _search("float16"),
    "matmul, float32": _same({"a": Sample((1024, 1024)), "b": Sample((1024, 1024))}, "a @ b"),
    "matmul, int32": _same({"a": Sample((512, 512), "int32"), "b": Sample((512, 512), "int32")}, "a @ b"),
    "attention": Graph(
        dict.fromkeys("qkv", Sample((12, 256, 64))),
        "softmax(q @ permute_dims(k, axes=[0, 2, 1]) * 0.125) @ v",
        "F.scaled_dot_product_attention(q[None], k[None], v[None])[0]",
        "nn.softmax(q @ k.mT * 0.125) @ v",
    ),
    "scatter_add of rows": Graph(
        {"x": Sample((10_000, 64)), "ids": Sample((65_536,), "int64", 10_000), "rows": Sample((65_536, 64))},
        "scatter_add(x, ids, rows)",
        "x.index_add(0, ids, rows)",
        "x.at[ids].add(rows)",
    ),
}
