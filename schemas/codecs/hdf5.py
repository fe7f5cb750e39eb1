"""HDF5, and NetCDF 4, which is HDF5 with a dimension scale for each axis. Nothing outside the file is ever opened."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import h5py
import numpy as np

from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.codecs.variables import as_coordinate, data_variables, used_attributes, with_units_if_bounds
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote

_ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"  # before the name of a variable that is named like a dimension, but is not its coordinate
_MOST_SOFT_LINKS = 16
_CHUNKS_AT_ONCE = 4096  # HDF5 takes kilobytes for each chunk that one read touches.
_FILTERS = {307: "bzip2", 32001: "blosc", 32004: "lz4", 32008: "bitshuffle", 32013: "zfp", 32015: "zstd"}

while h5py.h5pl.size():  # These are the folders in which it would look for the code of a filter that a file names.
    h5py.h5pl.remove(0)


@contextmanager
def open_array(file: BinaryIO, selection: Selection, limits: Limits) -> Iterator[Stored]:
    with h5py.File(file, "r") as root:
        path = selection.array if isinstance(selection.array, str) else selection.choose_one(_data_variables(root))
        if (dataset := _variable_at(root, path)) is None:
            raise selection.not_among(list(_variables(root)), path)
        stored = _stored(dataset, limits)
        if selection.is_labelled:
            stored = with_units_if_bounds(_labelled(stored, root, dataset, limits), posixpath.basename(path))
        yield stored


def _variables(root: Any) -> dict[str, Any]:
    """By path. This follows no link but hard ones."""
    found: dict[str, Any] = {}
    root.visititems(lambda path, node: found.update({path.replace(_RENAMED, ""): node} if _is_variable(node) else {}))
    return found


def _data_variables(root: Any) -> list[str]:
    variables = _variables(root)
    numeric = {path: used_attributes(each.attrs) for path, each in variables.items() if each.dtype.kind in "biuf"}
    return data_variables(numeric, [path for path, each in variables.items() if each.is_scale]) or list(variables)


def _is_variable(node: Any) -> bool:
    if not isinstance(node, h5py.Dataset):
        return False
    return not (isinstance(name := node.attrs.get("NAME"), bytes) and name.startswith(_ONLY_A_DIMENSION))


def _variable_at(root: Any, path: str) -> Any:
    if _is_variable(node := _find(root, path)):
        return node
    group, name = posixpath.split(path)
    return node if _is_variable(node := _find(root, f"{group}/{_RENAMED}{name}")) else None


def _find(root: Any, path: str) -> Any:
    """Follows one link at a time, since HDF5 would follow one into another file."""
    node, names, followed = root, path.split("/"), 0
    while names:
        if (name := names.pop(0)) in ("", "."):
            continue
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) and name.isprintable() else None
        if isinstance(link, h5py.ExternalLink):
            raise InvalidTensor(f"{quote(path)} is a link to another file, which is never followed")
        if isinstance(link, h5py.HardLink):
            node = node[name]
        elif link is None or (followed := followed + 1) > _MOST_SOFT_LINKS:
            return None
        else:
            node, names = root if link.path.startswith("/") else node, link.path.split("/") + names
    return node


def _stored(dataset: Any, limits: Limits) -> Stored:
    _require_readable(dataset)
    blocks = dataset.chunks or (1,) * dataset.ndim
    limits.enforce("max_result_bytes", math.prod(blocks) * dataset.dtype.itemsize, "one chunk of it takes {} bytes")
    return Stored(dataset.dtype, dataset.shape, blocks, partial(_read, dataset))


def _labelled(stored: Stored, root: Any, dataset: Any, limits: Limits) -> Stored:
    scales = _scales(root, dataset)
    shape = tuple(_length(root, scale, size) for scale, size in zip(scales, dataset.shape, strict=True))
    dimensions = [_dimension(dataset, scale) for scale in scales]

    def coordinate(dimension: str) -> Stored | None:
        axis = dimensions.index(dimension)
        found = scales[axis] if scales[axis].name == dimension else _find(root, dimension)
        if not _is_variable(found):
            return None
        own = _stored(found, limits)._replace(attributes=used_attributes(found.attrs))
        is_unlimited = found.maxshape[:1] == (None,)
        return as_coordinate(own._replace(shape=(shape[axis], *own.shape[1:])) if is_unlimited else own)

    attributes, layout = used_attributes(dataset.attrs), _layout(dataset) if shape == stored.shape else None
    return stored._replace(
        shape=shape, attributes=attributes, dimensions=dimensions, coordinate=coordinate, layout=layout
    )


def _layout(dataset: Any) -> Layout | None:
    """Of one that is contiguous and has been written. HDF5 also has numbers with padding, or with other exponents."""
    if dataset.dtype.kind not in "iuf" or (offset := dataset.id.get_offset()) is None:
        return None
    is_plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    is_written = dataset.id.get_storage_size() == dataset.nbytes > 0
    return Layout(dataset.dtype, dataset.shape, offset) if is_plain and is_written else None


def _require_readable(dataset: Any) -> None:
    """This comes first, since even asking for a virtual dataset's shape opens the files that it is made of."""
    properties = dataset.id.get_create_plist()
    if dataset.is_virtual or properties.get_external_count():
        kind = "is a virtual dataset" if dataset.is_virtual else "has external storage"
        raise InvalidTensor(f"{quote(dataset.name)} {kind}, and data in other files is never read")
    for number, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            title = quote(_FILTERS.get(number) or name.decode(errors="replace"))
            raise InvalidTensor(
                f"{quote(dataset.name)} needs the HDF5 filter {number}, {title}, and no plugin is ever loaded; "
                "compress it with zlib"
            )
    if dataset.shape is None:
        raise InvalidTensor(f"{quote(dataset.name)} has no shape, and holds nothing")


def _scales(root: Any, dataset: Any) -> list[Any]:
    """For each axis its dimension scale, if any. Of several, NetCDF takes the last."""
    attached = dataset.attrs.get("DIMENSION_LIST")
    if attached is None or len(attached) != dataset.ndim:
        return [dataset if axis == 0 and dataset.is_scale else None for axis in range(dataset.ndim)]
    return [_referred_to(root, references[-1]) if len(references) else None for references in attached]


def _referred_to(root: Any, reference: Any) -> Any:
    """As `root[reference]`, in a third of the time."""
    return h5py.Dataset(h5py.h5r.dereference(reference, root.id), readonly=True)


def _dimension(dataset: Any, scale: Any) -> str | None:
    """The path of its coordinate. A group may have its own, for a dimension of a group around it."""
    if scale is None or (path := scale.name) is None:
        return None
    group, name = posixpath.dirname(dataset.name), posixpath.basename(path)
    is_inherited = group != posixpath.dirname(path)
    return posixpath.join(group, name) if is_inherited and name in dataset.parent else str(path)


def _length(root: Any, scale: Any, size: int) -> int:
    """An unlimited dimension is as long as the longest variable on it."""
    if scale is None or scale.is_virtual or scale.maxshape[:1] != (None,):
        return size
    users = [
        (scale, 0),
        *((_referred_to(root, reference), axis) for reference, axis in scale.attrs.get("REFERENCE_LIST", ())),
    ]
    return int(max(size, *(user.shape[axis] for user, axis in users if not user.is_virtual)))


def _read(dataset: Any, index: tuple[slice, ...]) -> Array:
    if not index:
        return np.asarray(dataset[()])
    shape = [span.stop - span.start for span in index]
    counts = [-(-size // chunk) for size, chunk in zip(shape, dataset.chunks or (), strict=False)]
    if math.prod(counts) > _CHUNKS_AT_ONCE:
        axis = next(axis for axis, count in enumerate(counts) if count > 1)
        start, stop = index[axis].start, index[axis].stop
        halves = slice(start, middle := start + counts[axis] // 2 * dataset.chunks[axis]), slice(middle, stop)
        return np.concatenate([_read(dataset, (*index[:axis], half, *index[axis + 1 :])) for half in halves], axis)
    part: Array = dataset[index]
    if any(unwritten := [wanted - found for wanted, found in zip(shape, part.shape, strict=True)]):
        return np.pad(part, [(0, count) for count in unwritten], constant_values=dataset.fillvalue)
    return part
