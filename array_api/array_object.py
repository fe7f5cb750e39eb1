"""The array object."""

import importlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import EllipsisType, ModuleType
from typing import Any, SupportsIndex, TypeAlias, Union, cast

import numpy as np
from numpy.typing import DTypeLike

from tensorops.array_api import subscripts
from tensorops.array_api.fallback import fetch_implicitly, run_in_numpy
from tensorops.array_api.graph import BARE, Lazy, Node, Resident, apply, node_of
from tensorops.array_api.memory import Pick
from tensorops.array_api.numpy_functions import FUNCTIONS, graph_for
from tensorops.array_api.refusals import catchable
from tensorops.array_api.running import can_block, compute, shape_of
from tensorops.array_api.sizes import FreeSize
from tensorops.array_api.views import Viewable
from tensorops.ops.dialects.numpy.promotion import fits_in_place
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.errors import DTypeMismatch, RankMismatch, ShapeMismatch
from tensorops.schemas.tensors import UNKNOWN, Tensor, show

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

Dtype: TypeAlias = np.dtype[Any]
Axes: TypeAlias = int | Sequence[int] | None
Shape: TypeAlias = int | Sequence[int]
Operand: TypeAlias = Union["Array", Values, np.generic, bool, int, float]
_Subscript: TypeAlias = "SupportsIndex | slice | EllipsisType | Array | Values | Sequence[int] | None"
Key: TypeAlias = "_Subscript | tuple[_Subscript, ...]"

_OPERANDS = (Lazy, int, float, complex, np.ndarray, np.generic, list, tuple, range, FreeSize)
_CPU = 1  # DLPack's kDLCPU


def _binary(op: str, *, reflected: bool = False) -> Callable[["Array", Operand], "Array"]:
    def method(self: "Array", other: Operand, /) -> "Array":
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return Array(apply(op, other, self) if reflected else apply(op, self, other))

    return method


def _comparison(op: str, *, with_others: bool) -> Callable[["Array", object], "Array"]:
    def method(self: "Array", other: object, /) -> "Array":
        if other is None or isinstance(other, str):
            return Array(apply("ones_like" if with_others else "zeros_like", self, dtype="bool"))
        is_operand = isinstance(other, (*_OPERANDS, Sequence))
        return Array(apply(op, self, other)) if is_operand else NotImplemented

    return method


def _in_place(op: str) -> Callable[["Array", Operand], "Array"]:
    def method(self: "Array", other: Operand, /) -> "Array":
        result = apply(op, self, node_of(other) if other is None else other)
        return Array(result) if self._is_scalar else self._receive(op, result)

    return method


class Array(Viewable):
    """A lazy array. Its dtype and shape are known, and `np.asarray`, `float` or `compute` gives its values.

    Views, copies and scalars are as in NumPy. An assignment never changes a resident tensor.
    """

    __slots__ = ()

    @property
    def dtype(self) -> Dtype:
        return self._dtype.numpy

    @property
    def device(self) -> str:
        return self._node.form.placement.device or "cpu"

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """A size that depends on data is computed. Where that cannot be done, any use of the size is an error."""
        if UNKNOWN not in self._shape:
            return self._shape
        node = self._node
        shape = shape_of(node) if can_block(node) else node.form.shape
        return tuple(cast(int, FreeSize()) if size == UNKNOWN else size for size in shape)

    @property
    def size(self) -> int:
        shape = self.shape
        return math.prod(shape) if all(type(size) is int for size in shape) else cast(int, FreeSize())

    @property
    def T(self) -> "Array":
        """With its axes reversed."""
        return self._viewed("permute_dims", axes=None)

    @property
    def mT(self) -> "Array":
        """With its last two axes swapped."""
        return self._viewed("matrix_transpose")

    def to_device(self, device: str, /, *, stream: None = None) -> "Array":
        """The array on a device such as `"cuda:0"`, of the machine that computes it."""
        if stream is not None:
            raise ValueError("there are no streams; leave stream out")
        if device == self.device:
            return self
        return Array(apply("to_device", self, device=device), is_scalar=self._is_scalar)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *VERSIONS):
            raise ValueError(f"api_version must be one of {', '.join(VERSIONS)}, got {api_version!r}")
        return importlib.import_module("tensorops.array_api")

    def __repr__(self) -> str:
        node = self._node
        form, source = node.form, node.source
        if source is None:
            return f"Array({np.array2string(form.values, separator=', ', prefix='Array(')}, dtype={form.dtype})"
        what = f"resident {source.name!r}" if isinstance(source, Resident) else "lazy"
        return f"Array(<{what}>, shape={show(form.shape)}, dtype={form.dtype})"

    def __copy__(self) -> "Array":
        return self._copied(is_scalar=self._is_scalar)

    def __deepcopy__(self, memo: object) -> "Array":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        (values,) = fetch_implicitly([self], "pickle")
        return partial(Array, is_scalar=self._is_scalar), (Node(Tensor.of(values, self._node.form.placement)),)

    # Indexing

    def __getitem__(self, key: Key, /) -> "Array":
        parts, tensors = subscripts.split(self, key)
        if not tensors:
            picked = self._viewed("getitem", key=parts)
            if not picked._is_scalar:
                picked._pick = Pick(self._memory, self._view, parts, self._memory.writes)
            return picked
        node = apply("index", self, *tensors, key=parts)
        scalars = [each for each in (key if isinstance(key, tuple) else (key,)) if _is_integer_scalar(each)]
        if len(scalars) == len(tensors) and (node.form.shape or "..." in parts):
            return self._viewed_at(parts, tensors, node)
        return Array(node, is_scalar=False if "..." in parts else None)

    def __setitem__(self, key: Key, value: Operand | Sequence[Any], /) -> None:
        parts, tensors = subscripts.split(self, key)
        given = value if type(value) in BARE else node_of(value, self.dtype)
        pick = value._pick if isinstance(value, Viewable) and not tensors else None
        if pick and pick.memory is self._memory and pick.parent is self._view:
            self._memory.note_copy(pick, parts)
        self._assign(apply("setitem", self, given, *tensors, key=parts))

    def _receive(self, op: str, result: Node) -> "Array":
        """Take an op's result, as the `out` of a ufunc does."""
        dtype, shape = result.form[:2]
        if not fits_in_place(dtype, self._dtype):
            detail = f"{op} gives {dtype}, which cannot go into an array of {self._dtype}; cast that first"
            raise catchable(DTypeMismatch(detail))
        if len(shape) > self.ndim or (op == "matmul" and len(shape) < self.ndim):
            raise catchable(ShapeMismatch(f"{op} gives shape {show(shape)}, which cannot go into {show(self._shape)}"))
        is_alike = (dtype, shape) == (self._dtype, self._shape) and UNKNOWN not in shape
        self._assign(result if is_alike else apply("setitem", self, result))
        return self

    def __len__(self) -> int:
        """The size of the first axis, which is computed if it has to be."""
        if not self.ndim:
            raise TypeError("an array of rank 0 has no length")
        return (shape_of(self._node) if self._shape[0] == UNKNOWN else self._shape)[0]

    def __iter__(self) -> Iterator["Array"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Operand, /) -> bool:
        return bool((self == value).any())

    # Computing. Each of these is one call.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        if (shared := self._shared_values) is not None:
            return np.asarray(shared, dtype, copy=copy)
        if copy is False:
            raise ValueError("a lazy array has no memory to share, but copy is False")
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
        values = np.asarray(self)
        if copy is False and self._shared_values is None and (max_version or (0, 0)) >= (1, 0):
            values.flags.writeable = False  # A write into it would not reach this array. Before 1.0 there is no flag.
        return values.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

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
        if self.ndim or not self._dtype.is_integer:
            raise TypeError(f"only an integer array of rank 0 can be an index, got {self!r}")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def item(self) -> Any:
        """The one element, as a Python number."""
        if any(size not in (1, UNKNOWN) for size in self._shape):
            shape = show(self._shape)
            remedy = "reduce it with xp.any or xp.all, or choose by element with xp.where"
            raise catchable(RankMismatch(f"an array of shape {shape} is not one value; {remedy}"))
        return self._values().item()

    def tolist(self) -> Any:
        return self._values().tolist()

    def _values(self) -> Values:
        return compute(self)[0]

    # NumPy's functions. One that no op matches gets the computed values, and gives what NumPy does.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **keywords: Any) -> Any:
        return _numpy_call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Mapping[str, Any]) -> Any:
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

    __eq__ = _comparison("equal", with_others=False)  # type: ignore[assignment]
    __ne__ = _comparison("not_equal", with_others=True)  # type: ignore[assignment]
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
        converted = apply("astype", self, dtype=dtype)
        is_same = not copy and converted.form.dtype is self._dtype
        return self if is_same else Array(converted, is_scalar=self._is_scalar)

    def copy(self) -> "Array":
        """An array that later assignments to this one leave alone. It costs nothing."""
        return self._copied(keeps_order=False, is_scalar=self._is_scalar)

    def fill(self, value: Operand) -> None:
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sort in place. It is always stable."""
        self._assign(apply("sort", self, axis=axis))

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        run_in_numpy(np.put, (self, indices, values, mode), {})

    def reshape(self, *shape: Shape, order: str = "C", copy: bool | None = None) -> "Array":
        return self._reshaped(shape[0] if len(shape) == 1 else shape, order, copy)

    def transpose(self, *axes: Axes) -> "Array":
        return self._viewed("permute_dims", axes=axes[0] if len(axes) == 1 else axes or None)

    def ravel(self, order: str = "C") -> "Array":
        return self._reshaped(-1, order, ravels=True)

    def flatten(self, order: str = "C") -> "Array":
        return self._reshaped(-1, order, copy=True)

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
        return cast(Array, _as_arrays(FUNCTIONS[function](self, *arguments, **keywords)))


def _is_integer_scalar(given: object) -> bool:
    return isinstance(given, Array) and given._is_scalar and given._dtype.is_integer


def _numpy_call(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    out, others = keywords.get("out"), {name: value for name, value in keywords.items() if name != "out"}
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if function is np.copyto and len(arguments) == 2 and not keywords and isinstance(arguments[0], Array):
        target, source = arguments
        if type(source) in BARE or fits_in_place((source := node_of(source)).form.dtype, target._dtype):
            return target.fill(source)
    built = graph_for(function, arguments, others) if out is None or isinstance(out, Array) else None
    if built is not None and out is None:
        return _as_arrays(built)
    if isinstance(built, Node) and isinstance(out, Array):
        if isinstance(function, np.ufunc):
            return out._receive(function.__name__, built)
        if built.form[:2] == (out._dtype, out._shape):  # Another dtype could change how NumPy computes it.
            out._assign(apply("setitem", out, built))
            return out
    return run_in_numpy(function, arguments, keywords)


def _as_arrays(built: Any) -> Any:
    if isinstance(built, list | tuple):
        return type(built)(map(_as_arrays, built))
    return Array(built) if isinstance(built, Node) else built
