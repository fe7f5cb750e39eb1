"""Which op each of NumPy's own functions is, so that `np.exp(x)` and `np.sum(x, 0)` stay in the graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tensorops.array_api.graph import Node, apply, apply_for_all, node_of
from tensorops.array_api.layouts import UFUNCS
from tensorops.array_api.memory import Memory, SharedMemory
from tensorops.array_api.views import Viewable


def graph_for(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The nodes or the views for a call of a NumPy function, or `None` if no op does the same with these arguments."""
    if function in UFUNCS:
        return None if keywords else apply(UFUNCS[function], *map(_operand, arguments))
    if (build := FUNCTIONS.get(function)) is None:
        return None
    try:
        _signature(build).bind(*arguments, **keywords)
    except TypeError:
        return None
    return build(*arguments, **keywords)


_signature = cache(inspect.signature)


def _operand(given: Any) -> Any:
    return node_of(given) if given is None else given


def _on_arrays(op: str, *operands: Any, **attrs: Any) -> Node:
    """For a function in which NumPy takes a Python number as an int64 or a float64, and not as weak."""
    return apply(op, *map(node_of, operands), **attrs)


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
        return _on_arrays("multiply", a, b)
    if _rank(a) == _rank(b) == 1:
        return apply("matmul", a, b)
    return apply("tensordot", a, b, axes=[-1, -min(_rank(b), 2)])


def _swapaxes(a: Viewable, axis1: int, axis2: int) -> Viewable:
    axes = list(range(_rank(a)))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return a._viewed("permute_dims", axes=axes)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(x._viewed("moveaxis", source=axis, destination=0))


def broadcast_arrays(kind: type[Viewable], *given: Any) -> tuple[Any, ...]:
    arrays = [each if isinstance(each, Viewable) else kind(node_of(each)) for each in given]
    return tuple(array._broadcast_with(*arrays[:place], *arrays[place + 1 :]) for place, array in enumerate(arrays))


def _array_type(given: Sequence[Any]) -> type[Viewable]:
    return next(type(each) for each in given if isinstance(each, Viewable))


def _may_share_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    """As in NumPy, it may be true of parts that do not overlap."""
    memories = [x._memory if isinstance(x, Viewable) else x for x in (a, b)]
    first, second = (each.values if isinstance(each, SharedMemory) else each for each in memories)
    if isinstance(first, Memory) or isinstance(second, Memory):
        return isinstance(first, Memory) and isinstance(second, Memory) and first.may_overlap(second)
    return np.may_share_memory(first, second)


def _refuse_addresses(*_: Any, **__: Any) -> None:
    raise TypeError("a lazy array has no addresses to compare; use np.may_share_memory")


def _where(condition: Any, /, *choices: Any) -> Node | tuple[Node, ...]:
    if not choices:
        return tuple(apply_for_all("nonzero", condition))
    return apply("where", condition, *map(_operand, choices))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node | None:
    if min is None and max is None:
        return apply("clip", a, a_min, a_max)
    return apply("clip", a, min, max) if a_min is None and a_max is None else None


def einsum(subscripts: Any, /, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        return None
    node, (x, *others) = _on_arrays("einsum", *operands, subscripts=subscripts), operands
    if others or not isinstance(x, Viewable) or not node.form.shape:
        return node
    given, arrow, wanted = subscripts.partition("->")
    letters = [letter for letter in given if letter.isalpha()]
    is_summing = not set(letters) <= set(wanted) if arrow else len(set(letters)) < len(letters)
    if is_summing:
        return node
    shared, node.strides = x._shared_values, None
    return x._maybe_viewed_by(type(x)(node)) if shared is None else x.sharing(np.einsum(subscripts, shared))


def _of_one_kind(build: Callable[..., Any], names: str) -> dict[Any, Callable[..., Any]]:
    return {getattr(np, name): partial(build, name) for name in names.split()}


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **_of_one_kind(_reduction, "all any argmax argmin count_nonzero max mean median min nanmax nanmean nanmin"),
    **_of_one_kind(_total, "nansum prod sum"),
    **_of_one_kind(_spread, "nanstd nanvar std var"),
    **_of_one_kind(_sorted, "argsort sort"),
    **_of_one_kind(_like, "empty_like ones_like zeros_like"),
    **_of_one_kind(lambda op, a: apply(op, a), "argwhere round unique_values"),
    **_of_one_kind(lambda op, m, k=0: apply(op, m, k=k), "tril triu"),
    **_of_one_kind(lambda op, a, axis=None: a._viewed(op, axis=axis), "flip squeeze"),
    # NumPy's own code for these only takes views of its operand.
    **{each: inspect.unwrap(each) for each in (np.array_split, np.dsplit, np.hsplit, np.split, np.vsplit)},
    # And for these it only reads the shape or the dtype.
    **{each: inspect.unwrap(each) for each in (np.iscomplexobj, np.isrealobj, np.ndim, np.shape, np.size)},
    np.amax: partial(_reduction, "max"),
    np.amin: partial(_reduction, "min"),
    np.astype: lambda x, dtype, /, *, copy=True: x.astype(dtype, copy=copy),
    np.broadcast_arrays: lambda *args: broadcast_arrays(_array_type(args), *args),
    np.broadcast_to: lambda array, shape: array._viewed("broadcast_to", shape=shape),
    np.clip: _clip,
    np.concatenate: lambda arrays, /, axis=0: _on_arrays("concat", *arrays, axis=axis),
    np.copy: lambda a: a._copied(),
    np.cumprod: partial(_running, "cumulative_prod"),
    np.cumsum: partial(_running, "cumulative_sum"),
    np.diff: lambda a, n=1, axis=-1: apply("diff", a, n=n, axis=axis) if n else a,
    np.dot: _dot,
    np.einsum: einsum,
    np.expand_dims: lambda a, axis: a._viewed("expand_dims", axis=axis),
    np.full_like: lambda a, fill_value, dtype=None: apply("setitem", _like("zeros_like", a, dtype), fill_value),
    np.isin: lambda element, test_elements, *, invert=False: _on_arrays("isin", element, test_elements, invert=invert),
    np.matrix_transpose: lambda x, /: x.mT,
    np.may_share_memory: _may_share_memory,
    np.moveaxis: lambda a, source, destination: a._viewed("moveaxis", source=source, destination=destination),
    np.nonzero: lambda a: _where(a),
    np.outer: lambda a, b: apply("multiply", apply("reshape", a, shape=[-1, 1]), _flat(b)),
    np.ravel: lambda a, order="C": a.ravel(order),
    np.real: lambda val: val,
    np.repeat: lambda a, repeats, axis=None: apply("repeat", a, repeats, axis=axis),
    np.reshape: lambda a, /, shape, order="C", *, copy=None: a._reshaped(shape, order, copy),
    np.result_type: lambda *given: np.result_type(*(x._dtype.numpy if isinstance(x, Viewable) else x for x in given)),
    np.roll: lambda a, shift, axis=None: apply("roll", a, shift=shift, axis=axis),
    np.searchsorted: lambda a, v, side="left", sorter=None: apply("searchsorted", a, v, sorter, side=side),
    np.shares_memory: _refuse_addresses,
    np.stack: lambda arrays, axis=0: _on_arrays("stack", *arrays, axis=axis),
    np.swapaxes: _swapaxes,
    np.take: lambda a, indices, axis=None: apply("take", a, indices, axis=axis),
    np.take_along_axis: lambda arr, indices, axis=-1: (
        apply("take", arr, indices) if axis is None else apply("take_along_axis", arr, indices, axis=axis)
    ),
    np.tensordot: lambda a, b, axes=2: _on_arrays("tensordot", a, b, axes=axes),
    np.tile: lambda A, reps: apply("tile", A, repetitions=reps),
    np.transpose: lambda a, axes=None: a._viewed("permute_dims", axes=axes),
    np.unstack: unstack,
    np.where: _where,
}
