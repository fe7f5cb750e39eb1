"""Small TOSA flatbuffers, valid or not, written without TOSA's tools. The numbers are those of tosa.fbs."""

import flatbuffers
import numpy as np

FFT2D, ADD, MUL, CONST, IDENTITY, CUSTOM, WHILE_LOOP = 6, 15, 28, 67, 68, 69, 71
INT8, INT32, INT48, FP32 = 3, 5, 6, 7


def tensor(name, dtype=INT32, shape=(2,), data=None):
    return {0: name, 1: np.int32(shape), 2: dtype} | ({} if data is None else {3: np.frombuffer(data, np.uint8)})


def operator(code, inputs, outputs, attribute=None):
    return {0: code, 1: np.uint8(code), 2: attribute or {}, 3: inputs, 4: outputs}


def model(operators, tensors, inputs=("x",), outputs=("y",), version=(1, 0), after=b""):
    block = {0: "main", 1: operators, 2: tensors, 3: list(inputs), 4: list(outputs)}
    builder = flatbuffers.Builder()
    graph = _written(builder, {0: dict(enumerate(version)), 1: [{0: "main", 1: [block]}]}, {})
    builder.Finish(graph, b"TOSA")
    return bytes(builder.Output()) + after


def _written(builder, value, offsets):
    """A dict is a table by field number. An object that appears twice is written once."""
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
    inner = {field: _written(builder, each, offsets) for field, each in value.items() if type(each) not in adders}
    builder.StartObject(max(value, default=-1) + 1)
    for field, each in value.items():
        if field in inner:
            builder.PrependUOffsetTRelativeSlot(field, inner[field], 0)
        else:
            adders[type(each)](field, int(each), None)
    return builder.EndObject()
