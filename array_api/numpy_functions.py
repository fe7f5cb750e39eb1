"""Which op each of NumPy's own functions is, so that `np.exp(x)` and `np.sum(x, 0)` stay in the graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tensorops.array_api.graph import Node, apply, apply_for_all, node_of
from tensorops.ops import catalogue

_OPS = [name.removeprefix("numpy.") for name in catalogue.OPS if name.startswith("numpy.")]
_UFUNCS = {ufunc: name for name in _OPS if isinstance(ufunc := getattr(np, name, None), np.ufunc)}


def graph_for(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Node | Sequence[Node] | None:
    """The nodes for a call of a NumPy function, or `None` if no op does the same with these arguments."""
    if function in _UFUNCS:
        return None if keywords else apply(_UFUNCS[function], *map(_operand, arguments))
    if (build := FUNCTIONS.get(function)) is None:
        return None
    try:
        _signature(build).bind(*arguments, **keywords)
    except TypeError:
        return None
    return build(*arguments, **keywords)  # type: ignore[no-any-return]


_signature = cache(inspect.signature)


def _operand(given: Any) -> Any:
    return node_of(given) if given is None else given


def _rank(x: Any) -> int:
    return len(node_of(x).form.shape)


def _flat(x: Any) -> Node:
    return apply("reshape", x, shape=-1)


def _reduction(op: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return apply(op, a, axis=axis, keepdims=keepdims)


def _total(op: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    return apply(op, a, axis=axis, dtype=dtype, keepdims=keepdims)


def _spread(op: str, a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    return apply(op, a, axis=axis, correction=ddof, keepdims=keepdims)


def _running(op: str, a: Any, axis: int | None = None, dtype: Any = None) -> Node:
    return apply(op, _flat(a) if axis is None else a, axis=axis, dtype=dtype)


def _sorted(op: str, a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Node:
    return apply(op, _flat(a)) if axis is None else apply(op, a, axis=axis)


def _like(op: str, a: Any, dtype: Any = None) -> Node:
    return apply(op, a, dtype=dtype)


def _dot(a: Any, b: Any) -> Node:
    if not _rank(a) or not _rank(b):
        return apply("multiply", node_of(a), node_of(b))
    return apply("tensordot", a, b, axes=[-1, -min(_rank(b), 2)])


def _swapaxes(a: Any, axis1: int, axis2: int) -> Node:
    axes = list(range(_rank(a)))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return apply("permute_dims", a, axes=axes)


def _where(condition: Any, x: Any = None, y: Any = None, /) -> Node | list[Node]:
    return apply_for_all("nonzero", condition) if x is None and y is None else apply("where", condition, x, y)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    return apply("clip", a, min if a_min is None else a_min, max if a_max is None else a_max)


def _einsum(subscripts: Any, /, *operands: Any, optimize: Any = False) -> Node | None:
    return apply("einsum", *operands, subscripts=subscripts) if isinstance(subscripts, str) else None


def _of_one_kind(build: Callable[..., Node], names: str) -> dict[Any, Callable[..., Any]]:
    return {getattr(np, name): partial(build, name) for name in names.split()}


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **_of_one_kind(_reduction, "all any argmax argmin count_nonzero max mean median min nanmax nanmean nanmin"),
    **_of_one_kind(_total, "nansum prod sum"),
    **_of_one_kind(_spread, "nanstd nanvar std var"),
    **_of_one_kind(_sorted, "argsort sort"),
    **_of_one_kind(_like, "empty_like ones_like zeros_like"),
    **_of_one_kind(lambda op, a: apply(op, a), "argwhere matrix_transpose real round unique_values"),
    **_of_one_kind(lambda op, m, k=0: apply(op, m, k=k), "tril triu"),
    **_of_one_kind(lambda op, a, axis=None: apply(op, a, axis=axis), "flip squeeze"),
    np.amax: partial(_reduction, "max"),
    np.amin: partial(_reduction, "min"),
    np.astype: lambda x, dtype, /, *, copy=True: apply("astype", x, dtype=dtype),
    np.broadcast_arrays: lambda *args: apply_for_all("broadcast_arrays", *args),
    np.broadcast_to: lambda array, shape: apply("broadcast_to", array, shape=shape),
    np.clip: _clip,
    np.concatenate: lambda arrays, /, axis=0: apply("concat", *arrays, axis=axis),
    np.copy: lambda a: node_of(a),
    np.cumprod: partial(_running, "cumulative_prod"),
    np.cumsum: partial(_running, "cumulative_sum"),
    np.diff: lambda a, n=1, axis=-1: apply("diff", a, n=n, axis=axis),
    np.dot: _dot,
    np.einsum: _einsum,
    np.expand_dims: lambda a, axis: apply("expand_dims", a, axis=axis),
    np.full_like: lambda a, fill_value, dtype=None: apply("setitem", _like("zeros_like", a, dtype), fill_value),
    np.isin: lambda element, test_elements, *, invert=False: apply("isin", element, test_elements, invert=invert),
    np.moveaxis: lambda a, source, destination: apply("moveaxis", a, source=source, destination=destination),
    np.nonzero: lambda a: apply_for_all("nonzero", a),
    np.outer: lambda a, b: apply("multiply", apply("reshape", a, shape=[-1, 1]), _flat(b)),
    np.ravel: lambda a: _flat(a),
    np.repeat: lambda a, repeats, axis=None: apply("repeat", a, repeats, axis=axis),
    np.reshape: lambda a, /, shape: apply("reshape", a, shape=shape),
    np.roll: lambda a, shift, axis=None: apply("roll", a, shift=shift, axis=axis),
    np.searchsorted: lambda a, v, side="left", sorter=None: apply("searchsorted", a, v, sorter, side=side),
    np.stack: lambda arrays, axis=0: apply("stack", *arrays, axis=axis),
    np.swapaxes: _swapaxes,
    np.take: lambda a, indices, axis=None: apply("take", a, indices, axis=axis),
    np.take_along_axis: lambda arr, indices, axis=-1: (
        apply("take", arr, indices) if axis is None else apply("take_along_axis", arr, indices, axis=axis)
    ),
    np.tensordot: lambda a, b, axes=2: apply("tensordot", a, b, axes=axes),
    np.tile: lambda A, reps: apply("tile", A, repetitions=reps),
    np.transpose: lambda a, axes=None: apply("permute_dims", a, axes=axes),
    np.where: _where,
}
