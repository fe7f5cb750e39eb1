"""Random numbers, under the names and the arguments of `numpy.random.Generator`. The numbers are not NumPy's."""

from tensorops.ops.dialects.composites import sampling
from tensorops.ops.dialects.numpy.promotion import dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import broadcast_shapes, one_axis, sizes_of, try_broadcast
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Checker, Operand, indices
from tensorops.ops.rules import broadcast, rank_of
from tensorops.schemas.dtypes import FLOATS, INTEGERS, NUMERIC, DType
from tensorops.schemas.errors import DTypeUnsupported, ShapeMismatch
from tensorops.schemas.inputs import Ints, listed
from tensorops.schemas.tensors import Shape, show

random = dialect.with_defaults(
    takes_checker=True, draws=True, shape=[broadcast], aliases={"shape": "size"}, evidence=sampling.EVIDENCE
)

_SIZE = "`size` is the result's shape, to which the operands broadcast. By default it is theirs."
_FLOATS = "The dtype defaults to the operands' if they are float tensors, and else to float64."
_BOUNDS = INTEGERS - {DType.UINT64}


@random.op(
    "uniform",
    [Operand("low", NUMERIC, optional=True), Operand("high", NUMERIC, optional=True)],
    notes=[_SIZE, _FLOATS],
    example={"inputs": [-1, 1], "attrs": {"size": [2, 2]}},
)
def uniform(
    checker: Checker, low: Value | None, high: Value | None, *, size: Ints | None = None, dtype: DType | None = None
) -> Value:
    """Random floats from low up to, but without, high. Those default to 0 and 1."""
    low, high = _as_floats(low, high, dtype)
    return sampling.uniform(checker.draw(), _shape(size, low.shape, high.shape), low, high)


@random.op(
    "normal",
    [Operand("loc", NUMERIC, optional=True), Operand("scale", NUMERIC, optional=True)],
    notes=[_SIZE, _FLOATS],
    example={"inputs": [10, 2], "attrs": {"size": [2, 2]}},
)
def normal(
    checker: Checker, loc: Value | None, scale: Value | None, *, size: Ints | None = None, dtype: DType | None = None
) -> Value:
    """Normally distributed floats, with the mean loc and the standard deviation scale. Those default to 0 and 1."""
    loc, scale = _as_floats(loc, scale, dtype)
    return sampling.normal(checker.draw(), _shape(size, loc.shape, scale.shape), loc, scale)


@random.op(
    "integers",
    [indices("low", _BOUNDS), indices("high", _BOUNDS, optional=True)],
    notes=[_SIZE],
    example={"inputs": [1, 7], "attrs": {"size": [2, 2]}},
)
def integers(
    checker: Checker, low: Value, high: Value | None, *, size: Ints | None = None, dtype: DType = DType.INT64
) -> Value:
    """Random integers from low up to, but without, high. With only one of the two, from 0 up to it."""
    if not dtype.is_integer:
        raise DTypeUnsupported(f"dtype must be an integer dtype, got {dtype}")
    low, high = (each.to(DType.INT64) for each in ((low, high) if high else (constant(0, DType.INT64), low)))
    return sampling.integers(checker.draw(), _shape(size, low.shape, high.shape), low, high, dtype)


@random.op("bernoulli", [Operand("p", NUMERIC)], notes=[_SIZE], example={"inputs": [[0.1, 0.5, 0.9]]})
def bernoulli(checker: Checker, p: Value, *, size: Ints | None = None) -> Value:
    """Random bools, each true with probability p."""
    return sampling.bernoulli(checker.draw(), _shape(size, p.shape), p)


@random.op(
    "categorical",
    [Operand("logits", NUMERIC)],
    shape=[rank_of("logits", at_least=1)],
    notes=["`size` is the result's shape, to which the other axes of logits broadcast. By default it is theirs."],
    example={"inputs": [[0.0, 1.0, 2.0]], "attrs": {"size": [8]}},
)
def categorical(checker: Checker, logits: Value, *, size: Ints | None = None, axis: int = -1) -> Value:
    """Random positions along an axis, with the probabilities softmax(logits). A logit of -inf is never chosen."""
    axis = one_axis(axis, logits.rank)
    rows = prim.transpose(logits, [*(other for other in range(logits.rank) if other != axis), axis])
    return sampling.categorical(checker.draw(), _shape(size, rows.shape[:-1]), rows.to(_float_for(rows)))


def _float_for(x: Value | None) -> DType:
    return x.dtype if x and x.dtype.is_float else DType.FLOAT64


def _as_floats(first: Value | None, second: Value | None, dtype: DType | None) -> tuple[Value, Value]:
    """Two parameters that default to 0 and 1."""
    if (dtype := dtype or _float_for(first or second)) not in FLOATS:
        raise DTypeUnsupported(f"dtype must be a float dtype, got {dtype}")
    return (first or constant(0, dtype)).to(dtype), (second or constant(1, dtype)).to(dtype)


def _shape(size: Ints | None, *parameters: Shape) -> Shape:
    own = broadcast_shapes(*parameters)
    shape = own if size is None else sizes_of(listed(size))
    if try_broadcast(own, shape) != shape:
        raise ShapeMismatch(f"the distributions have shape {show(own)}, which does not broadcast to size {show(shape)}")
    return shape
