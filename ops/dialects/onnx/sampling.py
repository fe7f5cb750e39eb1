"""Random numbers. The standard fixes only their distributions, so they are not those of any other runtime."""

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import sampling
from tensorops.ops.dialects.onnx.common import INDEX, DataType, dialect, floats, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import sizes_of
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Checker, Operand, known
from tensorops.ops.rules import one_element, rank_of
from tensorops.schemas.dtypes import BOOL, FLOATS, Array, DType, DTypes, in_order
from tensorops.schemas.errors import DTypeUnsupported, InvalidValue
from tensorops.schemas.inputs import Int64, Ints, Size, listed
from tensorops.schemas.messages import listing

_NOTES = ["The attr `seed` fixes this node's numbers in a call that gives no seed."]

random = dialect.with_defaults(takes_checker=True, draws=True, notes=_NOTES, evidence=sampling.EVIDENCE)


@random.op("RandomUniform", [], example={"attrs": {"shape": [2, 2]}})
def random_uniform(
    checker: Checker,
    *,
    shape: Ints,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DataType = DType.FLOAT32,
    seed: float | None = None,
) -> Value:
    """Random floats from low up to, but without, high."""
    bounds = (constant(each, _one_of(FLOATS, dtype)) for each in (low, high))
    return sampling.uniform(checker.draw().or_seeded(seed), sizes_of(listed(shape)), *bounds)


@random.op("RandomUniformLike", [Operand("input")])
def random_uniform_like(
    checker: Checker,
    x: Value,
    *,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DataType | None = None,
    seed: float | None = None,
) -> Value:
    """RandomUniform, in the shape of input, and by default in its dtype."""
    return random_uniform(checker, shape=list(x.shape), low=low, high=high, dtype=dtype or x.dtype, seed=seed)


@random.op("RandomNormal", [], example={"attrs": {"shape": [2, 2]}})
def random_normal(
    checker: Checker,
    *,
    shape: Ints,
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: DataType = DType.FLOAT32,
    seed: float | None = None,
) -> Value:
    """Normally distributed floats. scale is their standard deviation."""
    moments = (constant(each, _one_of(FLOATS, dtype)) for each in (mean, scale))
    return sampling.normal(checker.draw().or_seeded(seed), sizes_of(listed(shape)), *moments)


@random.op("RandomNormalLike", [Operand("input")])
def random_normal_like(
    checker: Checker,
    x: Value,
    *,
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: DataType | None = None,
    seed: float | None = None,
) -> Value:
    """RandomNormal, in the shape of input, and by default in its dtype."""
    return random_normal(checker, shape=list(x.shape), mean=mean, scale=scale, dtype=dtype or x.dtype, seed=seed)


@random.op("Bernoulli", floats("input"), example={"inputs": [[0.1, 0.5, 0.9]]})
def bernoulli(checker: Checker, p: Value, *, dtype: DataType | None = None, seed: float | None = None) -> Value:
    """1 with the probability that input gives, and else 0."""
    return sampling.bernoulli(checker.draw().or_seeded(seed), p.shape, p).to(dtype or p.dtype)


@random.op("Multinomial", floats("input"), shape=[rank_of("input", exactly=2)])
def multinomial(
    checker: Checker, logits: Value, *, sample_size: Size = 1, dtype: DataType = DType.INT32, seed: float | None = None
) -> Value:
    """For each row of logits, sample_size random columns, with the probabilities of its softmax."""
    draw, rows = checker.draw().or_seeded(seed), composites.with_unit_axes(logits, 1)
    return sampling.categorical(draw, (logits.shape[0], sample_size), rows).to(_one_of(INDEX, dtype))


@within_rounding.op(
    "Dropout",
    [Operand("data", FLOATS), known("ratio", FLOATS, optional=True), known("training_mode", BOOL, optional=True)],
    shape=[one_element("ratio", "training_mode")],
    optional_outputs=["mask"],
    takes_checker=True,
    draws="training_mode",
    notes=_NOTES,
)
def dropout(
    checker: Checker, data: Value, ratio: Array | None, is_training: Array | None, *, seed: Int64 | None = None
) -> list[Value]:
    """data, unchanged. In training, each element is 0 with probability ratio, and else divided by 1 - ratio."""
    dropped = 0.5 if ratio is None else float(ratio.item())
    if is_training is None or not is_training.item() or not dropped:
        return [data, composites.filled(constant(True, DType.BOOL), data.shape)]
    if not 0 < dropped < 1:
        raise InvalidValue("ratio must be at least 0, and less than 1")
    mask = sampling.bernoulli(checker.draw().or_seeded(seed), data.shape, constant(1 - dropped, DType.FLOAT64))
    wide = prim.widened(data)
    return [(wide * mask.to(wide.dtype) * (1 / (1 - dropped))).to(data.dtype), mask]


def _one_of(allowed: DTypes, dtype: DType) -> DType:
    if dtype not in allowed:
        raise DTypeUnsupported(f"the result must be {listing(in_order(allowed), 'or')}, got {dtype}; set dtype")
    return dtype
