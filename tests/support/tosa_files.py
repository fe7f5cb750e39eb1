"""Small TOSA flatbuffers, valid or not, written without TOSA's tools. The numbers are those of tosa.fbs."""

import numpy as np

from support.flatbuffer_files import packed

FFT2D, ADD, MUL, REVERSE, CAST, CONST, IDENTITY, CUSTOM, WHILE_LOOP = 6, 15, 28, 58, 65, 67, 68, 69, 71
BITWISE_AND, LOGICAL_RIGHT_SHIFT, GREATER, COND_IF, VARIABLE_READ = 17, 23, 47, 70, 74
BOOL, INT8, INT32, INT48, FP32 = 1, 3, 5, 6, 7


def tensor(name, dtype=INT32, shape=(2,), data=None):
    return {0: name, 1: np.int32(shape), 2: dtype} | ({} if data is None else {3: np.frombuffer(data, np.uint8)})


def operator(code, inputs, outputs, attribute=None):
    return {0: code, 1: np.uint8(code), 2: attribute or {}, 3: inputs, 4: outputs}


def model(operators, tensors, inputs=("x",), outputs=("y",), version=(1, 0), after=b"", regions=("main",), fields=None):
    block = {0: "main", 1: operators, 2: tensors, 3: list(inputs), 4: list(outputs)}
    graph = {0: dict(enumerate(version)), 1: [{0: region, 1: [block]} for region in regions]}
    return packed(graph | (fields or {}), b"TOSA") + after


def collatz(body="body", odd_type=INT32):
    """Counts the steps from x down to 1, with a COND_IF inside a WHILE_LOOP."""

    def graph(name, inputs, outputs, *operators, bools=(), dtype=INT32):
        made = [name for _, _, results, *_ in operators for name in results]
        used = {name for _, operands, *_ in operators for name in operands}
        constants = {name: value for name, value in (("0", 0), ("1", 1)) if name in used}
        tensors = [tensor(each, BOOL if each in bools else dtype, (1,)) for each in (*inputs, *made)]
        tensors += [tensor(each, dtype, (1,), np.int32(value).tobytes()) for each, value in constants.items()]
        steps = [operator(CONST, [], [each]) for each in constants] + [operator(*each) for each in operators]
        return {0: name, 1: [{0: name, 1: steps, 2: tensors, 3: inputs, 4: outputs}]}

    regions = [
        graph("main", ["x"], ["steps"], (WHILE_LOOP, ["x", "0"], ["last", "steps"], {0: "test", 1: body})),
        graph("test", ["x", "n"], ["on"], (GREATER, ["x", "1"], ["on"]), bools=["on"]),
        graph(
            "body", ["x", "n"], ["y", "m"],
            (BITWISE_AND, ["x", "1"], ["bit"]), (GREATER, ["bit", "0"], ["is_odd"]),
            (COND_IF, ["is_odd", "x"], ["y"], {0: "odd", 1: "even"}), (ADD, ["n", "1"], ["m"]), bools=["is_odd"],
        ),
        graph(
            "odd", ["x"], ["y"], (ADD, ["x", "x"], ["a"]), (ADD, ["a", "x"], ["b"]), (ADD, ["b", "1"], ["y"]),
            dtype=odd_type,
        ),
        graph("even", ["x"], ["y"], (LOGICAL_RIGHT_SHIFT, ["x", "1"], ["y"])),
    ]  # fmt: skip
    return packed({0: {0: 1, 1: 0, 2: 0, 3: np.uint8(0)}, 1: regions}, b"TOSA")
