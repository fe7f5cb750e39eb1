"""diff of a float model against its quantised or half-precision twin."""

import gc
import re
import weakref
from functools import cache, partial
from itertools import islice

import numpy as np
import pytest
from onnx import numpy_helper

from support import planting, twins
from support.diffs import MODELS, arrays_in, definition_at, diff_of, engine
from tensorops.ops.diffing import likeness
from tensorops.ops.diffing.diff import Diff
from tensorops.ops.diffing.quantization import Values
from tensorops.ops.diffing.rules import INHERITED
from tensorops.ops.local import LoadedProgram
from tensorops.ops.programs import Program
from tensorops.schemas import errors
from tensorops.schemas.diffing import DiffRequest
from tensorops.schemas.inputs import read_input

SAMPLES = twins.images(4)
X = SAMPLES[0]
FLOAT = twins.definition(twins.convnet())
CONV1, RELU1, POOL, CONV2, RELU2, CONV3, SUM, FLAT, Y = range(9)
VISION = definition_at(MODELS / "vision_int8.tflite")
STEPS = arrays_in("vision_int8.inputs.npz")["x"]


@cache
def int8(**stretched):
    return twins.definition(twins.quantised(twins.convnet(), SAMPLES, stretched))


@cache
def healthy():
    return diff_of(FLOAT, [X], int8())


def decibels(signal, other):
    return 10 * np.log10(np.square(signal, dtype=float).sum() / np.square(signal - other, dtype=float).sum())


def column(reply, field):
    return [layer[field] for layer in reply["layers"]]


def test_each_layer_meets_its_own_counterpart_with_or_without_names():
    matched = ["conv1.exact", "relu1.steps", "pool.steps", "conv2.exact", "relu2.steps", "conv3.steps", "sum.steps"]
    assert column(healthy(), "matched") == [*matched, "flat.steps", "y.real"]
    assert column(diff_of(FLOAT, [X], planting.anonymous(int8())), "sqnr_db") == column(healthy(), "sqnr_db")
    assert (healthy()["agree"], set(column(healthy(), "rule"))) == (False, {None, INHERITED})


def test_the_figures_are_those_of_the_real_values():
    reply, (own, other) = diff_of(FLOAT, [X], int8(relu2=0.25)), (FLOAT, int8(relu2=0.25))
    own, other = (LoadedProgram(each).run([X], all_tensors=True) for each in (own, other))
    for layer in (reply["layers"][place] for place in (RELU1, RELU2, SUM, Y)):
        a, b = (each.ravel().astype(float) for each in (own[layer["tensor"]], other[f"{layer['tensor']}.real"]))
        assert layer["sqnr_db"] == pytest.approx(decibels(a, b))
        assert layer["cosine"] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
        assert layer["max_abs"] == abs(a - b).max()
        ends = layer["histogram"]["low"], layer["histogram"]["high"]
        assert layer["histogram"]["counts"] == np.histogram(a, 32, ends)[0].tolist()
    clipping = reply["layers"][RELU2]
    top = clipping["range"][1]
    assert clipping["saturated"] == (own["relu2"] > top * 255.5 / 255).mean() > 0.05
    assert clipping["own_sqnr_db"] == pytest.approx(
        decibels(own["relu2"], np.rint(own["relu2"].clip(0, top) / top * 255) * top / 255), abs=1e-3
    )


@pytest.mark.parametrize(
    ("stretched", "node", "words"),
    [({"relu2": 0.25}, RELU2, "result's range, 0 to .* clips"), ({"conv3": 32}, CONV3, "wastes 9.* of its steps")],
)
def test_a_poor_range_is_blamed_once_and_what_mending_it_gains_is_told(stretched, node, words):
    reply = diff_of(FLOAT, [X], planting.anonymous(int8(**stretched)))
    worst, second = (reply["layers"][each] for each in reply["worst"][:2])
    assert (worst["node"], worst["own_sqnr_db"] < 15, second["own_sqnr_db"] > 30) == (node, True, True)
    assert reply["layers"][node + 1]["sqnr_db"] < 20
    assert [each["node"] for each in reply["layers"] if "range" in (each["rule"] or "")] == [node]
    assert re.search(words, worst["rule"])
    gained = healthy()["outputs"][0]["sqnr_db"] - reply["outputs"][0]["sqnr_db"]
    assert worst["gain_db"] == pytest.approx(gained, abs=4)
    assert gained > 12 > 1 > second["gain_db"]


def test_an_input_that_clips_counts_toward_the_first_layer():
    reply = diff_of(FLOAT, [X], int8(x=0.25))
    assert reply["worst"][0] == CONV1
    assert reply["layers"][CONV1]["rule"].startswith("Its input's range")


def test_a_channel_that_dominates_is_named():
    model = twins.convnet()
    (tensor,) = (each for each in model.graph.initializer if each.name == "conv2.1")
    weights = numpy_helper.to_array(tensor) * np.float32([1, 1, 1, 1, 1, 60, 1, 1])[:, None, None, None]
    tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    rules = column(diff_of(twins.definition(model), [X], twins.definition(twins.quantised(model, SAMPLES))), "rule")
    assert rules[CONV2].startswith("In its weights, channel 5 dominates")
    assert rules[RELU2].startswith("In its result, channel 5 dominates")


def test_the_quantised_model_may_come_first():
    reply = diff_of(int8(relu2=0.25), [X], FLOAT)
    worst = next(each for each in reply["layers"] if each["node"] == reply["worst"][0])
    assert (worst["tensor"], worst["matched"], "clips" in worst["rule"]) == ("relu2.steps", "relu2", True)
    matched = [name for name in column(reply, "matched") if name]
    assert len(set(matched)) == len(matched) == 9


@pytest.mark.parametrize("is_quantised_input", [False, True])
def test_onnx_meets_tflite_with_the_channels_elsewhere(is_quantised_input):
    model, image = twins.definition(twins.channels_first(VISION)), STEPS.transpose(0, 3, 1, 2)
    reply = diff_of(model, [image if is_quantised_input else (image + np.float32(3)) * np.float32(0.05)], VISION)
    assert [name for name in column(reply, "matched") if name] == list(arrays_in("vision_int8.npz"))
    assert [each["op"] for each in reply["layers"] if not each["matched"]] == ["onnx.Conv"] * 2  # fused with a ReLU
    assert reply["layers"][0]["count"] == 0
    assert min(filter(None, column(reply, "own_sqnr_db"))) > 20


def test_real_inputs_are_quantised_for_the_first_model_too():
    real = (STEPS + np.float32(3)) * np.float32(0.05)
    for given in (real, real.astype(np.float64), real.tolist()):
        assert diff_of(VISION, [given], observed=arrays_in("vision_int8.npz"))["agree"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", planting.FAULTS)
def test_a_fault_in_tflite_is_found_from_onnx(fault):
    model, image = twins.channels_first(VISION), STEPS.transpose(0, 3, 1, 2)
    planted = (planting.in_tflite(VISION, fault, np.random.default_rng(seed)) for seed in range(30))
    replies = ((diff_of(twins.definition(model), [image], faulty), number) for faulty, number in planted)
    suffering = list(islice((each for each in replies if each[0]["outputs"][0]["sqnr_db"] < 20), 2))
    assert [reply["worst"][0] in [(1, 2), (3, 4), (5,), (12,)][number] for reply, number in suffering] == [True] * 2


def test_half_precision_that_overflows():
    own = {"inputs": {"x": {"dtype": "float32"}}, "expr": "a = x * 3; b = a * 30000; b / 30000"}
    reply = diff_of(own, [X], own | {"inputs": {"x": {"dtype": "float16"}}})
    assert (reply["worst"][0], reply["layers"][1]["sqnr_db"], reply["layers"][0]["sqnr_db"] > 60) == (1, -200, True)


def scaled(scale):
    return {"expr": "y = astype(x * 4, int8); y", "outputs": ["y"], "quantization": {"y": {"scale": scale, "axis": 1}}}


def second_result_scaled(scale):
    nodes = [{"name": "steps", "op": "astype", "inputs": ["x"], "attrs": {"dtype": "int8"}}]
    nodes += [
        {
            "name": "a",
            "op": "onnx.Split",
            "inputs": ["steps"],
            "attrs": {"axis": 2, "num_outputs": 2},
            "outputs": ["a", "y"],
        }
    ]
    return {"inputs": ["x"], "nodes": nodes, "outputs": ["y"], "quantization": {"y": {"scale": scale}}}


@pytest.mark.parametrize("tolerance", [None, {"min_sqnr_db": 20}, {"atol": 0.2}])
@pytest.mark.parametrize(
    ("own", "other", "words"),
    [
        ("y = x + 1; y", "y = x + 1; reshape(y, shape=[1, -1])", "The other side gives float32 [1, 432]"),
        ("y = x + 1; y", "y = x + 1; y[0]", "The other side gives float32 [3, 12, 12]"),
        ("y = x + 1; y", "y = x + 1; permute_dims(y, axes=[0, 2, 3, 1])", "The other side gives"),
        ("y = x + 1; y, y * 2", "y = x + 1; z = y * 2; y", "Only this side has the output"),
        ("y = x + 1; y", "y = x + 1; y, y", "Only the other side has the output"),
        ("x", "x * 2", ""),
        ("x + 1", "where(x == max(x), nan, x + 1)", ""),
        (scaled(1), scaled(2), ""),
        (scaled([1, 1, 1]), scaled([1, 2, 1]), ""),
        (*(second_result_scaled(scale) for scale in (1, 2)), ""),
    ],
)
def test_models_whose_outputs_differ_never_agree(own, other, words, tolerance):
    models = [{"expr": each} if type(each) is str else each for each in (own, other)]
    reply = diff_of(models[0], [X], models[1], tolerance=tolerance)
    assert not reply["agree"]
    assert any(not each["agree"] and (each["rule"] or "").startswith(words) for each in reply["outputs"])
    assert reply["first"] or not reply["layers"]


def test_outputs_agree_by_real_value_in_any_dtype():
    assert diff_of(scaled(0.5), [X], {"expr": "trunc(x * 4) / 2"})["agree"]
    assert diff_of({"expr": "argmax(x)"}, [X], {"expr": "astype(argmax(x), int32)"})["agree"]
    assert not diff_of({"expr": "x + 0"}, [np.int64([2**60 + 1])], {"expr": "astype(x, float64)"})["agree"]
    for size in (1e-200, 1e200):
        reply = diff_of({"expr": "x * 1"}, [np.full(3, size)], {"expr": "x * 1.1"}, tolerance={"min_sqnr_db": 21})
        assert (reply["agree"], reply["outputs"][0]["sqnr_db"]) == (False, pytest.approx(20))


def test_a_least_ratio_judges_the_outputs_alone():
    ratio = healthy()["outputs"][0]["sqnr_db"]
    passed, failed = (diff_of(FLOAT, [X], int8(), tolerance={"min_sqnr_db": ratio + more}) for more in (0, 0.01))
    assert (passed["agree"], passed["first"], failed["agree"], failed["first"]["node"]) == (True, None, False, CONV1)
    with pytest.raises(errors.InvalidRequest, match="has none of them"):
        diff_of({"expr": "y = x + 1; y * 2"}, [X], observed={"y": X}, tolerance={"min_sqnr_db": 1})


def test_samples_add_up_and_a_batch_is_taken_row_by_row():
    reply = diff_of(FLOAT, [], int8(), samples=[[np.concatenate(SAMPLES[:2])], {"x": SAMPLES[2][0]}, [SAMPLES[3]]])
    own, other = (
        np.stack([program.run([each])[name] for each in SAMPLES])
        for program, name in ((LoadedProgram(FLOAT), "y"), (LoadedProgram(int8()), "y.real"))
    )
    last = reply["layers"][Y]
    assert (reply["samples"], last["size"], last["count"], last["shape"]) == (4, 40, (own != other).sum(), [1, 10])
    assert last["sqnr_db"] == reply["outputs"][0]["sqnr_db"] == pytest.approx(decibels(own, other))
    assert (last["max_abs"], sum(last["histogram"]["other"])) == (abs(own.astype(float) - other).max(), 40)


def test_samples_may_differ_in_size_and_one_that_differs_is_named():
    samples = [[np.arange(size, dtype=np.float32)] for size in (3, 9, 4)]
    reply = diff_of({"expr": "y = x + 1; y * 2"}, [], {"expr": "y = minimum(x + 1, 8); y * 2"}, samples=samples)
    assert (reply["agree"], reply["outputs"][0]["agree"]) == (False, False)
    assert reply["first"]["places"][0] | {"value": 0, "other": 0} == {"index": [8], "sample": 1, "value": 0, "other": 0}


def test_a_sample_is_let_go_once_the_next_has_run():
    programs, limits = [Program(each, engine().limits) for each in (FLOAT, int8())], engine().limits
    diff, kept = Diff(engine(), DiffRequest(against="other"), *programs, partial(read_input, limits=limits)), []
    for given in SAMPLES[:3]:
        kept.append(weakref.ref(copy := given.copy()))
        for sample in diff.read([copy]):
            diff.add(sample)
    gc.collect()
    assert [each() is None for each in kept] == [True, True, False]


def test_a_node_is_not_paired_with_its_own_input():
    def model(middle):
        net = twins.Builder()
        x = middle(net, net.add("Exp", "first", "x"))
        return twins.definition(net.model([1, 3, 12, 12], net.add("ReduceSum", "y", x)))

    tiny = model(lambda net, x: net.add("Add", "nudged", x, np.float32(1e-3)))
    for other in (model(lambda net, x: net.add("Identity", "same", x)), model(lambda net, x: x)):
        nudged = diff_of(tiny, [X], other)["layers"][1]
        assert [nudged[field] for field in ("matched", "sqnr_db", "cosine", "own_sqnr_db", "saturated")] == [None] * 5


def dense(ending, is_fused):
    """A layer on a sequence. Fused, it is a Gemm between reshapes, as onnxruntime's optimiser leaves it."""
    net, (weights, bias) = twins.Builder(), np.split(twins.images(1, (13, 12))[0], [12])
    if is_fused:
        product = net.add("Gemm", "gemm", net.add("Reshape", "rows", "x", np.int64([-1, 12])), weights, bias)
        x = net.add("Reshape", "back", product, np.int64(X.shape))
    else:
        x = net.add("Add", "biased", net.add("MatMul", "product", "x", weights), bias)
    for op, *others in ending:
        x = net.add(op, op, x, *others)
    return twins.definition(net.model(X.shape, x))


@pytest.mark.parametrize("ending", [[], [("Transpose",), ("Tanh",)], [("Add", "x"), ("Tanh",)]])
def test_a_fused_bias_is_no_difference(ending):
    for is_fused in (False, True):
        assert diff_of(dense(ending, is_fused), [X], dense(ending, not is_fused), tolerance={"atol": 1e-4})["agree"]


def test_a_product_does_not_take_a_copy_of_its_rounded_relu():
    net, weights = twins.Builder(), twins.images(1, (4, 3, 3, 3))[0]
    x = net.add("Flatten", "flat", net.add("Relu", "relu", net.add("Conv", "conv", "x", weights)))
    model = net.model(X.shape, net.add("Tanh", "y", x))
    reply = diff_of(twins.definition(model), [X], twins.definition(twins.quantised(model, [X])))
    assert column(reply, "matched") == ["conv.exact", "relu.steps", "flat.steps", "y.real"]


@pytest.mark.parametrize("x", [np.array(2, np.float32), np.full(3, np.nan, np.float32)])
def test_a_quantised_scalar_or_nothing_but_nan(x):
    net = twins.Builder()
    model = net.model(x.shape, net.add("Exp", "y", net.add("Neg", "negated", "x")))
    twin = twins.quantised(model, [np.full_like(x, 3)])
    reply = diff_of(twins.definition(model), [x], twins.definition(twin))
    assert (reply["agree"], any("inf" in (rule or "") for rule in column(reply, "rule"))) == (False, False)


def test_one_cause_whichever_model_comes_first():
    inputs, (tflite, tosa) = (
        [*arrays_in("dense_int8.inputs.npz").values()],
        map(definition_at, sorted(MODELS.glob("dense_int8.t*"))),
    )
    twice = [
        each | {"attrs": each["attrs"] | {"rounding_mode": "DOUBLE_ROUND"}} if each["op"] == "tosa.rescale" else each
        for each in tosa["nodes"]
    ]
    inputs = [np.random.default_rng(1).integers(-128, 128, (40, *inputs[0].shape), np.int8)]
    samples = [[each] for each in inputs[0][:6]]
    firsts = [
        diff_of(a, [], b, samples=samples)["first"]
        for a, b in ((tflite, tosa | {"nodes": twice}), (tosa | {"nodes": twice}, tflite))
    ]
    once, double = (
        "rounds once, after a multiply in float64",
        "rounds twice, after a fixed-point multiply and again after the shift",
    )
    assert [each["rule"] for each in firsts] == [
        f"This node {a}, whereas the other side {b}." for a, b in ((once, double), (double, once))
    ]
    assert firsts[0]["own_count"] == firsts[1]["own_count"] > 0


@pytest.mark.parametrize("scale", [0, -1, 1e39, [], [1, 2]])
def test_a_stated_scale_that_makes_no_sense_is_left_out(scale):
    assert diff_of(scaled(scale), [X], scaled(scale))["layers"][0]["range"] is None


def test_a_lost_relu_is_blamed_after_a_folded_normalisation():
    own, other, step = twins.Builder(), twins.Builder(), np.float32(1 / 16)
    x, steps = "x", other.add("QuantizeLinear", "steps", "x", *(given := (step, np.int8(0))))
    for n, weights in enumerate(np.random.default_rng(0).integers(-9, 9, (2, 3, 3, 1, 1), np.int8)):
        x = own.add("Mul", f"norm{n}", own.add("Conv", f"conv{n}", x, weights * step * 4), np.float32(0.25))
        x, grid = own.add("Relu", f"relu{n}", x), (step, np.int8(-128 * n))
        steps = other.add("QLinearConv", f"layer{n}", steps, *given, weights, *given, *grid)
    ends = own.add("Tanh", "y", x), other.add("Tanh", "y", other.add("DequantizeLinear", "real", steps, *grid))
    first, second = (twins.definition(net.model(X.shape, end)) for net, end in zip((own, other), ends, strict=True))
    reply = diff_of(first, [X], second)
    assert reply["layers"][reply["worst"][0]]["tensor"] == "relu0"


def test_a_wrong_bias_is_blamed_though_the_right_one_changes_little():
    def model(bias, has_copy=False):
        net, weights = twins.Builder(), np.random.default_rng(0).standard_normal((16, 16), np.float32)
        x = net.add("Identity", "copy", "x") if has_copy else "x"
        layer = net.add("Add", "layer", net.add("MatMul", "product", x, weights), bias)
        y = net.add("Tanh", "y", net.add("Sub", "centred", layer, np.float32(0.1)))
        return twins.definition(net.model((4, 16), y))

    x, bias = np.random.default_rng(1).standard_normal((4, 16), np.float32), np.linspace(-1, 1, 16, dtype=np.float32)
    reply = diff_of(model(bias / 100), [x], model(bias * 2, has_copy=True))
    assert [layer["matched"] for layer in reply["layers"]][:2] == ["product", "layer"]
    assert [reply["layers"][node]["tensor"] for node in reply["worst"]] == ["layer"]


def test_rounding_is_no_reason_to_move_a_near_match():
    """The mean of `shifted` varies little, so float16 spoils it far more than it does the mean of the squares."""

    def model(dtype):
        net = twins.Builder()
        x = "x" if dtype is np.float32 else net.add("Cast", "halves", "x", to=10)
        shifted = net.add("Add", "shifted", x, dtype(20))
        centred = net.add("Sub", "centred", shifted, net.add("ReduceMean", "mean", shifted, np.int64([1])))
        spread = net.add("ReduceMean", "spread", net.add("Mul", "squares", centred, centred), np.int64([1]))
        return twins.definition(net.model((16, 64), net.add("Cast", "y", net.add("Div", "z", centred, spread), to=1)))

    x = np.random.default_rng(0).standard_normal((16, 64), np.float32)
    reply = diff_of(model(np.float32), [x], model(np.float16))
    assert [layer["matched"] for layer in reply["layers"]] == [layer["tensor"] for layer in reply["layers"]]


@pytest.mark.parametrize("is_twin_first", [False, True])
def test_a_step_that_changes_less_than_its_rounding_is_not_taken_for_its_neighbour(is_twin_first):
    def model(is_rounded):
        net, grid = twins.Builder(), (np.float32(1 / 64), np.int8(0))
        x = net.add("Tanh", "first", "x")
        if is_rounded:
            x = net.add("DequantizeLinear", "real", net.add("QuantizeLinear", "steps", x, *grid), *grid)
        x = net.add("Add", "shifted", x, np.float32(1e-3))
        return twins.definition(net.model(X.shape, net.add("Exp", "y", net.add("Sin", "last", x))))

    reply = diff_of(model(is_twin_first), [X], planting.anonymous(model(not is_twin_first)))
    assert [layer["op"] for layer in reply["layers"] if layer["matched"]][1:] == ["onnx.Add", "onnx.Sin", "onnx.Exp"]


def test_zeros_are_not_near_whatever_is_small():
    assert likeness.distance(Values(X / 1000), Values(X * 0)) == 1
