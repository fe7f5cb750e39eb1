"""Runs a function that no op matches in NumPy, on computed values."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorops.array_api.graph import apply
from tensorops.array_api.keeping import MAX_IMPLICIT_BYTES
from tensorops.array_api.memory import is_identical
from tensorops.array_api.running import compute, shape_of
from tensorops.array_api.views import Viewable
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.errors import LimitExceeded
from tensorops.schemas.limits import MIB


def run_in_numpy(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """What the function writes into an operand is assigned to that array, and a view that it gives is a lazy one."""
    given = [list(arguments), list(keywords.values())]
    found: dict[int, Viewable] = {}
    _mapped(given, Viewable, lambda array: found.setdefault(id(array), array))
    if not found:  # It lies in some other container.
        return NotImplemented
    arrays = [array for array in found.values() if array._shared_values is None]
    computed = list(zip(arrays, fetch_implicitly(arrays, getattr(function, "__name__", "this")), strict=True))
    lent = {id(array): values[()] if array._is_scalar else values.copy() for array, values in computed}
    arguments, named = _mapped(given, Viewable, lambda array: lent.get(id(array), array._shared_values))
    result = function(*arguments, **dict(zip(keywords, named, strict=True)))
    for array, before in computed:
        if not array._is_scalar and not is_identical(before, lent[id(array)]):
            array._assign(apply("setitem", array, lent[id(array)]))

    def as_view(values: Values) -> Any:
        for key, array in found.items():
            whole = lent.get(key, array._shared_values)
            if values is whole:
                return array
            if isinstance(whole, np.ndarray) and values.dtype == whole.dtype and np.may_share_memory(values, whole):
                return array._viewed_as(values, whole) if key in lent else array.sharing(values)
        return values

    return _mapped(result, np.ndarray, as_view)


def fetch_implicitly(arrays: Sequence[Viewable], purpose: str) -> tuple[Values, ...]:
    """`compute`, for a caller who may not know that it downloads."""
    nodes = [array._node for array in arrays]
    remote = [node for node in nodes if node.service and node.source is not None and not node.is_traced]
    size = sum(prod(shape_of(node)) * node.form.dtype.itemsize for node in remote)
    if size > MAX_IMPLICIT_BYTES:
        raise LimitExceeded(
            f"{purpose}, called so, cannot run on the service, and would download {size:,} bytes, over the "
            f"{MAX_IMPLICIT_BYTES // MIB} MiB that are fetched unasked; use the functions of tensorops.array_api, "
            "or download the array with np.asarray first"
        )
    return compute(*nodes)


def _mapped(given: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Nested lists and tuples, with something else in place of each instance of a kind."""
    if type(given) in (list, tuple):
        return type(given)(_mapped(part, kind, replace) for part in given)
    return replace(given) if isinstance(given, kind) else given
