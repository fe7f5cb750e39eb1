"""Writes any flatbuffer without its schema, so also one with fields that no schema has."""

import flatbuffers
import numpy as np


def packed(root, identifier):
    """A dict is a table by field number, and an int a uint32. An object that appears twice is written once."""
    builder = flatbuffers.Builder()
    builder.Finish(_written(builder, root, {}), identifier)
    return bytes(builder.Output())


def _written(builder, value, offsets):
    if id(value) not in offsets:
        offsets[id(value)] = _write(builder, value, offsets)
    return offsets[id(value)]


def _write(builder, value, offsets):
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [_written(builder, item, offsets) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    adders = {int: builder.PrependUint32Slot, np.uint8: builder.PrependUint8Slot, np.uint64: builder.PrependUint64Slot}
    adders[np.float32] = builder.PrependFloat32Slot
    inner = {field: _written(builder, each, offsets) for field, each in value.items() if type(each) not in adders}
    builder.StartObject(max(value, default=-1) + 1)
    for field, each in value.items():
        if field in inner:
            builder.PrependUOffsetTRelativeSlot(field, inner[field], 0)
        else:
            adders[type(each)](field, np.array(each).item(), None)
    return builder.EndObject()
