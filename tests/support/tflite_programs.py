"""TFLite files with subgraphs, variables, sparse weights and free sizes, each with calls and what they give.

differential/test_tflite_models.py holds the answers to ai-edge-litert 2.4.1.
"""

from typing import NamedTuple

import numpy as np

from support.tflite_files import Operator, byte, chain, constant, model, tensor

f32, i32 = np.float32, np.int32
X, Y, Z, LAST = map(tensor, ("x", "y", "z", "last"))
FLAG, TURN, NEXT, LIMIT = tensor("flag", "bool", ()), *(tensor(name, "int32", ()) for name in ("turn", "next", "limit"))
ZERO, ONE = constant("zero", np.array(0, i32)), constant("one", np.array(1, i32))
HANDLE = tensor("handle", "resource", ())
IS_VARIABLE = {5: byte(1)}


class Trial(NamedTuple):
    """A file, the inputs of each of so many calls in a row, and the model's own outputs of the last."""

    content: bytes
    inputs: list
    expected: list
    calls: int = 1


def branch(condition, operands, results, then=1, otherwise=2):
    return Operator("IF", [condition, *operands], results, "If", {0: then, 1: otherwise})


def repeat(operands, results, test=1, body=2):
    return Operator("WHILE", operands, results, "While", {0: test, 1: body})


def renamed(*tensors):
    return [each._replace(name=f"{each.name}'", table=each.table | {3: f"{each.name}'"}) for each in tensors]


def counting(*carried):
    """The condition of a loop whose first tensor counts up to its second."""
    return [Operator("LESS", [TURN, LIMIT], FLAG)], [TURN, LIMIT, *carried], [FLAG]


COUNT = Operator("ADD", [TURN, ONE], NEXT)
SQUARED, NEGATED = (([Operator(kind, [X], Y)], [X], [Y]) for kind in ("SQUARE", "NEG"))
EITHER = model(([branch(FLAG, [X], [Y])], [FLAG, X], [Y]), SQUARED, NEGATED)
POWERS = model(
    ([repeat([ZERO, LIMIT, X, X], results := renamed(TURN, LIMIT, Y, X))], [LIMIT, X], [results[2], results[0]]),
    counting(Y, X),
    ([COUNT, Operator("MUL", [Y, X], Z)], [TURN, LIMIT, Y, X], [NEXT, LIMIT, Z, X]),
)
SHORT, LONG = tensor("short", shape=(-1,)), tensor("long", shape=(-1,))
GROWING = model(
    ([repeat([ZERO, LIMIT, SHORT], renamed(TURN, LIMIT, LONG))], [LIMIT, SHORT], renamed(LONG)),
    counting(SHORT),
    (
        [COUNT, Operator("CONCATENATION", [SHORT, constant("nine", f32([9]))], LONG, "Concatenation")],
        [TURN, LIMIT, SHORT],
        [NEXT, LIMIT, LONG],
    ),
)
BRANCH_IN_LOOP = model(
    ([repeat([ZERO, LIMIT, X], renamed(TURN, LIMIT, X))], [LIMIT, X], renamed(X)),
    counting(X),
    ([COUNT, Operator("EQUAL", [TURN, ONE], FLAG), branch(FLAG, [X], [Y], 3, 4)], [TURN, LIMIT, X], [NEXT, LIMIT, Y]),
    NEGATED,
    SQUARED,
)

OPEN = Operator("VAR_HANDLE", [], HANDLE, "VarHandle", {1: "total"})
READ = Operator("READ_VARIABLE", [HANDLE], LAST)
ACCUMULATE = [READ, Operator("ADD", [LAST, X], Y), Operator("ASSIGN_VARIABLE", [HANDLE, Y], [])]
INITIALIZE = [OPEN, Operator("ASSIGN_VARIABLE", [HANDLE, constant("first", f32([10, 20]))], [])], [], []
START = [Operator("CALL_ONCE", [], [], "CallOnce", {0: 1}), OPEN]
TOTAL = model(([*START, *ACCUMULATE], [X], [LAST, Y]), INITIALIZE)
TOTAL_IF = model(
    ([*START, branch(FLAG, [HANDLE, X], [Z], 2, 3), READ], [FLAG, X], [LAST]),
    INITIALIZE,
    (ACCUMULATE, [HANDLE, X], [Y]),
    ([Operator("NEG", [X], Y)], [HANDLE, X], [Y]),
)
TOTAL_WHILE = model(
    ([*START, repeat([ZERO, LIMIT, X], renamed(TURN, LIMIT, X), 2, 3), READ], [LIMIT, X], [LAST]),
    INITIALIZE,
    counting(X),
    ([COUNT, OPEN, *ACCUMULATE], [TURN, LIMIT, X], [NEXT, LIMIT, X]),
)

ROW, STATE = tensor("row", shape=(1, 2)), tensor("state", shape=(1, 3), fields=IS_VARIABLE)
FILTER = Operator(
    "SVDF",
    [ROW, constant("feature", f32([[1, 2]])), constant("time", f32([[100, 10, 1]])), None, STATE],
    tensor("y", shape=(1, 1)),
    "SVDF",
    {0: 1},
)


def lstm(further=()):
    """Its gates are wide open, and its cell's input is 1, so the cell counts the steps. `further` are by place."""
    weights = [constant(f"w{place}", f32([[0]])) for place in range(8)]
    biases = [constant(f"b{place}", f32([200])) for place in range(4)]
    states = [tensor(name, shape=(1, 1), fields=IS_VARIABLE) for name in ("h", "c")]
    x, y = (tensor(name, shape=(1, 2, 1)) for name in "xy")
    operands = dict(enumerate([x, *weights, *[None] * 3, *biases, None, None, *states])) | dict(further)
    layer = Operator(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", [*operands.values()], y, "UnidirectionalSequenceLSTM", {0: byte(4)}
    )
    return model(([layer], [x], [y]))


def dense(size):
    return {0: byte(0), 1: size}


def compressed(segments, indices):
    return {0: byte(1), 2: byte(1), 3: {0: i32(segments)}, 4: byte(3), 5: {0: byte(indices)}}


def densified(shape, values, order, blocked, *levels):
    stored = tensor("w", shape=shape, fields={6: {0: i32(order), 1: i32(blocked), 2: list(levels)}})
    return chain(Operator("DENSIFY", [stored._replace(data=f32(values))], tensor("y", shape=shape)))


_BOUNDS = [constant(name, i32([each])) for name, each in (("begin", 0), ("end", 1), ("strides", 1))]
FLATTEN = chain(
    Operator(
        "SHAPE", [_images := tensor("x", shape=(-1, 2, 3))], _shape := tensor("s", "int32", (3,)), "Shape", {0: byte(2)}
    ),
    Operator("STRIDED_SLICE", [_shape, *_BOUNDS], _batch := tensor("n", "int32", ()), "StridedSlice", {4: 1}),
    Operator("PACK", [_batch, constant("six", np.array(6, i32))], _new := tensor("t", "int32"), "Pack", {0: 2}),
    Operator("RESHAPE", [_images, _new], tensor("y", shape=(-1, 6))),
)

_V, _YES, _NO = f32([2, 3]), np.array(True), np.array(False)
_N = [np.array(count, i32) for count in range(4)]
TRIALS = {
    "then": Trial(EITHER, [_YES, _V], [f32([4, 9])]),
    "else": Trial(EITHER, [_NO, _V], [f32([-2, -3])]),
    "a loop": Trial(POWERS, [_N[3], _V], [f32([16, 81]), _N[3]]),
    "a loop that never starts": Trial(POWERS, [_N[0], _V], [_V, _N[0]]),
    "a loop that grows": Trial(GROWING, [_N[2], _V], [f32([2, 3, 9, 9])]),
    "a branch in a loop": Trial(BRANCH_IN_LOOP, [_N[2], _V], [f32([-4, -9])]),
    "a variable": Trial(TOTAL, [_V], [f32([14, 26]), f32([16, 29])], calls=3),
    "a variable that a branch changes": Trial(TOTAL_IF, [_YES, _V], [f32([14, 26])], calls=2),
    "a variable that a branch leaves": Trial(TOTAL_IF, [_NO, _V], [f32([10, 20])], calls=2),
    "a variable that a loop changes": Trial(TOTAL_WHILE, [_N[3], _V], [f32([22, 38])], calls=2),
    "the state of SVDF": Trial(model(([FILTER], [ROW], FILTER.results)), [f32([[1, 2]])], [f32([[55]])], calls=2),
    "the states of an LSTM": Trial(lstm(), [f32([[[0], [0]]])], [f32([[[0.9950548], [0.9993293]]])], calls=2),
    "sparse rows": Trial(
        densified((3, 3), [1, 2, 3], [0, 1], [], dense(3), compressed([0, 2, 2, 3], [0, 2, 1])),
        [],
        [f32([[1, 0, 2], [0, 0, 0], [0, 3, 0]])],
    ),
    "sparse blocks, by columns": Trial(
        densified((2, 4), [1, 2, 3, 4], [1, 0, 2], [1], dense(2), compressed([0, 1, 2], [1, 0]), dense(2)),
        [],
        [f32([[0, 0, 3, 4], [1, 2, 0, 0]])],
    ),
    "a free batch": Trial(
        FLATTEN, [np.arange(18, dtype=f32).reshape(3, 2, 3)], [np.arange(18, dtype=f32).reshape(3, 6)]
    ),
}
