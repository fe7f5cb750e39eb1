"""Labelled Zarr groups, written without xarray, which takes long to import."""

import warnings

import numpy as np
import zarr


def add_array(group, name, data, **options):
    """The oldest zarr that we support takes no `data`."""
    data = np.asarray(data)
    group.create_array(name, shape=data.shape, dtype=data.dtype, **options)[...] = data


def write_group(path, zarr_format=3, **arrays):
    """Each array is `(dims, values)` or `(dims, values, attrs)`, with spaces between the dims."""
    group = zarr.open_group(path, mode="a", zarr_format=zarr_format)
    for name, (dims, values, *attrs) in arrays.items():
        options = {"attributes": dict(*attrs)}
        if zarr_format == 2:
            options = {"attributes": dict(*attrs, _ARRAY_DIMENSIONS=dims.split()), "fill_value": None}
        with warnings.catch_warnings(action="ignore"):  # Format 3 has no settled dtype for text.
            names = dims.split() if zarr_format == 3 else None
            add_array(group, name, values, dimension_names=names, **options)


def read_array(path):
    """The dimension names, values and attributes."""
    array = zarr.open_array(path, mode="r")
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return names and " ".join(map(str, names)), array[...], dict(array.attrs)
