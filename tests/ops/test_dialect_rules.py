"""Rules that the conformance cases leave out, and sweeps over the whole catalogue."""

import re

import numpy as np
import pytest

from support.op_cases import Case, all_cases
from support.tensors import assert_same_bits
from tensorops import errors, ops
from tensorops.ops import catalogue, descriptions
from tensorops.ops.op import Role
from tensorops.schemas.dtypes import DType

MASK, ROWS = np.array([True, False]), np.array([[1, 2], [3, 4]], np.int32)


def test_a_vector_picks_rows_or_columns_or_is_refused():
    zeros = np.zeros_like(ROWS)
    for op in ("tflite.select", "tflite.select@2.4", "nd4j.where"):
        assert ops.call(op, MASK, ROWS, zeros).tolist() == [[1, 2], [0, 0]]
    for op in ("onnx.Where", "tflite.select_v2", "popxl.where", "where"):
        assert ops.call(op, MASK, ROWS, zeros).tolist() == [[1, 0], [3, 0]]
    with pytest.raises(errors.RankMismatch, match=r"tosa.select: cond, then_val and else_val need equal ranks.*; add"):
        ops.call("tosa.select", MASK, ROWS, zeros)


@pytest.mark.parametrize(
    ("op", "accepting", "mask", "x", "error"),
    [
        ("tosa.select", "tosa.select@1.1", MASK, np.ones(2, "i8"), errors.DTypeUnsupported),
        ("tosa.select@1.1", "tosa.select", MASK, np.ones(2, "f8"), errors.DTypeUnsupported),
        ("tflite.select", "tflite.select@2.4", MASK, np.ones(2, "f2"), errors.DTypeUnsupported),
        ("tflite.select", "tflite.select@2.4", np.array(True), ROWS, errors.ShapeMismatch),
    ],
)
def test_a_refusal_names_the_version_that_accepts(op, accepting, mask, x, error):
    with pytest.raises(error, match=f"or call {accepting}, which accepts"):
        ops.call(op, mask, x, x)
    assert_same_bits(ops.call(accepting, mask, x, x), x)


def test_no_version_is_named_when_none_accepts():
    with pytest.raises(errors.DTypeUnsupported) as refused:
        ops.call("tosa.select", MASK, np.ones(2, "u2"), np.ones(2, "u2"))
    assert "@" not in refused.value.detail


@pytest.mark.parametrize("op", ["tflite.select", "tosa.select", "nd4j.where", "onnx.Where", "popxl.where"])
def test_a_bare_scalar_takes_the_dtype_and_shape_beside_it(op):
    mask = np.array([[True, True], [False, False]])
    assert_same_bits(ops.call(op, mask, ROWS, 9), np.array([[1, 2], [9, 9]], np.int32))
    assert_same_bits(ops.call(op, mask, 9.0, ROWS), np.array([[9, 9], [3, 4]], np.int32))
    for misfit in (0.5, 2**31, True):
        with pytest.raises(errors.InvalidTensor):
            ops.call(op, mask, ROWS, misfit)


def test_bare_scalars_beside_a_row_mask_or_alone():
    assert ops.call("tflite.select", MASK, 0, ROWS).tolist() == [[0, 0], [3, 4]]
    assert ops.call("tflite.select", MASK, 1, 0).tolist() == [1, 0]
    assert ops.call("onnx.Add", 1, 0.5) == 1.5
    assert ops.call("tflite.add", np.ones((1,) * 9, "f4"), 1).shape == (1,) * 9


def test_a_numeric_condition_is_true_when_not_zero():
    mask = np.array([np.nan, 0.5, 256, 1e-45, -0.0], np.float32)
    for op in ("where", "popxl.where", "nd4j.where"):
        assert ops.call(op, mask, [1] * 5, [0] * 5).tolist() == [1, 1, 1, 1, 0]


def test_a_rank_0_value_has_no_rows():
    one = np.array(1, np.int32)
    for op in ("tflite.select", "tflite.select@2.4", "nd4j.where"):
        assert ops.call(op, np.array(True), one, one).shape == ()
        with pytest.raises(errors.ShapeMismatch):
            ops.call(op, [True], one, one)


def test_coordinates_of_a_scalar():
    shapes = [ops.call(op, np.array(1.0)).shape for op in ("argwhere", "nd4j.where", "onnx.NonZero")]
    assert shapes == [(1, 0), (1, 0), (0, 1)]


def test_add_in_place_changes_no_operand_and_never_grows():
    x = np.ones(2, np.float32)
    assert_same_bits(ops.call("add_", x, np.array([0.5, 1e-9])), np.array([1.5, 1], np.float32))
    assert x.tolist() == [1, 1]
    with pytest.raises(errors.ShapeMismatch, match="never grows"):
        ops.call("add_", x, np.ones((1, 2)))
    with pytest.raises(errors.DTypeMismatch):
        ops.call("add_", ROWS, x)


def test_errors_come_in_the_promised_order():
    def on(device, dtype, shape):
        return {"data": np.ones(shape, dtype), "device": device}

    for error, inputs in [
        (errors.ArityMismatch, [on("ipu:0", "u1", 0), on("ipu:1", "f4", [1] * 7), 1]),
        (errors.PlacementMismatch, [on("ipu:0", "u1", 0), on("ipu:1", "f4", [1] * 7)]),
        (errors.DTypeUnsupported, [on("cpu", "f4", 0), on("cpu", "u1", [1] * 7)]),
        (errors.DTypeMismatch, [on("cpu", "i4", 0), on("cpu", "f4", [1] * 7)]),
        (errors.RankExceeded, [on("cpu", "f4", 0), on("cpu", "f4", [1] * 7)]),
        (errors.RankMismatch, [on("cpu", "f4", 0), on("cpu", "f4", [1, 1])]),
        (errors.ShapeMismatch, [on("cpu", "f4", 0), on("cpu", "f4", 1)]),
    ]:
        with pytest.raises(error):
            ops.call("tosa.add", *inputs)


def test_before_opset_13_softmax_spans_the_trailing_axes():
    x = np.zeros((1, 2, 2), np.float32)
    assert ops.call("onnx.Softmax", x, axis=1).ravel().tolist() == [0.5] * 4
    assert ops.call("onnx.Softmax@11", x).ravel().tolist() == [0.25] * 4
    assert ops.call("onnx.LogSoftmax@11", x).ravel() == pytest.approx([np.log(0.25)] * 4)
    assert ops.call("onnx.Hardmax@11", x).ravel().tolist() == [1, 0, 0, 0]


def test_onnx_integer_division_truncates_and_refuses_zero():
    assert ops.call("onnx.Div", [7, -7, -(2**63)], [2, 2, -1]).tolist() == [3, -3, -(2**63)]
    for op in ("onnx.Div", "onnx.Mod"):
        with pytest.raises(errors.InvalidValue):
            ops.call(op, [1, 2], [1, 0])


@pytest.mark.parametrize("op", catalogue.OPS.values(), ids=catalogue.OPS)
@pytest.mark.slow
def test_each_op_runs_its_example_and_refuses_each_undeclared_dtype(op):
    entry = descriptions.describe(op)
    inputs, attrs = entry["example"]["inputs"], entry["example"].get("attrs", {})
    assert entry["summary"].endswith(".")
    assert ops.call(op.name, *inputs, **attrs) is not None
    for position, operand in enumerate(op.operands[: len(inputs)]):
        for dtype in set(DType) - operand.dtypes:
            given = inputs[position]
            wrong = np.ones(np.shape(given["data"] if isinstance(given, dict) else given), dtype.numpy)
            with pytest.raises(errors.DTypeUnsupported, match=f"{re.escape(op.name)}: {operand.name}"):
                ops.call(op.name, *inputs[:position], wrong, *inputs[position + 1 :], **attrs)
    assert all(
        operand["decides_shape"] == (own.role is Role.CONSTANT)
        for operand, own in zip(entry["operands"], op.operands, strict=True)
    )


def ops_without_a_passing_case(cases):
    """Runs every case here, so the count needs nothing from other tests or other workers."""
    passed = set()
    for case in cases:
        try:
            result = ops.call(case.op, *case.inputs, **case.attrs)
            for actual, expected in zip(result if type(result) is tuple else [result], case.expected, strict=True):
                case.assert_matches(actual, expected)
                passed |= {case.op} if actual.size or case.op == "onnx.SequenceEmpty" else set()
        except Exception as failure:
            failure.add_note(f"in a case of {case.op}")
            raise
    return catalogue.OPS.keys() - passed


@pytest.mark.slow
def test_every_op_has_cases():
    """An op counts once it has run and matched a result from outside. support/op_cases.py has the sources."""
    assert ops_without_a_passing_case(all_cases()) == set()


def test_an_op_counts_only_through_a_case_that_it_passes():
    case = Case("numpy.abs", [np.array([-1])], {}, [np.array([1])], assert_same_bits)
    assert ops_without_a_passing_case([case]) == catalogue.OPS.keys() - {"numpy.abs"}
    assert "numpy.abs" in ops_without_a_passing_case([case._replace(inputs=[ROWS[:0]], expected=[ROWS[:0]])])
    with pytest.raises(AssertionError):
        ops_without_a_passing_case([case._replace(expected=[np.array([-1])])])
