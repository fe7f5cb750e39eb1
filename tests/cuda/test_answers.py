"""Whole ops and graphs on cuda:0, against the conformance cases and the reference back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines import arrays, call_of, graph_of
from support.random_graphs import RandomGraph
from support.random_layers import LAYERS, Draw
from support.servers import in_process, post_msgpack, refusal
from support.tensors import (
    CASES,
    array_of,
    assert_same_bits,
    assert_same_values,
    moderate,
    random_bits,
    strided,
    unaligned,
    wire,
)
from tensorops.errors import InvalidValue, TensorOpsError
from tensorops.ops import catalogue, selftest
from tensorops.ops.backends.cuda import stream, structural
from tensorops.ops.catalogue import OPS
from tensorops.ops.ir.primitives import ALONG_AXES, LEAVES, Structural
from tensorops.ops.ir.value import place
from tensorops.ops.planning.groups import LARGEST_GROUP
from tensorops.ops.planning.plan import make_plan
from tensorops.ops.selftest.cases import CASES as RECORDED
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import Placement, Tensor

seeds = st.integers(0, 2**32).map(np.random.default_rng)
layouts = st.sampled_from([np.asarray, unaligned, strided])
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 16, 33, 0]), max_size=4).map(tuple)


def on_the_gpu(call):
    placed = {
        name: each._replace(placement=Placement("cuda:0")) if isinstance(each, Tensor) else each
        for name, each in call.inputs.items()
    }
    return call._replace(inputs=placed)


def agree(engine, call, compare=assert_same_bits):
    for actual, expected in zip(arrays(engine, on_the_gpu(call)), arrays(engine, call), strict=True):
        assert actual.flags.c_contiguous
        compare(actual, expected)


def evaluates(engine, expr, compare=assert_same_bits, **inputs):
    agree(engine, graph_of(engine, expr=expr, inputs=inputs), compare)


def test_every_structural_primitive_is_there():
    fused, on_the_host = {*ALONG_AXES, Structural.IOTA}, {Structural.LOOP, Structural.RESULT}
    assert set(structural.FUNCTIONS) == set(Structural) - LEAVES - fused - on_the_host


def test_conformance_cases(engine):
    """Those that are about placement, or declared outputs, never reach a back end."""
    cases = [case for case in CASES if case["expect"].get("error", "unpredictable_result") == "unpredictable_result"]
    for case in cases:
        call = on_the_gpu(call_of(engine, case["op"], *case["inputs"], **case.get("attrs", {})))
        if "error" in case["expect"]:
            with pytest.raises(TensorOpsError) as refused:
                engine.run(call)
            assert refused.value.code == case["expect"]["error"], case["id"]
        else:
            assert_same_bits(*arrays(engine, call), array_of(case["expect"]["outputs"][0]))
    assert len(cases) > 400


def test_the_recorded_calls(engine):
    recorded = selftest.recorded()
    for case in RECORDED:
        if case.is_quick or (case.dtype is DType.FLOAT64 and case.expr.startswith(("sum", "a @"))):
            call = on_the_gpu(graph_of(engine, expr=case.expr.strip(), inputs=case.inputs()))
            assert selftest.digest(engine, call) == recorded[case.name], case.name


def test_the_example_of_every_op(engine):
    for name, op in OPS.items():
        if not op.place:
            example = catalogue.example(op)
            agree(engine, call_of(engine, name, *example["inputs"], **example.get("attrs", {})), assert_same_values)


@settings(max_examples=200)
@given(st.data(), shapes, st.sampled_from(list(DType)))
def test_where_and_add_under_any_broadcast(engine, data, shape, dtype):
    def operand(dtype):
        own = [size if data.draw(st.integers(0, 3)) else 1 for size in shape][data.draw(st.integers(0, 1)) :]
        return data.draw(layouts)(random_bits(data.draw(seeds), dtype, own))

    c, x, y = operand(DType.BOOL), operand(dtype), operand(dtype)
    agree(engine, call_of(engine, "where", c, x, y))
    agree(engine, call_of(engine, "add", x, y))


FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} // {})", "(-{})", "maximum({}, {})"),
    *("where({} > {}, {}, {})", "astype({}, float32)", "({} + astype({}, int16))", "flip({})"),
]


def _grown(parts):
    return st.builds(lambda form, *terms: form.format(*terms), st.sampled_from(FORMS), parts, parts, parts, parts)


@settings(max_examples=20)
@given(_grown(st.recursive(st.sampled_from("xyz"), _grown)), st.sampled_from(list(DType)[1:]), seeds)
def test_random_fused_graphs(engine, expr, dtype, rng):
    x, y, z = (random_bits(rng, dtype, shape) for shape in ((7, 131), (131,), (7, 1)))
    evaluates(engine, expr, assert_same_values, x=x, y=y, z=z)


def test_random_graphs_of_views_reductions_scans_and_gathers(engine):
    for seed in range(150):
        graph = RandomGraph(seed, is_portable=True)
        expected = engine.backend.compile(make_plan(graph.results, engine.limits))(graph.inputs)
        place(graph.results, "cuda:0", ())
        for pair in zip(
            engine.devices.compile(make_plan(graph.results, engine.limits))(graph.inputs), expected, strict=True
        ):
            assert_same_values(*pair)


@pytest.mark.parametrize("name", ["Conv", "ConvInteger", "MaxPool", "NonMaxSuppression", "ScatterND", "Unique"])
def test_random_layers(engine, name):
    for seed in range(8):
        inputs, attrs, _ = LAYERS[name](Draw(np.random.default_rng(seed)))
        agree(engine, call_of(engine, f"onnx.{name}", *inputs, **attrs), assert_same_values)


def test_a_formula_too_long_for_one_kernel(engine):
    rng = np.random.default_rng(0)
    inputs = {f"x{n}": moderate(rng, DType.FLOAT32, (3, 9)) for n in range(LARGEST_GROUP + 2)}
    evaluates(engine, " - ".join(inputs), **inputs)


@pytest.mark.parametrize("dtype", [DType.UINT8, DType.FLOAT32])
def test_views(engine, dtype):
    x = random_bits(np.random.default_rng(0), dtype, (4, 6, 48))
    views = ["x[1:, ::-2, 1:]", "x[:, 2, 3::5]", "x[3, 5, 47]", "x[:, 4:2]", "reshape(x[..., ::2], shape=[-1, 8])"]
    views += ["permute_dims(x, axes=[2, 0, 1])", "broadcast_to(x[0, 0], shape=[3, 48])", "roll(x, shift=5, axis=2)"]
    for view in views:
        evaluates(engine, f"{view}, {view} + {view}", x=x)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if not dtype.is_half])
def test_structural_primitives(engine, dtype):
    """16-bit floats reach most of these as float32."""
    rng = np.random.default_rng(0)
    for shape, axis in (((4500,), 0), ((3, 70, 2), 1), ((5, 1), 1)):
        small, wild = moderate(rng, dtype, shape), random_bits(rng, dtype, shape)
        indices = rng.integers(0, shape[axis], (2, 9))
        for op in ("sum", "prod", "max", "min"):
            kept = {"dtype": dtype} if op in ("sum", "prod") and dtype is not DType.BOOL else {}
            x = np.sign(small + 0.125).astype(dtype.numpy) if op == "prod" and dtype.is_float else small
            agree(engine, call_of(engine, op, x, axis=axis, **kept), assert_same_values)
        for x in (small, wild):
            for op in ("argmax", "argmin", "sort", "argsort"):
                agree(engine, call_of(engine, op, x, axis=axis))
            for op in ("cumulative_sum", "cumulative_prod"):
                agree(engine, call_of(engine, op, x, axis=axis, dtype=dtype), assert_same_values)
            agree(engine, call_of(engine, "max", x, axis=axis), assert_same_values)
            agree(engine, call_of(engine, "top_k", x, k=min(shape[axis], 7), axis=axis))
            agree(engine, call_of(engine, "take", x, indices, axis=axis))
            for side in ("left", "right"):
                agree(engine, call_of(engine, "searchsorted", np.sort(x.ravel()), x, side=side))
        updates = random_bits(rng, dtype, np.take(wild, indices[0], axis).shape)
        if dtype is not DType.BOOL:
            agree(engine, call_of(engine, "scatter_add", wild, indices[0], updates, axis=axis), assert_same_values)
    for left, right in (((2, 1, 3, 4), (5, 4, 2)), ((4,), (3, 4, 2)), ((3, 4), (4,)), ((4,), (4,)), ((2, 0), (0, 3))):
        agree(
            engine,
            call_of(engine, "matmul", moderate(rng, dtype, left), moderate(rng, dtype, right)),
            assert_same_values,
        )


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_16_bit_scans_products_and_top_k(engine, dtype):
    x = (np.random.default_rng(0).random((3, 300)) + 0.5).astype(dtype.numpy)
    evaluates(engine, "cumulative_sum(x, axis=1), cumulative_prod(x, axis=1), round(x) @ round(x[0])", x=x)
    evaluates(engine, "top_k(x, k=9)", x=x)


@settings(max_examples=60)
@given(st.data(), shapes, seeds)
def test_fused_reductions_along_any_axes(engine, data, shape, rng):
    axes = data.draw(st.lists(st.sampled_from(range(len(shape))), unique=True)) if shape else []
    x, y = moderate(rng, DType.FLOAT32, shape), moderate(rng, DType.FLOAT32, shape[1:])
    evaluates(engine, f"sum(x * y, axis={axes}), any(x > y, axis={axes})", x=x, y=y)  # Sixteenths add up exactly.


@settings(max_examples=60)
@given(shapes, st.sampled_from([0, 0.01, 0.5, 1]), seeds, st.sampled_from(["argwhere", "onnx.NonZero"]))
def test_coordinates(engine, shape, density, rng, op):
    agree(engine, call_of(engine, op, np.asarray(rng.random(shape) < density)))


def test_shapes_that_depend_on_data(engine):
    x = moderate(np.random.default_rng(0), DType.FLOAT32, (9, 11))
    agree(engine, call_of(engine, "nonzero", x))
    evaluates(engine, "sum(argwhere(x > 1) * 2, axis=0)", x=x)


def test_an_index_out_of_range_is_refused_before_it_is_used(engine):
    with pytest.raises(InvalidValue):
        engine.run(on_the_gpu(call_of(engine, "take", np.arange(3.0), np.array([2**40]), axis=0)))
    agree(engine, call_of(engine, "take", np.arange(3.0), np.array([-1]), axis=0))


def test_any_non_zero_byte_is_true(engine):
    mask = np.array([0, 1, 2, 128, 255], np.uint8)
    (actual,) = arrays(engine, on_the_gpu(call_of(engine, "logical_not", mask.view(bool))))
    assert_same_bits(actual, mask == 0)


def test_tensors_larger_than_the_staging_buffer(engine, monkeypatch):
    monkeypatch.setattr(stream, "STAGING_BYTES", 1000)
    rng = np.random.default_rng(0)
    c, x, y = (random_bits(rng, dtype, 2777) for dtype in (DType.BOOL, DType.FLOAT32, DType.FLOAT32))
    agree(engine, call_of(engine, "where", c, x, y))


def test_a_resident_tensor_outlives_a_call_that_runs_out_of_memory(engine, tmp_path):
    x = np.arange(2**16, dtype=np.float32)
    with in_process(backend="reference", data_dir=tmp_path, cuda_memory_bytes=8 * x.nbytes) as http:
        post_msgpack(
            http, "/v1/ops/to_device", {"inputs": [wire(x)], "attrs": {"device": "cuda:0"}, "outputs": [{"store": "x"}]}
        ).raise_for_status()
        for times in (2, 4):
            http.post("/v1/ops/add_", json={"inputs": [{"ref": "x"}, {"ref": "x"}]}).raise_for_status()
            too_much = {"inputs": [{"ref": "x"}, {"dtype": "float32", "data": [[0]] * 9}]}
            refusal(http.post("/v1/ops/add", json=too_much), "limit_exceeded")
            assert_same_bits(array_of(http.get("/v1/tensors/x").json()), times * x)
