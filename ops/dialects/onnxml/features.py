"""Preparing a model's features, which lie along the last axis."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tensorops.ops.dialects.composites import padding, with_unit_axes
from tensorops.ops.dialects.onnx.common import INT64, Count, floats, index_into, p_norm
from tensorops.ops.dialects.onnxml.common import NUMBERS, TWO_ROWS, X, dialect, rows_of, shaped
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, indices
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import ArityMismatch, DTypeMismatch, InvalidValue, ShapeMismatch

Int64: TypeAlias = Annotated[int, Field(ge=-(2**63), lt=2**63)]

_HAS_FEATURES = [rank_of("X", at_least=1)]
_ENCODED = NUMBERS | dtypes("int16")


def _by_feature(name: str, given: Value, x: Value, dtype: DType) -> Value:
    return shaped(name, given, 1 if given.size == 1 else x.shape[-1], dtype=dtype)


def _matches(x: Value, other: Value) -> Value:
    """NaN matches NaN."""
    return x.eq(other) | (x.ne(x) & other.ne(other))


@dialect.op(
    "Scaler", [X, *floats("offset", "scale")], shape=_HAS_FEATURES, example={"inputs": [TWO_ROWS, [1.0, 2.0], [0.5]]}
)
def scaler(x: Value, offset: Value, scale: Value) -> Value:
    """(X - offset) * scale, as float32. Each has one number for each feature, or one for all."""
    dtype = x.dtype if x.dtype.is_float else DType.FLOAT32
    centred = x.to(dtype) - _by_feature("offset", offset, x, dtype)
    return (centred * _by_feature("scale", scale, x, dtype)).to(DType.FLOAT32)


@dialect.op("Normalizer", [X])
def normalizer(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    """Each row over its largest element or its norm, unless that is 0, as float32."""
    rows = rows_of(x).to(DType.FLOAT32)
    if norm == "MAX":
        size = prim.reduce("maximum", rows, 1, keepdims=True)
    else:
        size = p_norm(rows, 1 if norm == "L1" else 2, lambda powers: prim.reduce("add", powers, 1, keepdims=True))
    return prim.reshape(select(size.eq(0), rows, rows / size), x.shape)


@dialect.op("Binarizer", [X])
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    """1 where X is above the threshold, and else 0."""
    return ((x if x.dtype.is_float else x.to(DType.FLOAT64)) > threshold).to(x.dtype)


@dialect.op(
    "Imputer",
    [X, *floats("imputed_value_floats", optional=True), Operand("imputed_value_int64s", INT64, optional=True)],
    shape=_HAS_FEATURES,
    example={"inputs": [TWO_ROWS, [7.0, 8.0]], "attrs": {"replaced_value_float": 2.0}},
)
def imputer(
    x: Value, reals: Value | None, integers: Value | None, *,
    replaced_value_float: float = 0.0, replaced_value_int64: Int64 = 0,
) -> Value:  # fmt: skip
    """Replace one value, which may be NaN, by each feature's imputed value."""
    imputed, other = (reals, integers) if x.dtype.is_float else (integers, reals)
    if other or not imputed:
        raise ArityMismatch("takes imputed_value_floats for floats, and imputed_value_int64s for integers")
    replaced = constant(replaced_value_float, x.dtype) if reals else constant(replaced_value_int64, DType.INT64)
    return select(_matches(x.to(replaced.dtype), replaced), _by_feature("the imputed value", imputed, x, x.dtype), x)


@dialect.op("ArrayFeatureExtractor", [X, indices("Y", INT64)], shape=_HAS_FEATURES, example={"inputs": [TWO_ROWS, [1]]})
def array_feature_extractor(x: Value, picks: Value) -> Value:
    """The features at all the positions in Y. A vector gives a matrix of one row."""
    flat = index_into("Y", prim.reshape(picks, (picks.size,)), x.shape[-1])
    return prim.gather(with_unit_axes(x, 0) if x.rank == 1 else x, flat, -1)


@dialect.op(
    "FeatureVectorizer",
    [Operand("X", NUMBERS, variadic=True)],
    example={"inputs": [TWO_ROWS, TWO_ROWS], "attrs": {"inputdimensions": [1, 2]}},
)
def feature_vectorizer(*parts: Value, inputdimensions: Annotated[list[Count], Field(fail_fast=True)]) -> Value:
    """The inputs side by side as float32, each cut or filled with zeros to its number of features."""
    if len(parts) != len(inputdimensions):
        raise ArityMismatch(f"inputdimensions needs a number for each of {len(parts)} inputs")
    columns = []
    for part, width in zip(parts, inputdimensions, strict=True):
        kept = prim.slice_axis(rows_of(part), 1, slice(width)).to(DType.FLOAT32)
        columns.append(padding.with_value(kept, 1, 0, width - kept.shape[1]))
    return prim.concat(columns, 1)


@dialect.op("OneHotEncoder", [X, Operand("cats_int64s", INT64)], example={"inputs": [[7, 5, 3], [3, 7]]})
def one_hot_encoder(x: Value, categories: Value, *, zeros: bool = True) -> Value:
    """A new last axis of float32, with a 1 at each element's category. Without `zeros`, each must have one."""
    elements = with_unit_axes(x, -1)
    is_own = elements.to(DType.INT64).eq(prim.reshape(categories, (categories.size,))) & elements.eq(elements)
    if not zeros:
        error = InvalidValue("an element of X is in none of the categories")
        is_own = prim.guard(is_own, refuse=~prim.reduce("maximum", is_own, -1), error=error)
    return is_own.to(DType.FLOAT32)


@dialect.op(
    "LabelEncoder",
    [
        *(Operand(name, _ENCODED) for name in ("X", "keys_tensor", "values_tensor")),
        Operand("default_tensor", _ENCODED, optional=True),
    ],
    aliases={f"{side}_{kind}": f"{side}_tensor" for side in ("keys", "values") for kind in ("floats", "int64s")},
    example={"inputs": [[7, 5, 3], [3, 7], [10, 20]]},
)
def label_encoder(
    x: Value,
    keys: Value,
    values: Value,
    default: Value | None,
    *,
    default_float: float = -0.0,
    default_int64: Int64 = -1,
) -> Value:
    """The value of the last key that equals each element, or else the default. NaN equals NaN."""
    if keys.dtype is not x.dtype:
        raise DTypeMismatch(f"X and the keys need the same dtype, got {x.dtype} and {keys.dtype}")
    if keys.rank != 1 or not keys.size:
        raise ShapeMismatch("the keys must be a vector that is not empty")
    if not default:
        default = (
            constant(default_float, values.dtype) if values.dtype.is_float else constant(default_int64, DType.INT64)
        )
    order = prim.argsort(keys, 0)
    nearest = prim.gather(order, prim.maximum(prim.searchsorted(prim.gather(keys, order, 0), x, "right") - 1, 0), 0)
    found = prim.gather(shaped("the values", values, keys.size, dtype=values.dtype), nearest, 0)
    return select(_matches(x, prim.gather(keys, nearest, 0)), found, shaped("the default", default, dtype=values.dtype))


@dialect.op("ZipMap", [*floats("X"), Operand("classlabels_int64s", INT64)], example={"inputs": [TWO_ROWS, [3, 7]]})
def zip_map(x: Value, labels: Value) -> Value:
    """The scores as they are, with one column for each label, in place of a map for each row."""
    if (rows := rows_of(x)).shape[1] != labels.size:
        raise ShapeMismatch(f"X needs a column for each of {labels.size} labels, got {rows.shape[1]}")
    return rows
