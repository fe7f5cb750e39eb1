"""The array object."""

import importlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType, ModuleType
from typing import Any, SupportsIndex, TypeAlias, Union

import numpy as np
from numpy.typing import DTypeLike

from tensorops.array_api import subscripts
from tensorops.array_api.graph import Lazy, Node, Resident, apply, node_of
from tensorops.array_api.numpy_functions import FUNCTIONS, graph_for
from tensorops.array_api.refusals import catchable
from tensorops.array_api.running import compute
from tensorops.ops.dialects.numpy.promotion import fits_in_place
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.errors import DTypeMismatch, RankMismatch, ShapeMismatch
from tensorops.schemas.tensors import UNKNOWN, show

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

Dtype: TypeAlias = np.dtype[Any]
Axes: TypeAlias = int | Sequence[int] | None
Shape: TypeAlias = int | Sequence[int | None]
"""It may be an array's own `shape`, unless that holds `None`."""
Operand: TypeAlias = Union["Array", Values, np.generic, bool, int, float]
_Subscript: TypeAlias = "SupportsIndex | slice | EllipsisType | Array | Values | Sequence[int] | None"
Key: TypeAlias = "_Subscript | tuple[_Subscript, ...]"

_OPERANDS = (Lazy, int, float, complex, np.ndarray, np.generic, list, tuple, type(None))
_CPU = 1  # DLPack's kDLCPU


def _binary(op: str, *, reflected: bool = False) -> Callable[["Array", Operand], "Array"]:
    def method(self: "Array", other: Operand, /) -> "Array":
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        given = node_of(other) if other is None else other
        return Array(apply(op, given, self) if reflected else apply(op, self, given))

    return method


def _in_place(op: str) -> Callable[["Array", Operand], "Array"]:
    def method(self: "Array", other: Operand, /) -> "Array":
        result, own = apply(op, self, node_of(other) if other is None else other), self._node.form
        if not fits_in_place(result.form.dtype, own.dtype):
            detail = f"{op} gives {result.form.dtype}, which cannot go into an array of {own.dtype}; cast that first"
            raise catchable(DTypeMismatch(detail))
        is_alike = result.form[:2] == own[:2] and UNKNOWN not in own.shape
        if len(result.form.shape) != len(own.shape):
            detail = f"{op} gives shape {show(result.form.shape)}, which cannot go into {show(own.shape)}"
            raise catchable(ShapeMismatch(detail))
        self._node = result if is_alike else apply("setitem", self, result)
        return self

    return method


class Array(Lazy):
    """A lazy array. Its dtype and shape are known, and `np.asarray`, `float` or `compute` gives its values.

    No array is a view of another. An assignment changes this object alone, and never a resident tensor.
    """

    __slots__ = ()

    @property
    def dtype(self) -> Dtype:
        return self._node.form.dtype.numpy

    @property
    def device(self) -> str:
        return self._node.form.placement.device or "cpu"

    @property
    def ndim(self) -> int:
        return len(self._node.form.shape)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A size that depends on data is computed if that can be done in process. Otherwise it is `None`."""
        node = self._node
        if UNKNOWN in node.form.shape and node.service is None and not node.is_traced:
            node.form = node.form._replace(shape=self._values().shape)
        return tuple(None if size == UNKNOWN else size for size in node.form.shape)

    @property
    def size(self) -> int | None:
        return None if None in self.shape else math.prod(self._node.form.shape)

    @property
    def T(self) -> "Array":
        """With its axes reversed."""
        return Array(apply("permute_dims", self))

    @property
    def mT(self) -> "Array":
        """With its last two axes swapped."""
        return Array(apply("matrix_transpose", self))

    def to_device(self, device: str, /, *, stream: None = None) -> "Array":
        """The array on a device such as `"cuda:0"`, of the machine that computes it."""
        if stream is not None:
            raise ValueError("there are no streams; leave stream out")
        return Array(self._node if device == self.device else apply("to_device", self, device=device))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *VERSIONS):
            raise ValueError(f"api_version must be one of {', '.join(VERSIONS)}, got {api_version!r}")
        return importlib.import_module("tensorops.array_api")

    def __repr__(self) -> str:
        form, source = self._node.form, self._node.source
        if source is None:
            return f"Array({np.array2string(form.values, separator=', ', prefix='Array(')}, dtype={form.dtype})"
        what = f"resident {source.name!r}" if isinstance(source, Resident) else "lazy"
        return f"Array(<{what}>, shape={show(form.shape)}, dtype={form.dtype})"

    def __deepcopy__(self, memo: object) -> "Array":
        return self.copy()

    # Indexing

    def __getitem__(self, key: Key, /) -> "Array":
        return Array(subscripts.read(self._node, key))

    def __setitem__(self, key: Key, value: Operand | Sequence[Any], /) -> None:
        self._node = subscripts.assigned(self._node, key, value)

    def __len__(self) -> int:
        """The size of the first axis, which is computed if it has to be."""
        if not self.ndim:
            raise TypeError("an array of rank 0 has no length")
        size = self._node.form.shape[0]
        if size != UNKNOWN:
            return size
        ones = apply("ones_like", apply("any", self, axis=list(range(1, self.ndim))))
        return int(Array(apply("sum", ones)))

    def __iter__(self) -> Iterator["Array"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Operand, /) -> bool:
        return bool((self == value).any())

    # Computing. Each of these is one call.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        return np.asarray(self._values(), dtype)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return self._values().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or not self._node.form.dtype.is_integer:
            raise TypeError(f"only an integer array of rank 0 can be an index, got {self!r}")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def item(self) -> Any:
        """The one element, as a Python number."""
        if any(size not in (1, UNKNOWN) for size in self._node.form.shape):
            shape = show(self._node.form.shape)
            remedy = "reduce it with xp.any or xp.all, or choose by element with xp.where"
            raise catchable(RankMismatch(f"an array of shape {shape} is not one value; {remedy}"))
        return self._values().item()

    def tolist(self) -> Any:
        return self._values().tolist()

    def _values(self) -> Values:
        return compute(self)[0]

    # NumPy's functions. One that no op matches gets the computed values, and gives what NumPy does.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **keywords: Any) -> Any:
        targets = inputs[:1] if method == "at" else keywords.get("out", ())
        if any(isinstance(target, Array) for target in targets):
            raise TypeError(f"np.{ufunc.__name__} cannot write into a lazy array; assign to it, as in x[...] = y")
        return _numpy_call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Mapping[str, Any]) -> Any:
        if function in _DESCRIBING and not keywords and len(arguments) == 1:
            return getattr(self, _DESCRIBING[function])
        return _numpy_call(function, arguments, keywords)

    # Operators

    def __abs__(self) -> "Array":
        return Array(apply("abs", self))

    def __neg__(self) -> "Array":
        return Array(apply("negative", self))

    def __pos__(self) -> "Array":
        return Array(apply("positive", self))

    def __invert__(self) -> "Array":
        return Array(apply("bitwise_invert", self))

    def __eq__(self, other: object, /) -> "Array":  # type: ignore[override]
        is_operand = other is not None and isinstance(other, _OPERANDS)
        return Array(apply("equal", self, other)) if is_operand else NotImplemented

    def __ne__(self, other: object, /) -> "Array":  # type: ignore[override]
        is_operand = other is not None and isinstance(other, _OPERANDS)
        return Array(apply("not_equal", self, other)) if is_operand else NotImplemented

    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")

    __add__ = _binary("add")
    __sub__ = _binary("subtract")
    __mul__ = _binary("multiply")
    __truediv__ = _binary("divide")
    __floordiv__ = _binary("floor_divide")
    __mod__ = _binary("remainder")
    __pow__ = _binary("pow")
    __matmul__ = _binary("matmul")
    __and__ = _binary("bitwise_and")
    __or__ = _binary("bitwise_or")
    __xor__ = _binary("bitwise_xor")
    __lshift__ = _binary("bitwise_left_shift")
    __rshift__ = _binary("bitwise_right_shift")

    __radd__ = _binary("add", reflected=True)
    __rsub__ = _binary("subtract", reflected=True)
    __rmul__ = _binary("multiply", reflected=True)
    __rtruediv__ = _binary("divide", reflected=True)
    __rfloordiv__ = _binary("floor_divide", reflected=True)
    __rmod__ = _binary("remainder", reflected=True)
    __rpow__ = _binary("pow", reflected=True)
    __rmatmul__ = _binary("matmul", reflected=True)
    __rand__ = _binary("bitwise_and", reflected=True)
    __ror__ = _binary("bitwise_or", reflected=True)
    __rxor__ = _binary("bitwise_xor", reflected=True)
    __rlshift__ = _binary("bitwise_left_shift", reflected=True)
    __rrshift__ = _binary("bitwise_right_shift", reflected=True)

    __iadd__ = _in_place("add")
    __isub__ = _in_place("subtract")
    __imul__ = _in_place("multiply")
    __itruediv__ = _in_place("divide")
    __ifloordiv__ = _in_place("floor_divide")
    __imod__ = _in_place("remainder")
    __ipow__ = _in_place("pow")
    __imatmul__ = _in_place("matmul")
    __iand__ = _in_place("bitwise_and")
    __ior__ = _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__ = _in_place("bitwise_left_shift")
    __irshift__ = _in_place("bitwise_right_shift")

    # NumPy's methods, which the standard leaves out

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "Array":
        return Array(apply("astype", self, dtype=dtype))

    def copy(self) -> "Array":
        """An array that later assignments to this one leave alone. It costs nothing."""
        return Array(self._node)

    def reshape(self, *shape: Shape | None) -> "Array":
        return Array(apply("reshape", self, shape=shape[0] if len(shape) == 1 else shape))

    def transpose(self, *axes: Axes) -> "Array":
        return Array(apply("permute_dims", self, axes=axes[0] if len(axes) == 1 else axes or None))

    def ravel(self) -> "Array":
        return self.reshape(-1)

    flatten = ravel

    def squeeze(self, axis: Axes = None) -> "Array":
        return self._as(np.squeeze, axis)

    def swapaxes(self, axis1: int, axis2: int) -> "Array":
        return self._as(np.swapaxes, axis1, axis2)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> "Array":
        return self._as(np.clip, min, max)

    def dot(self, other: Operand) -> "Array":
        return self._as(np.dot, other)

    def argsort(self, axis: int | None = -1) -> "Array":
        return self._as(np.argsort, axis)

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> "Array":
        return self._as(np.cumsum, axis, dtype)

    def sum(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.sum, axis, dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.prod, axis, dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.mean, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.min, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.max, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.any, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.all, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.argmin, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> "Array":
        return self._as(np.argmax, axis, keepdims=keepdims)

    def std(self, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> "Array":
        return self._as(np.std, axis, ddof=ddof, keepdims=keepdims)

    def var(self, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> "Array":
        return self._as(np.var, axis, ddof=ddof, keepdims=keepdims)

    def _as(self, function: Any, *arguments: Any, **keywords: Any) -> "Array":
        return Array(FUNCTIONS[function](self, *arguments, **keywords))


_DESCRIBING = {np.shape: "shape", np.ndim: "ndim", np.size: "size"}


def _numpy_call(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if (built := graph_for(function, arguments, keywords)) is not None:
        return Array(built) if isinstance(built, Node) else tuple(map(Array, built))
    given = [list(arguments), list(keywords.values())]
    lazy: list[Array] = []
    _replaced(given, lazy.append)
    if not lazy:  # It lies in some other container.
        return NotImplemented
    computed = compute(*lazy)
    for values in computed:
        values.flags.writeable = False  # A function such as np.put would write into a copy that nobody sees.
    rest = iter(computed)
    arguments, named = _replaced(given, lambda _: next(rest))
    return function(*arguments, **dict(zip(keywords, named, strict=True)))


def _replaced(given: Any, replace: Callable[[Array], Any]) -> Any:
    """Nested lists and tuples, with something else in place of each array."""
    if type(given) in (list, tuple):
        return type(given)(_replaced(part, replace) for part in given)
    return replace(given) if isinstance(given, Array) else given
