"""What a comparison reports, and that what it foretells from dtypes and shapes holds for values."""

import re
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

from support.random_calls import random_call
from tensorops import errors
from tensorops.ops import catalogue, descriptions
from tensorops.ops.comparing import departures, distance, families
from tensorops.ops.comparing.comparison import Comparison
from tensorops.ops.comparing.families import comparable_ops
from tensorops.schemas.comparing import CompareRequest, Tolerance
from tensorops.schemas.dtypes import DType
from tensorops.schemas.inputs import read_input

MASK, ROWS = np.array([True, False]), np.array([[1, 2], [3, 4]], np.int32)


@pytest.fixture
def compare(reference):
    def run(op=None, inputs=(), dry_run=False, **fields):
        request = CompareRequest(op=op, inputs=inputs if isinstance(inputs, dict) else list(inputs), **fields)
        read = partial(read_input, limits=reference.limits, need_data=False)
        comparison = Comparison(reference, request, read, dry_run=dry_run)
        comparison.prepare()
        return comparison.run()

    return run


def by_op(entries):
    return {entry["op"]: entry for entry in entries}


def data(reply, op):
    return reply["results"][op]["outputs"][0]["data"].tolist()


def f32(*values):
    return np.array(values, np.float32)


def test_rows_columns_or_a_refusal(compare):
    reply = compare("where", [MASK, ROWS, 0 * ROWS])
    assert (reply["agree"], reply["baseline"]) == (False, "numpy.where")
    assert (data(reply, "tflite.select"), data(reply, "onnx.Where")) == ([[1, 2], [0, 0]], [[1, 0], [3, 0]])
    found = by_op(reply["differences"])
    assert set(found) == {"tosa.select", "tosa.select@1.1", "tflite.select", "tflite.select@2.4", "nd4j.where"}
    rows = found["tflite.select"]
    assert (rows["kind"], rows["count"], rows["first_index"], rows["max_ulps"]) == ("values", 2, [0, 1], 3)
    assert re.fullmatch(r"tflite.select picks whole rows.*whereas numpy.where .* picks columns\.", rows["rule"])
    assert found["tosa.select"]["kind"] == "refusal"
    assert reply["results"]["tosa.select"]["error"]["code"] == "rank_mismatch"


def test_dtypes_and_shapes_alone_show_who_accepts_and_what_they_mean(compare):
    def kinds(mask, shape):
        inputs = [{"dtype": "bool", "shape": mask}, *[{"dtype": "float32", "shape": shape}] * 2]
        reply = compare("tflite.select", inputs, ops=["tflite.select", "onnx", "tosa.select"])
        assert all("data" not in out for each in reply["results"].values() for out in each.get("outputs", ()))
        return {entry["op"]: entry["kind"] for entry in reply["differences"]}

    assert kinds([3], [3, 3]) == {"onnx.Where": "meaning", "tosa.select": "refusal"}
    assert kinds([3], [3, 4]) == {"onnx.Where": "refusal", "tosa.select": "refusal"}
    assert kinds([3, 3], [3, 3]) == {}


def test_equal_bits_agree_even_where_the_meanings_could_part(compare):
    assert compare("add", [ROWS, ROWS])["agree"]
    assert by_op(compare("add", [ROWS, ROWS], dry_run=True)["differences"]).keys() == {"tosa.add"}
    assert compare("add", [ROWS, 2**31 - 1])["results"]["tosa.add"]["error"]["code"] == "unpredictable_result"


def test_when_all_refuse_they_do_not_agree(compare):
    reply = compare("add", [np.ones(2, "f4"), np.ones(3, "f4")])
    assert (reply["agree"], reply["baseline"], len(reply["differences"])) == (False, None, len(reply["results"]))


def test_dtype_and_shape_differences_name_their_rule(compare):
    promoted = by_op(compare("where", [MASK, ROWS[0], f32(0.5, 1)])["differences"])["nd4j.where"]
    assert promoted["kind"] == "dtype"
    assert "is cast to the dtype of `x`" in promoted["rule"]
    layout = by_op(compare("where", [ROWS])["differences"])["onnx.NonZero"]
    assert (layout["kind"], layout["against"]) == ("shape", "numpy.argwhere")
    assert "a row for each axis" in layout["rule"]


def test_operands_and_attrs_go_by_any_forms_names(compare):
    assert compare("select", {"cond": MASK, "X": ROWS[0], "rhs": 0})["agree"]
    for op, inputs, attrs in [
        ("permute_dims", [ROWS], {"axes": [1, 0]}),
        ("tosa.transpose", [ROWS], {"perms": [1, 0]}),
        ("tflite.transpose", [ROWS, [1, 0]], None),
    ]:
        reply = compare(op, inputs, attrs=attrs)
        assert (reply["agree"], len(reply["results"]), data(reply, "popxl.transpose")) == (True, 6, [[1, 3], [2, 4]])
    reply = compare("cast", [f32(1.5, 300)], attrs={"to": "int8"})
    assert [data(reply, op) for op in ("onnx.Cast", "tosa.cast", "tflite.cast")] == [[1, 44], [2, 127], [1, 127]]


def test_an_attr_that_one_form_has_is_named_as_the_cause(compare):
    reply = compare("add", [f32(-1), f32(0)], attrs={"fused_activation_function": "RELU"})
    ((op, found),) = by_op(reply["differences"]).items()
    assert op == "tflite.add"
    assert "fused_activation_function" in found["rule"]


def test_departures_are_those_that_the_inputs_trigger(compare):
    def notes(*inputs, **fields):
        return {(each["op"], each["note"], each["certain"]) for each in compare("add", inputs, **fields)["departures"]}

    assert notes(f32(1), f32(2)) == set()
    ((op, note, certain),) = notes(f32(3e38), f32(3e38))
    assert (op, "clamp infinities" in note, certain) == ("tflite.add", True, True)
    assert ["XNNPACK" in note for _, note, _ in notes(f32(1e-40), 0)] == [True]
    assert {certain for *_, certain in notes(*[{"dtype": "float32", "shape": [2]}] * 2)} == {False}
    assert {op for op, *_ in notes(*[np.ones(1, DType.BFLOAT16.numpy)] * 2)} == {"onnx.Add"}


def test_every_departure_is_of_an_op_and_in_its_notes():
    for system in (departures.litert, departures.tosa, departures.onnxruntime, departures.source_only):
        for departure in system.DEPARTURES:
            assert all(departure.text in descriptions.describe(catalogue.OPS[op])["notes"] for op in departure.ops)


def test_a_devices_result_is_judged(compare):
    near = np.nextafter(f32(2, 4), f32(2, 9))

    def verdict(observed, **fields):
        return compare("tosa.add", [f32(1, 2), f32(1, 2)], observed=observed, **fields)["observed"]

    exact = verdict(near)
    assert (exact["passes"], exact["matches"]) == (False, [])
    assert {(each["count"], *each["first_index"], each["max_ulps"]) for each in exact["differences"]} == {(1, 1, 1)}
    for tolerance in ({"ulps": 1}, {"atol": 1e-6}, {"rtol": 2e-7}):
        assert verdict(near, tolerance=tolerance)["passes"]
    assert not verdict(near, tolerance={"rtol": 1e-8})["passes"]
    assert verdict([2, 4])["passes"]
    assert verdict(np.array([2.0, 4.0]))["differences"][0]["kind"] == "dtype"
    columns = compare("tflite.select", [MASK, ROWS, 0], observed=[[1, 0], [3, 0]])["observed"]
    assert (columns["passes"], "onnx.Where" in columns["matches"]) == (False, True)
    assert compare("tosa.clz", [ROWS], observed=[[31, 30], [30, 29]])["observed"]["passes"]


def test_an_expression_is_rewritten_in_each_dialect(compare):
    reply = compare(expr="where(c, x + 1, 0)", inputs={"c": MASK, "x": ROWS})
    assert (data(reply, "tflite"), data(reply, "onnx")) == ([[2, 3], [0, 0]], [[2, 0], [4, 0]])
    assert reply["results"]["tflite"]["ops"] == ["tflite.add", "tflite.select"]
    assert "picks whole rows" in by_op(reply["differences"])["tflite"]["rule"]
    assert "(tosa.select)" in reply["results"]["tosa"]["error"]["detail"]
    reply = compare(expr="sum(clip(reshape(x, shape=[4]), 2, 3), axis=0)", inputs={"x": ROWS.astype("f4")})
    assert (reply["agree"], data(reply, "onnx"), reply["results"]["onnx"]["ops"][-1]) == (True, 10, "onnx.ReduceSum")


def test_a_dialect_that_lacks_an_op_says_so_and_does_not_count(compare):
    reply = compare(expr="x // -2", inputs={"x": ROWS}, observed=ROWS // -2)
    assert list(reply["results"]) == reply["observed"]["matches"] == ["numpy", "tflite"]
    assert reply["lacking"] == {dialect: ["numpy.floor_divide"] for dialect in ("onnx", "tosa", "nd4j", "popxl")}
    assert reply["results"]["tflite"]["ops"] == ["tflite.floor_div"]
    assert compare(expr="x + -(2 * 3)", inputs={"x": ROWS})["lacking"] == {}
    assert compare(expr="median(x)", inputs={"x": f32(1, 2, 3)}, observed=2)["observed"]["matches"] == ["numpy"]


@pytest.mark.parametrize(
    ("expr", "ops", "reason"),
    [
        ("median(x) + 1", None, "onnx has no form of numpy.median"),
        ("x // 2", ["numpy", "tosa"], "tosa has no form of numpy.floor_divide"),
        ("x // 2", ["onnx"], "onnx has no form of numpy.floor_divide"),
        ("onnx.Neg(x)", None, "no plain op"),
    ],
)
def test_one_dialect_alone_is_not_said_to_agree(compare, expr, ops, reason):
    with pytest.raises(errors.InvalidRequest, match=reason):
        compare(expr=expr, inputs={"x": ROWS}, ops=ops)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"op": "wher"}, errors.UnknownOp),
        ({"op": "tosa.clz", "inputs": [ROWS]}, errors.InvalidRequest),
        ({"op": "add", "expr": "x"}, errors.InvalidRequest),
        ({"op": "add", "inputs": [1, 2], "ops": ["onnx.Mul"]}, errors.InvalidRequest),
        ({"op": "add", "inputs": [1, 2], "attrs": {"axis": 0}}, errors.InvalidRequest),
        ({"op": "add", "inputs": {"x1": 1, "A": 2}}, errors.InvalidRequest),
        ({"op": "add", "inputs": {"x2": 1}}, errors.ArityMismatch),
        ({"op": "add", "inputs": [1, None]}, errors.InvalidTensor),
        ({"op": "add", "inputs": [1, 2], "tolerance": {"ulps": 1}}, errors.InvalidRequest),
        ({"op": "add", "inputs": [1, 2], "observed": 3, "tolerance": {"ulp": 1}}, errors.InvalidRequest),
        ({"op": "add", "inputs": [1, {"dtype": "int8", "shape": [1]}], "observed": 3}, errors.InvalidTensor),
        ({"expr": "x", "inputs": [1]}, errors.InvalidRequest),
    ],
)
def test_bad_requests(compare, fields, error):
    with pytest.raises(error):
        compare(**fields)


def test_each_example_runs_in_two_dialects_or_more(compare):
    for entry in comparable_ops():
        inputs = entry.example["inputs"]
        reply = compare(entry.name, inputs, attrs=entry.example["attrs"])
        assert len({op.partition(".")[0] for op, each in reply["results"].items() if "outputs" in each}) > 1, entry.name


def test_ops_of_one_name_are_in_one_family():
    by_name = defaultdict(list)
    for op in catalogue.OPS.values():
        by_name[op.unversioned_name.partition(".")[2].lower().replace("_", "")].append(op)
    shared = [op for ops in by_name.values() if len({op.dialect for op in ops}) > 1 for op in ops]
    only_a_name = {"numpy.nonzero", "onnx.Sum", "onnx.Mean"}  # with onnx.NonZero, and with reductions
    only_a_name |= {"onnx.Pack", "onnx.Unpack", "tflite.pack", "tflite.unpack"}  # of bits, and of tensors
    other_operands = {"numpy.top_k", "onnx.TopK", "numpy.pad", "onnx.Pad", "numpy.einsum", "onnx.Einsum"}
    other_operands |= {"onnx.Identity", "onnx.Resize", "onnx.Resize@10", "onnx.Scatter", "onnx.Slice"}
    other_operands |= {"onnx.Clip@6", "onnx.Pad@2", "onnx.Cast@packed", "numpy.bernoulli", "onnx.Bernoulli"}
    in_both_domains = ("Attention", "RotaryEmbedding", "QuantizeLinear", "DequantizeLinear", "Gelu")
    other_operands |= {f"{dialect}.{name}" for dialect in ("onnx", "ort") for name in in_both_domains}
    other_operands |= {f"tosa.{name}" for name in ("concat", "gather", "identity", "pad", "resize", "scatter", "slice")}
    other_operands |= {f"tosa.{name}" for name in ("argmax", "matmul", "reduce_max", "reduce_min", "reduce_sum")}
    other_operands |= {"tosa.conv2d", "tosa.depthwise_conv2d", "tosa.max_pool2d", "tflite.max_pool_2d", "tflite.pad"}
    other_operands |= {"tflite.conv_2d", "tflite.depthwise_conv_2d", "tflite.mean", "tflite.softmax"}
    lite = "zeros_like expand_dims squeeze tile arg_max arg_min sum log_softmax leaky_relu prelu elu gelu hard_swish "
    lite += "gather gather_nd one_hot reduce_prod reduce_max reduce_min reduce_all reduce_any cumsum range shape split "
    other_operands |= {f"tflite.{name}" for name in f"{lite} slice depth_to_space space_to_depth".split()}
    beside = "LeakyRelu PRelu Elu Gelu HardSwish GatherND OneHot Shape Split DepthToSpace SpaceToDepth"
    other_operands |= {"numpy.zeros_like", "tosa.reduce_all", "tosa.reduce_any", *(f"onnx.{n}" for n in beside.split())}
    assert {op.name for op in shared if not families.families_of(op)} == only_a_name | other_operands


@pytest.mark.parametrize("family", families.FAMILIES[: -len(families._STRUCTURAL)], ids=lambda family: family.name)
@pytest.mark.slow
def test_forms_said_to_mean_the_same_give_the_same_values(compare, family):
    rng = np.random.default_rng(0)
    for number in range(12):
        op = family.forms[-1 - number % len(family.forms)].op
        with np.errstate(all="ignore"):
            inputs, attrs = random_call(rng, op)
        inputs = inputs[:1] if family is families.COORDINATES else inputs
        if "dtype" in (form := family.form_of(op)).names:
            attrs = {form.names["dtype"]: list(DType)[number].value}
        foretold, actual = (compare(op.name, inputs, dry_run, attrs=attrs) for dry_run in (True, False))
        if foretold["baseline"] == actual["baseline"]:
            parted = [each for each in actual["differences"] if each["op"] not in by_op(foretold["differences"])]
            shared_refusal = "outputs" not in actual["results"][foretold["baseline"] or op.name]
            assert shared_refusal or not [each for each in parted if each.get("max_ulps") != 0]


@pytest.mark.parametrize(
    ("dtype", "a", "b", "ulps"),
    [
        ("f4", 1, 1 + 2**-22, 2),
        ("f2", -6e-8, 6e-8, 2),
        (DType.BFLOAT16.numpy, 1, 2, 128),
        ("f4", 0.0, -0.0, 0),
        ("f4", np.nan, 1, None),
        ("f8", -np.inf, np.inf, 2 * 0x7FF0 << 48),
        ("i8", -(2**63), 2**63 - 1, 2**64 - 1),
        ("u8", 2**64 - 1, 2**64 - 2, 1),
        (bool, True, False, 1),
    ],
)
def test_units_of_last_place(dtype, a, b, ulps):
    found = distance.measure(np.array(a, dtype), np.array(b, dtype))
    assert (found["count"], found["first_index"], found.get("max_ulps")) == (1, [], ulps)


def test_a_tolerance_forgives_no_nan_and_no_rounded_integer():
    assert distance.measure(f32(np.nan, 0.0), -f32(np.nan, 0.0), Tolerance()) is None
    assert distance.measure(f32(np.nan), f32(1), Tolerance(ulps=2**63, atol=1e38))["count"] == 1
    assert distance.measure(f32(1), f32(np.inf), Tolerance(rtol=0.1))["count"] == 1
    assert distance.measure(np.array([2**62]), np.array([2**62 + 1]), Tolerance(atol=0.5))["count"] == 1


def test_differences_are_counted_across_blocks():
    a = np.zeros((3, 2**16), np.int8)
    b = a.copy()
    b[1, 5], b[2, 0] = 3, -7
    assert distance.measure(a, b) == {"count": 2, "first_index": [1, 5], "max_ulps": 7}
