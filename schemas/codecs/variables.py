"""What the variables of NetCDF 3 and 4 have in common: attributes, coordinates, and which of them hold the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorops.schemas.codecs.stored import Stored
from tensorops.schemas.dtypes import Array

_REFERENCES = ("bounds", "climatology", "coordinates", "grid_mapping")
_DECODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "dtype", "units", "calendar")
DESCRIPTIVE = ("long_name", "standard_name", "axis", "positive")
_USED = {*_REFERENCES, *_DECODING, *DESCRIPTIVE}


def used_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Each as text, a number or a list. Numbers keep their dtypes, which decide that of what they unpack."""
    found = {name: [*map(_decoded, np.ravel(attributes[name]))] for name in attributes if name in _USED}
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def _decoded(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, np.number) else str(value)


def data_variables(numeric: Mapping[str, Mapping[str, Any]], coordinates: Sequence[str]) -> list[str]:
    """Given each variable's attributes by its path, those that are not there to describe another."""
    named = {
        word.removesuffix(":").rpartition("/")[2]
        for attributes in numeric.values()
        for key in _REFERENCES
        for word in str(attributes.get(key, "")).split()
    }
    others = [path for path in numeric if path not in coordinates and path.rpartition("/")[2] not in named]
    return others or list(numeric)


def with_units_if_bounds(variable: Stored, name: str) -> Stored:
    """The bounds of a coordinate's cells have that coordinate's units and calendar (CF, section 7.1)."""
    if "units" in variable.attributes or variable.shape[1:] != (2,) or not (dimension := variable.dimensions[0]):
        return variable
    if not (coordinate := variable.coordinate(dimension)) or coordinate.attributes.get("bounds") != name:
        return variable
    inherited = {key: value for key, value in coordinate.attributes.items() if key in ("units", "calendar")}
    return variable._replace(attributes={**inherited, **variable.attributes})


def as_coordinate(variable: Stored) -> Stored | None:
    """A vector is one, and so is a matrix of characters, with a label in each row."""
    if len(variable.shape) != 2 or variable.dtype != "S1" or not variable.shape[1]:
        return variable if len(variable.shape) == 1 else None
    labels = np.dtype(f"S{variable.shape[1]}")

    def read(index: tuple[slice, ...]) -> Array:
        return variable.read((*index, slice(0, labels.itemsize))).view(labels)[:, 0]

    return Stored(labels, variable.shape[:1], (1,), read, variable.attributes)
