"""Small TOSA flatbuffers, valid or not, written without TOSA's tools. The numbers are those of tosa.fbs."""

import numpy as np

from support.flatbuffer_files import packed

FFT2D, ADD, MUL, REVERSE, CAST, CONST, IDENTITY, CUSTOM, WHILE_LOOP = 6, 15, 28, 58, 65, 67, 68, 69, 71
INT8, INT32, INT48, FP32 = 3, 5, 6, 7


def tensor(name, dtype=INT32, shape=(2,), data=None):
    return {0: name, 1: np.int32(shape), 2: dtype} | ({} if data is None else {3: np.frombuffer(data, np.uint8)})


def operator(code, inputs, outputs, attribute=None):
    return {0: code, 1: np.uint8(code), 2: attribute or {}, 3: inputs, 4: outputs}


def model(operators, tensors, inputs=("x",), outputs=("y",), version=(1, 0), after=b"", regions=("main",), fields=None):
    block = {0: "main", 1: operators, 2: tensors, 3: list(inputs), 4: list(outputs)}
    graph = {0: dict(enumerate(version)), 1: [{0: region, 1: [block]} for region in regions]}
    return packed(graph | (fields or {}), b"TOSA") + after
