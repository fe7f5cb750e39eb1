"""TFLite's subgraphs, variables, sparse weights and free sizes."""

import numpy as np
import pytest

from support import tflite_programs as files
from support.engines import engine_with
from support.tensors import assert_close
from support.tflite_files import Operator, byte, chain, constant, model, tensor
from support.tflite_programs import FLAG, TRIALS, X, Y, branch, compressed, dense, densified
from tensorops import ops
from tensorops.ops.importers import definition_of
from tensorops.ops.local import LoadedProgram
from tensorops.ops.programs import Program
from tensorops.schemas import errors
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import Limits
from tensorops.schemas.requests import ProgramRequest


def loaded(content, **limits):
    return LoadedProgram(definition_of(content, {}, Limits(**limits)))


@pytest.mark.parametrize("name", TRIALS)
def test_calls_that_pass_on_the_new_values_give_literts_answer(name):
    content, inputs, expected, calls = TRIALS[name]
    program, states = loaded(content), []
    for _ in range(calls):
        results = [*program.run([*inputs, *states]).values()]
        states = results[len(expected) :]
    for actual, right in zip(results, expected, strict=False):
        assert_close(actual, right)


def test_a_variable_is_an_optional_input_and_a_call_leaves_no_trace():
    program = loaded(files.TOTAL)
    assert [(each["name"], each["optional"]) for each in program.inputs] == [("x", False), ("total", True)]
    for _ in range(2):
        np.testing.assert_equal(program.run([[1, 1]]), {"last": [10, 20], "y": [11, 21], "total (new)": [11, 21]})


def test_a_free_batch_is_planned_once():
    engine, planned = engine_with(), []
    program = Program(definition_of(files.FLATTEN, {}, engine.limits), engine.limits, on_planned=planned.append)
    for batch in (2, 5, 7):
        request = ProgramRequest(inputs=[np.ones((batch, 2, 3), np.float32)])
        (result,) = engine.run(program.call(request, lambda each: read_input(each, engine.limits), engine.limits))
        assert result.tensor.shape == (batch, 6)
    assert len(planned) == 1


def test_each_of_several_results_is_held_to_its_declaration():
    def halves(*sizes):
        results = [tensor(f"y{place}", shape=(size,)) for place, size in enumerate(sizes)]
        return chain(
            Operator("SPLIT", [files.ZERO, X], results, "Split", {0: 2}),
            Operator("NEG", results[1:], tensor("z", shape=(1,))),
        )

    assert loaded(halves(1, 1)).run([[3, 4]])["z"].tolist() == [-4]
    with pytest.raises(errors.OutputMismatch, match="declares 'y1' as"):
        loaded(halves(1, 2))


def branching(then, otherwise=files.NEGATED):
    return model(([branch(FLAG, [X], [Y])], [FLAG, X], [Y]), then, otherwise)


WHOLE = tensor("whole", "int32")
AGAIN = [branch(constant("yes", np.array(True)), [X], [Y], 1, 1)], [X], [Y]
COMPUTING = [files.OPEN, Operator("NEG", [constant("c", np.float32([1, 2]))], Y), files.ACCUMULATE[-1]], [], []
REFUSED = {
    "differ in number or in dtype": branching(([Operator("NEG", [X], Y)], [X, WHOLE], [Y])),
    "declares 'y .*' as float32 .3": branching(([Operator("NEG", [X], odd := tensor("y", shape=(3,)))], [X], [odd])),
    r"CUSTOM \(Blur\)": branching(([Operator("CUSTOM", [X], Y, code={1: "Blur", 3: 32})], [X], [Y])),
    "calls itself": branching(AGAIN),
    "before a CALL_ONCE": model(([files.OPEN, files.READ], [], [files.LAST])),
    "does more than give constants": model(([*files.START, files.READ], [], [files.LAST]), COMPUTING),
    "'total' of the model passes on": model(
        ([*files.START, Operator("READ_VARIABLE", [files.HANDLE], WHOLE)], [], [WHOLE]), files.INITIALIZE
    ),
    "the dtype RESOURCE": model(([files.READ], [files.HANDLE], [files.LAST])),
    "variable tensors, other than": chain(Operator("NEG", [tensor("x", fields=files.IS_VARIABLE)], Y)),
    "a state that is no variable": files.lstm({19: tensor("c", shape=(1, 1))}),
    "peepholes": files.lstm({10: constant("peephole", np.float32([1]))}),
    "different scales": chain(
        Operator("TILE", [tensor("x", "int8", (2,), 1), constant("m", np.int32([1]))], tensor("y", "int8", (2,), 2))
    ),
    "quantized_bias_type": chain(
        Operator(
            "FULLY_CONNECTED",
            [tensor("x", "int16", (1, 1), 1), constant("w", np.int8([[1]]), 1)],
            tensor("y", "int16", (1, 1), 1),
            "FullyConnected",
            {4: byte(2)},
        )
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_not_be_honoured_is_refused(words):
    with pytest.raises((errors.InvalidGraph, errors.OutputMismatch), match=words):
        loaded(REFUSED[words])


@pytest.mark.parametrize(
    "levels",
    [
        (dense(2), compressed([0, 1, 2], [0, 2])),
        (dense(2), compressed([0, 3, 2], [0, 1])),
        (dense(2), compressed([0, 1, 1], [0])),
        (dense(1), compressed([0, 2], [0, 1])),
        (dense(2),),
    ],
    ids=["an index outside", "segments that fall", "a value too many", "another size", "a level too few"],
)
def test_a_damaged_sparse_tensor_is_refused(levels):
    with pytest.raises(errors.MalformedBody):
        loaded(densified((2, 2), [1, 2], [0, 1], [], *levels))


def test_a_small_file_cannot_unfold_without_bound():
    def twice(inner):
        yes = constant("yes", np.array(True))
        return [branch(yes, [X], [Y], inner, inner)], [X], [Y]

    for content in (
        densified((1, 2**30), [1], [0, 1], [], dense(1), compressed([0, 1], [0])),
        chain(Operator("NEG", [tensor("x", shape=(2**30,), fields=files.IS_VARIABLE)], Y)),
        model(*map(twice, range(1, 50)), files.NEGATED),
    ):
        with pytest.raises(errors.LimitExceeded):
            loaded(content, max_nodes=200, max_program_nodes=200)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("gather", [[1, 2], [-1]]),
        ("gather_nd", [[[1, 2]], [[0, 2]]]),
        ("embedding_lookup", [[1], [[1, 2]]]),
        ("slice", [[1, 2], [1], [2]]),
        ("mirror_pad", [[1, 2], [[2, 0]]]),
        ("range", [0, 3, -1]),
        ("transpose_conv", [[1, 2, 1, 1], *[np.ones((1, 1, 1, 1), np.float32)] * 2]),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_an_op_does_not_reach_outside_its_operand(op, inputs):
    with pytest.raises((errors.InvalidValue, errors.ShapeMismatch)):
        ops.call(f"tflite.{op}", *inputs)
