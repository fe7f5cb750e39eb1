"""NumPy's basic indexing, written as text: `1:3, ::-1`."""

import re
from types import EllipsisType

from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidRequest, InvalidValue
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import show


def sliced(array: Array, text: str) -> Array:
    """A view of the array."""
    key = [
        _part(part.strip()) for part in text.strip().removeprefix("[").removesuffix("]").removesuffix(",").split(",")
    ]
    try:
        return array[(*key, *([] if ... in key else [...]))]
    except (IndexError, ValueError) as reason:
        raise InvalidValue(f"the slice does not fit shape {show(array.shape)}: {reason}") from None


def _part(text: str) -> int | slice | EllipsisType:
    if text == "...":
        return ...
    bounds = [bound.strip() for bound in text.split(":")]
    if not text or len(bounds) > 3 or not all(re.fullmatch(r"(-?[0-9]{1,18})?", bound) for bound in bounds):
        raise InvalidRequest(f"{quote(text)} is not an index or a slice; write them as in NumPy, such as 1:3,:")
    return slice(*(int(bound) if bound else None for bound in bounds)) if len(bounds) > 1 else int(text)
