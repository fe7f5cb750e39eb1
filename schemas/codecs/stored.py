"""An array in a file that a library decodes, and the options that pick it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import Shape


class Selection(NamedTuple):
    choose: Callable[[Sequence[str]], Sequence[str]]
    """Given the names that a file holds, those that are wanted. Only a table's columns can be several."""
    mode: str | None = None
    """What an image's colours are converted to."""


class Stored(NamedTuple):
    """All but `read` is known from the file's headers. It is valid while the file is open."""

    dtype: np.dtype[Any]
    shape: Shape
    block_shape: Shape
    """The least that is decoded at a time: a chunk, a tile, a row group or a whole image."""
    read: Callable[[tuple[slice, ...]], Array]
    attributes: Mapping[str, Any] = MappingProxyType({})
    """As the CF conventions name them, such as `_FillValue` and `scale_factor`."""
    dimensions: Sequence[str | None] = ()
    coordinate: Callable[[str], "Stored | None"] = lambda dimension: None
    georeferencing: tuple[Any, ...] = ()
    """GeoTIFF's tags."""


Opener: TypeAlias = Callable[[BinaryIO, Selection, Limits], AbstractContextManager[Stored]]
"""It gets an open file and never a path, so that a library cannot look for other files beside it."""
