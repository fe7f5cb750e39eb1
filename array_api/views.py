"""The part of an array that says what it shares with others. It shares what a NumPy array would."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from tensorops.array_api.graph import Lazy, Node, Step, apply, apply_for_all, node_of
from tensorops.array_api.layouts import ROW_MAJOR, Strides, is_vector, result_strides, strides_of, view_strides
from tensorops.array_api.memory import Memory, Pick, SharedMemory, View
from tensorops.array_api.running import compute
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.tensors import UNKNOWN, Tensor

_GIVING_ARRAYS = {"broadcast_to", "expand_dims", "isin", "meshgrid", "roll", "setitem", "tensordot", "tile", "where"}
_GIVING_ARRAYS |= {f"{name}{like}" for name in ("empty", "ones", "zeros") for like in ("", "_like")}
"""At rank 0, NumPy gives an array for these ops, and a scalar for any other."""


def _numpy_getitem(x: Values, key: list[Any]) -> Values:
    return x[tuple(... if part == "..." else slice(*part) if type(part) is list else part for part in key)]


def _reshaped_as(old: Node, new: Node, **_: Any) -> Node:
    if old.form.shape.count(UNKNOWN) > 1:
        return apply(
            "setitem", old, apply("reshape", new, shape=-1), apply("ones_like", old, dtype="bool"), key=["tensor"]
        )
    return apply("reshape", new, shape=old.form.shape)  # A size that is not known is -1 there too.


def _permuted_back(old: Node, new: Node, axes: Any) -> Node:
    return apply("permute_dims", new, axes=None if axes is None else np.argsort(np.ravel(axes) % len(old.form.shape)))


def _unsqueezed(old: Node, new: Node, axis: Any) -> Node:
    return _reshaped_as(old, new) if axis is None else apply("expand_dims", new, axis=axis)


def _with_tuple(function: Callable[..., Values]) -> Callable[..., Values]:
    return lambda x, axis: function(x, tuple(axis) if type(axis) is list else axis)


_VIEWS: dict[str, tuple[Callable[..., Values], Callable[..., Node] | None]] = {
    "broadcast_to": (np.broadcast_to, None),
    "expand_dims": (np.expand_dims, lambda old, new, axis: apply("squeeze", new, axis=axis)),
    "flip": (np.flip, lambda old, new, axis: apply("flip", new, axis=axis)),
    "getitem": (_numpy_getitem, partial(apply, "setitem")),
    "matrix_transpose": (np.matrix_transpose, lambda old, new: apply("matrix_transpose", new)),
    "moveaxis": (
        np.moveaxis,
        lambda old, new, source, destination: apply("moveaxis", new, source=destination, destination=source),
    ),
    "permute_dims": (np.transpose, _permuted_back),
    "reshape": (lambda x, shape: np.reshape(x, shape, copy=False), _reshaped_as),
    "squeeze": (_with_tuple(np.squeeze), _unsqueezed),
}
"""For each op that gives a view: NumPy's function, and how a write goes back to the operand."""


class Viewable(Lazy):
    __slots__ = ("_dtype", "_is_scalar", "_memory", "_pick", "_shape", "_view")

    def __init__(self, node: Node, *, is_scalar: bool | None = None) -> None:
        """An array with memory of its own. A scalar is one of rank 0 that never changes."""
        self._dtype, self._shape = node.form.dtype, node.form.shape
        if is_scalar is None:
            is_scalar = not self._shape and type(node.source) is Step and node.source.op not in _GIVING_ARRAYS
        self._is_scalar = is_scalar
        self._memory = Memory(node)
        self._view: View | None = None
        self._pick: Pick | None = None

    @classmethod
    def over(cls, memory: Memory, like: Node, view: View | None = None) -> Self:
        """An array on existing memory, with the dtype and shape of a node."""
        made = cls.__new__(cls)
        made._dtype, made._shape, made._is_scalar = like.form.dtype, like.form.shape, False
        made._memory, made._view, made._pick = memory, view, None
        return made

    @classmethod
    def sharing(cls, values: Values) -> Self:
        return cls.over(SharedMemory(values), Node(Tensor.of(values)))

    @property
    def _node(self) -> Node:
        return self._memory.read(self._view)

    @property
    def _shared_values(self) -> Values | None:
        """The NumPy array that this one is, if any."""
        return self._memory.values if type(self._memory) is SharedMemory and not self._view else None

    def _assign(self, node: Node) -> None:
        if self._is_scalar:
            raise TypeError("a scalar cannot be changed, as in NumPy; xp.asarray makes an array of rank 0 from it")
        self._memory.write(self._view, node)

    def _copied(self, *, keeps_order: bool = True, is_scalar: bool = False) -> Self:
        node = self._node
        if node.strides != ROW_MAJOR:
            strides = result_strides("asarray", {}, [(self._shape, node.strides)], self._shape)
            node = apply("asarray", node)
            node.strides = strides if keeps_order else ROW_MAJOR
        return type(self)(node, is_scalar=is_scalar)

    def _viewed(self, op: str, **given: Any) -> Self:
        """The result of an op in `_VIEWS`."""
        base = self._node
        node = apply(op, base, **given)
        attrs = node.source.attrs  # type: ignore[union-attr]
        has_ellipsis = op == "getitem" and "..." in attrs["key"]
        if not node.form.shape and op in ("getitem", "flip"):
            if not has_ellipsis or self._is_scalar:
                return type(self)(node, is_scalar=not has_ellipsis)
        elif self._is_scalar and op != "broadcast_to":
            return type(self)(node)
        in_numpy, merge = _VIEWS[op]
        if (values := self._shared_values) is not None:
            return self.sharing(in_numpy(values, **attrs))
        if base.strides == ROW_MAJOR and op in ("expand_dims", "reshape", "squeeze"):
            strides = ROW_MAJOR
        else:
            strides = view_strides(base.form.shape, base.strides, partial(in_numpy, **attrs))
        return self._through(partial(apply, op, **attrs), merge and partial(merge, **attrs), strides, node)

    def _viewed_at(self, key: list[Any], scalars: list[Node], like: Node) -> Self:
        """Indexed by lazy scalars, such as those from `argmax`, which NumPy takes for integers."""
        is_shared = self._shared_values is not None
        positions = iter([int(each) for each in compute(*scalars)] if is_shared else [0] * len(scalars))
        basic = [next(positions) if part == "tensor" else part for part in key]
        if is_shared:
            return self._viewed("getitem", key=basic)
        base = self._node
        strides = view_strides(base.form.shape, base.strides, partial(_numpy_getitem, key=basic))
        return self._through(
            lambda old: apply("index", old, *scalars, key=key),
            lambda old, new: apply("setitem", old, new, *scalars, key=key),
            strides,
            like,
        )

    def _through(
        self, derive: Callable[[Node], Node], merge: Callable[[Node, Node], Node] | None, strides: Strides, like: Node
    ) -> Self:
        return self.over(self._memory, like, View(self._view, derive, merge, strides))

    def _reshaped(self, shape: Any, order: str | None = "C", copy: bool | None = None, *, ravels: bool = False) -> Self:
        """A view where NumPy's `reshape` or `ravel` gives one, and else a copy."""
        base = self._node
        node = apply("reshape", base, shape=shape)
        if order not in ("C", None) and (order not in ("A", "K") or base.strides != ROW_MAJOR):
            turned = self._viewed("permute_dims", axes=None)
            if order != "F" and (order not in ("A", "K") or turned._node.strides != ROW_MAJOR):
                raise ValueError(f"order {order!r} is not defined for this array; use 'C' or 'F'")
            flipped = turned._reshaped(np.ravel(shape)[::-1].tolist(), "C", copy, ravels=ravels)
            return flipped._viewed("permute_dims", axes=None)
        is_known = base.strides is not None and UNKNOWN not in base.form.shape
        if not copy and (base.strides == ROW_MAJOR or (not ravels and _can_reshape(base, node, is_known))):
            return self._viewed("reshape", shape=shape)
        if copy is False:
            raise ValueError("this reshape may need a copy, but copy is False")
        node.strides = ROW_MAJOR if copy or is_known or ravels else None
        made = type(self)(node, is_scalar=False)
        return made if copy or is_known else self._maybe_viewed_by(made)

    def _maybe_viewed_by(self, other: Self) -> Self:
        self._memory.may_alias(other._memory)
        return other

    def _broadcast_with(self, *others: Any) -> Self:
        nodes = [node_of(other) for other in others]
        node = apply_for_all("broadcast_arrays", self, *nodes)[0]
        if UNKNOWN in node.form.shape:
            return self._through(lambda base: apply_for_all("broadcast_arrays", base, *nodes)[0], None, None, node)
        if node.form.shape == self._shape:
            return self._copied() if self._is_scalar else self
        return self._viewed("broadcast_to", shape=node.form.shape)

    def _viewed_as(self, view: Values, values: Values) -> Self:
        """The view of this array that `view` is of its row-major `values`."""
        start = (view.ctypes.data - values.ctypes.data) // values.itemsize
        places = apply("full", shape=[1] * view.ndim, fill_value=start)
        for axis, (size, step) in enumerate(zip(view.shape, view.strides, strict=True)):
            along = apply("reshape", apply("arange", start=size), shape=[size, *[1] * (view.ndim - axis - 1)])
            places = apply("add", places, apply("multiply", along, step // values.itemsize))

        def derive(base: Node) -> Node:
            return apply("take", apply("reshape", base, shape=values.shape), places)

        def merge(old: Node, new: Node) -> Node:
            flat = [apply("reshape", each, shape=-1) for each in (places, new)]
            return apply("put_along_axis", old, *flat, axis=None)

        base = self._node
        strides = strides_of(view) if base.strides == ROW_MAJOR else None
        return self._through(derive, merge if view.flags.writeable else None, strides, derive(base))


def _can_reshape(base: Node, reshaped: Node, is_known: bool) -> bool:
    if not is_known:
        return is_vector(base.form.shape)
    try:
        view_strides(base.form.shape, base.strides, lambda x: np.reshape(x, reshaped.form.shape, copy=False))
    except ValueError:
        return False
    return True
