"""Converts a Python caller's arguments to request fields, for both the in-process interface and the client."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.tensors import Tensor, raw_bytes

_PLAIN = (bool, int, float, str, bytes, memoryview, type(None))
_COMMENT, _SEED_AS_INPUT = re.compile("#.*"), re.compile(r"\bseed\b(?!\s*=[^=])")

if TYPE_CHECKING:
    from tensorops.schemas.replies import ProfileEntry

T = TypeVar("T")


class Results(dict[str, T]):
    """A call's outputs by name."""

    seed: int | None = None
    """The seed that gives its random numbers, if it has random ops."""
    version: int | None = None
    """Of a stored program, the version that answered."""
    profile: "list[ProfileEntry] | None" = None
    """If one was asked for."""

    def with_seed(self, seed: int | None) -> "Results[T]":
        self.seed = seed
        return self


def as_operand(given: Any) -> Any:
    """An operand as an array, a number, nested lists of numbers, or a map such as `{"data": array, "device": ...}`."""
    if type(given) is np.ndarray:
        return given
    if isinstance(given, list | tuple) and any(isinstance(part, dict) or _has_axes(part) for part in given[:1]):
        return [as_operand(part) for part in given]  # the parts of a variadic operand
    if isinstance(given, dict) and _is_array(given.get("data")):
        described = _plain({key: value for key, value in given.items() if key != "data"})
        array = _as_array(given["data"])
        if not described.keys() & {"dtype", "shape"}:
            return {**described, **tensor_form(array)}
    return _as_array(given) if _is_array(given) else _plain(given)


def as_operands(inputs: Sequence[Any] | Mapping[str, Any], convert: Callable[[Any], Any] = as_operand) -> Any:
    if isinstance(inputs, Mapping):
        return {name: convert(given) for name, given in inputs.items()}
    return [convert(given) for given in inputs]


def as_results(by_name: dict[str, Any]) -> Any:
    """A single result by itself, and several as a tuple."""
    return by_name["output"] if len(by_name) == 1 and "output" in by_name else tuple(by_name.values())


def as_attrs(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords as attrs. An array stays one, since a keyword may name an operand, unless it could be a shape."""

    def is_plain(value: Any) -> bool:
        is_shape = (
            isinstance(value, np.ndarray) and value.dtype == np.int64 and value.ndim == 1 and 0 < value.size <= 32
        )
        return is_shape or isinstance(value, np.integer | np.bool_ | np.float64)

    return {name: value.tolist() if is_plain(value) else as_operand(value) for name, value in keywords.items()}


def as_seed(given: Any) -> Any:
    return given.item() if isinstance(given, np.generic) else given


def take_seed(expr: str, keywords: dict[str, Any]) -> Any:
    """Removes `seed` from an expression's inputs and gives it, unless the expression reads an input of that name."""
    is_seed = "seed" in keywords and not _SEED_AS_INPUT.search(_COMMENT.sub("", expr))
    return keywords.pop("seed") if is_seed else None


def tensor_form(array: Array) -> dict[str, Any]:
    tensor = Tensor.of(array)
    return {"dtype": tensor.dtype.value, "shape": list(tensor.shape), "data": raw_bytes(tensor.values)}


def _is_array(given: Any) -> bool:
    return not isinstance(given, type) and (hasattr(given, "__array__") or hasattr(given, "__dlpack__"))


def _has_axes(given: Any) -> bool:
    return _is_array(given) and getattr(given, "ndim", 1) > 0


def _plain(given: Any) -> Any:
    if type(given) in _PLAIN:
        return given
    if isinstance(given, dict):
        return {key: _plain(value) for key, value in given.items()}
    if isinstance(given, list | tuple | range):
        return [_plain(item) for item in given]
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic | int | float)):
        return DType.of(np.dtype(given)).value
    if _is_array(given):
        return _as_array(given).tolist()
    for kind in (int, float, str):
        if isinstance(given, kind):
            return kind(given)
    raise InvalidTensor(f"a {type(given).__name__} is not a tensor; pass an array, a list or a number")


def _as_array(given: Any) -> Array:
    if hasattr(given, "mask") and isinstance(given, np.ma.MaskedArray):
        raise InvalidTensor("a masked array would lose its mask; pass its filled() values")
    try:
        torch = sys.modules.get("torch")
        if torch and isinstance(given, torch.Tensor) and given.dtype == torch.bfloat16:
            # NumPy takes bfloat16 through neither __array__ nor DLPack, so it goes as integers.
            return np.asarray(given.view(torch.int16)).view(DType.BFLOAT16.numpy)
        return np.asarray(given) if hasattr(given, "__array__") else np.from_dlpack(given)
    except (TypeError, ValueError, RuntimeError, BufferError) as reason:
        raise InvalidTensor(f"a {type(given).__name__} could not be read as an array: {reason}") from None
