"""An array in a file that a library decodes, and the options that pick it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, NotFound
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.tensors import Shape


class Selection(NamedTuple):
    array: str | list[str] | None = None
    """Only a table's columns can be a list."""
    mode: str | None = None
    """What an image's colours are converted to."""
    remedy: str = 'name one array inside it with "array"'
    """How this caller picks an array."""
    is_labelled: bool = True
    """If not, only `read` is wanted, and an opener may save the time of finding attributes and dimensions."""
    directory: Any = None
    """That of an earlier `Stored` of the same file."""

    def require_among(self, options: Collection[str], title: str) -> None:
        """Refuses what a format with these `options` has no use for."""
        if self.mode is not None and "mode" not in options:
            raise InvalidRequest(f"mode converts an image's colours, and this is a {title} file", ("mode",))
        if self.array is not None and "array" not in options:
            raise InvalidRequest(f"it holds one array, which has no name; drop {quote(self.array)}", ("array",))
        if isinstance(self.array, list) and "columns" not in options:
            raise InvalidRequest(f"a list names a table's columns, and this is a {title} file", ("array",))

    def choose(self, names: Sequence[str]) -> Sequence[str]:
        """Given the names that a file holds, those that are wanted. A file with only one needs none."""
        if self.array is None:
            if len(names) != 1:
                raise InvalidTensor(
                    f"it holds {listing(map(quote, names))}; {self.remedy}" if names else "it has no array"
                )
            return names
        wanted, held = [self.array] if isinstance(self.array, str) else self.array, set(names)
        for name in wanted:
            if name not in held:
                raise self.not_among(names, name)
        return wanted

    def choose_one(self, names: Sequence[str]) -> str:
        return self.choose(names)[0]

    @staticmethod
    def not_among(names: Sequence[str], name: str) -> NotFound:
        return NotFound(f"it has no array {quote(name)}; it holds {listing(map(quote, names))}", ("array",))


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
    """Their names. Where groups have dimensions of their own, their paths."""
    coordinate: Callable[[str], "Stored | None"] = lambda dimension: None
    georeferencing: tuple[Any, ...] = ()
    """GeoTIFF's tags."""
    directory: Any = None
    """Where its parts lie, if that takes a search which each read should not repeat. It can be pickled."""
    pieces: Callable[[], Iterator[Array]] | None = None
    """All of it in row-major order, if a block can be decoded a little at a time."""
    layout: Layout | None = None
    """If it lies in the file as a plain array, which can be read without the library."""


Opener: TypeAlias = Callable[[BinaryIO, Selection, Limits], AbstractContextManager[Stored]]
"""It gets an open file and never a path, so that a library cannot look for other files beside it."""
