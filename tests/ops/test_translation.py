"""Every translation gives its source's bits."""

from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.engines import arrays, graph_of, run
from support.random_calls import ACTIVATIONS, pick, shape_beside, some_shape, values
from support.tensors import assert_same_bits, assert_same_values
from tensorops import errors
from tensorops.ops import catalogue
from tensorops.ops.comparing import families
from tensorops.ops.comparing.translation import TARGETS, translate
from tensorops.schemas.comparing import TranslateRequest
from tensorops.schemas.dtypes import DType, in_order
from tensorops.schemas.inputs import read_input

SOURCES = [
    (form.op, count)
    for family, count in ((families.SELECT, 3), (families.COORDINATES, 1), (families.ADD, 2))
    for form in family.forms
]


def translated(engine, op, to, inputs, **attrs):
    described = [{"dtype": x.dtype.name, "shape": list(x.shape)} if isinstance(x, np.ndarray) else x for x in inputs]
    request = TranslateRequest(op=op, to=to, inputs=described, attrs=attrs)
    return translate(engine, request, partial(read_input, limits=engine.limits, need_data=False))


def run_translated(engine, op, to, inputs, **attrs):
    graph = translated(engine, op, to, inputs, **attrs)
    assert {node["op"].partition(".")[0] for node in graph["nodes"]} == {to}
    named = dict(zip(catalogue.find(op).by_name, inputs, strict=False))
    (result,) = arrays(engine, graph_of(engine, inputs=named, **graph))
    return result


def random_operands(rng, op, count):
    shape, shared = some_shape(rng), pick(rng, in_order(op.operands[count - 1].dtypes))
    inputs = []
    for position, operand in enumerate(op.operands[:count]):
        is_mask, is_strict = count != 2 and position == 0, op.unversioned_name in ("tflite.select", "nd4j.where")
        may_mix = is_mask or (op.dialect in ("numpy", "nd4j") and rng.random() < 0.4)
        dtype = pick(rng, in_order(operand.dtypes)) if may_mix else shared
        own = (pick(rng, [shape, shape[:1]]) if is_mask else shape) if is_strict else shape_beside(rng, shape)
        is_bare = position == count - 1 > 0 and rng.random() < 0.1
        inputs.append(1 if is_bare else values(rng, dtype, own, pick(rng, ["bits", "edges", "moderate"])))
    return inputs


@pytest.mark.parametrize(("op", "count"), SOURCES, ids=lambda each: getattr(each, "name", each))
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
@pytest.mark.slow
def test_a_translation_equals_its_source(reference, op, count, seed):
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        inputs = random_operands(rng, op, count)
    attrs = {"fused_activation_function": pick(rng, ACTIVATIONS)} if op.name == "tflite.add" else {}
    try:
        expected = run(reference, op.name, *inputs, **attrs)
    except errors.Unprocessable:
        assume(False)
    for to in TARGETS:
        try:
            actual = run_translated(reference, op.name, to, inputs, **attrs)
        except errors.Untranslatable:
            assert to not in ("numpy", "onnx", op.dialect)
        else:
            (assert_same_values if count == 2 else assert_same_bits)(actual, expected)


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize(("op", "count"), SOURCES, ids=lambda each: getattr(each, "name", each))
def test_ordinary_operands_translate_between_all_dialects(reference, op, count, to):
    mask, x = np.array([[True, False], [False, True]]), np.array([[1, 2], [3, 4]], np.float32)
    inputs = {1: [mask], 2: [x, x], 3: [mask, x, -x]}[count]
    if count == 1 and to in ("tosa", "popxl"):
        with pytest.raises(errors.Untranslatable, match="depends on data"):
            translated(reference, op.name, to, inputs)
    else:
        assert_same_bits(run_translated(reference, op.name, to, inputs), run(reference, op.name, *inputs))


@pytest.mark.parametrize("to", TARGETS)
def test_a_row_mask_still_picks_rows(reference, to):
    x = np.array([[1, 2], [3, 4]], np.int32)
    assert run_translated(reference, "tflite.select", to, [np.array([True, False]), x, 0]).tolist() == [[1, 2], [0, 0]]


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16, DType.INT32, DType.INT64])
def test_a_sum_still_wraps_in_tosa(reference, dtype):
    low, high = dtype.bounds
    x = np.array([low, low + 1, -1, 0, 1, high - 1, high], dtype.numpy)
    assert_same_bits(run_translated(reference, "onnx.Add", "tosa", [x[:, None], x]), x[:, None] + x)


@pytest.mark.parametrize(
    ("op", "to", "inputs", "reason"),
    [
        ("onnx.Add", "tosa", [np.ones(2, "u1")] * 2, "cast from uint8"),
        ("onnx.Add", "tflite", [np.ones(2, "f8")] * 2, "neither float64"),
        ("onnx.Add", "tosa", [np.ones((1,) * 7, "f4")] * 2, "rank 6 at most"),
        ("onnx.Add", "tosa", [np.ones(0, "f4")] * 2, "size-0"),
        ("onnx.Where", "popxl", [np.ones(2, bool), *[np.ones(2, DType.BFLOAT16.numpy)] * 2], "bits of a NaN"),
        ("nd4j.where", "tosa", [np.ones(2, bool), np.ones(2, "i4"), np.ones(2, "f4")], "saturates"),
        ("onnx.Mul", "tosa", [np.ones(2, "f4")] * 2, "only the select, coordinates and add"),
    ],
)
def test_a_refusal_says_why(reference, op, to, inputs, reason):
    with pytest.raises(errors.Untranslatable, match=reason):
        translated(reference, op, to, inputs)


def test_a_call_that_its_own_dialect_refuses_keeps_that_refusal(reference):
    with pytest.raises(errors.RankMismatch, match=r"^tosa\.add"):
        translated(reference, "tosa.add", "onnx", [np.ones(2, "f4"), np.ones((2, 2), "f4")])
