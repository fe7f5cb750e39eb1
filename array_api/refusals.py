"""Our errors, as the built-in ones too that code written for NumPy catches."""

from functools import cache
from typing import Any

from tensorops.schemas.errors import DTypeMismatch, DTypeUnsupported, TensorOpsError

_INDEXING = ("getitem", "index", "setitem", "expand_dims")


def catchable(error: TensorOpsError, op: str = "", builtin: type[Exception] = ValueError) -> TensorOpsError:
    """The same error, which is also a `TypeError` or a `ValueError`, and an `IndexError` if the op indexes."""
    builtin = TypeError if isinstance(error, DTypeMismatch | DTypeUnsupported) else builtin
    bases: list[Any] = [type(error), builtin, *[IndexError] * (op in _INDEXING)]
    return _joined(*bases)(error.detail)


@cache
def _joined(ours: type[TensorOpsError], *builtins: type[Exception]) -> type[TensorOpsError]:
    def pickled(error: TensorOpsError) -> tuple[type[TensorOpsError], tuple[str]]:
        return ours, (error.detail,)

    return type(ours.__name__, (ours, *builtins), {"__module__": ours.__module__, "__reduce__": pickled})
