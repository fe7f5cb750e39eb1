"""Fusing and compiling change the speed and the memory, and never the answer."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines import arrays, compile_for, engine_with, graph_of
from support.servers import wait_for
from support.tensors import assert_close, assert_same_bits, assert_same_values, moderate, random_bits, strided
from tensorops.ops.backends.cpu import kernel_cache, specs
from tensorops.schemas.dtypes import NUMERIC, DType, in_order

CHAIN = "where(x + y > z, (x + y) * z, x - z)"
EXACT_FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} // {})", "(-{})", "abs({})", "maximum({}, {})"),
    *("where({} > {}, {}, {})", "where({} == {}, {}, 1)", "astype({}, float32)", "({} + astype({}, int16))"),
]
INEXACT_FORMS = ["tanh({})", "sigmoid({})", "cos({})", "({} * {})", "({} + {})", "where(x > y, {}, {})"]


def expressions(forms):
    def grow(parts):
        return st.builds(lambda form, *terms: form.format(*terms), st.sampled_from(forms), parts, parts, parts, parts)

    return grow(st.recursive(st.sampled_from(["x", "y", "z"]), grow, max_leaves=16))


@st.composite
def graphs(draw, forms, fill):
    rng, dtype = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from(in_order(NUMERIC)))
    shape = draw(st.sampled_from([(4099,), (2100, 3), (3, 7, 3301)]))
    shapes = [shape, draw(st.sampled_from([shape, shape[-1:]])), draw(st.sampled_from([shape, (*shape[:-1], 1), ()]))]
    layout = draw(st.sampled_from([np.asarray, strided]))
    inputs = {name: layout(fill(rng, dtype, own)) for name, own in zip("xyz", shapes, strict=True)}
    return {"expr": draw(expressions(forms)), "inputs": inputs}


def drawn(strategy, count):
    found = []

    @settings(max_examples=count)
    @given(strategy)
    def collect(example):
        found.append(example)

    collect()
    return found


def test_random_graphs_agree_exactly_fused_unfused_and_in_the_reference(tuned, reference):
    hot = engine_with()
    calls = [graph_of(hot, **request) for request in drawn(graphs(EXACT_FORMS, random_bits), 60)]
    assert max(len(formula.instructions) for formula in compile_for(hot, calls)) > 5
    for call in calls:
        (expected,) = arrays(reference, call)
        assert_same_values(*arrays(tuned, call), expected)
        assert_same_values(*arrays(hot, call), expected)


@pytest.mark.parametrize("ending", ["{}", "sum({}, axis=0)"])
def test_warming_up_changes_no_bit_of_an_inexact_graph(tuned, reference, ending):
    hot = engine_with()
    for request in (requests := drawn(graphs(INEXACT_FORMS, moderate), 20)):
        request["expr"] = ending.format(f"abs({request['expr']})")
    calls = [graph_of(hot, **request) for request in requests]
    compile_for(hot, calls)
    for request, call in zip(requests, calls, strict=True):
        (cold,) = arrays(tuned, call)
        assert_same_bits(*arrays(hot, call), cold)
        additions = 0 if ending == "{}" else len(request["inputs"]["x"])
        assert_close(cold, *arrays(reference, call), scale=1, additions=additions)


@pytest.mark.parametrize("shape", [(9, 2**15 + 1), (2, 3, 5, 13_109)])
def test_warming_up_changes_no_bit_of_a_reduction_over_large_layers(tuned, reference, shape):
    hot, rng = engine_with(), np.random.default_rng(0)
    inputs = {"x": rng.normal(size=shape).astype("f4"), "y": rng.normal(size=shape[-1]).astype("f4")[::-1]}
    axes = list(range(len(shape) // 2))
    expr = f"sum(x * y, {axes}), prod(x, {axes}), max(x - y, {axes}), count_nonzero(x > y, {axes}), all(x > -2, {axes})"
    call = graph_of(hot, expr=expr, inputs=inputs)
    hot.backend.warm_up()
    for _ in range(40):
        hot.run(call)
    hot.backend.warm_up()
    assert len(hot.backend.kernels) >= len(specs.COMMON) + 5
    for compiled, cold, expected in zip(*(arrays(engine, call) for engine in (hot, tuned, reference)), strict=True):
        assert_same_bits(compiled, cold)
        assert_close(compiled, expected, scale=4)


@settings(max_examples=100)
@given(graphs(EXACT_FORMS, random_bits))
def test_many_more_graphs_agree_unfused(tuned, reference, request_):
    call = graph_of(tuned, **request_)
    assert_same_values(*arrays(tuned, call), *arrays(reference, call))


@pytest.mark.parametrize("expr", [CHAIN, "sum(exp(x - y) * z)", "mean(astype(x, float64) * y)"])
def test_a_chain_needs_no_full_size_intermediates(tuned, expr):
    x = np.ones(2**22, np.float32)
    call = graph_of(tuned, expr=expr, inputs={"x": x, "y": x, "z": x})
    assert tuned.prepare(call).plan.most_bytes <= x.nbytes
    tracemalloc.start()
    try:
        tuned.run(call)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2  # The result's own buffer is not traced.
    finally:
        tracemalloc.stop()


def test_a_long_chain_is_cut_into_kernels_of_bounded_length(reference):
    engine, x = engine_with(), np.arange(5000, dtype=np.int32)
    call = graph_of(engine, expr="x" + " + x * 3" * 400, inputs={"x": x})
    assert all(len(formula.instructions) <= specs.LONGEST_FORMULA for formula in compile_for(engine, [call]))
    assert_same_bits(*arrays(engine, call), x * 1201)


class TestKernelCache:
    x = np.arange(kernel_cache.HOT_WORK // 2, dtype=np.float32)

    def chain(self, engine, expr=CHAIN):
        return arrays(engine, graph_of(engine, expr=expr, inputs={"x": self.x, "y": self.x, "z": 7}))[0]

    @pytest.mark.slow
    def test_a_hot_graph_is_compiled_in_the_background_and_kept(self, tmp_path):
        engine = engine_with(cache_dir=tmp_path)
        cold = self.chain(engine)
        assert len(engine.backend.kernels) == 0
        wait_for(lambda: self.chain(engine) is not None and len(engine.backend.kernels) >= 2)
        engine.backend.kernels.load_all([])
        assert_same_bits(self.chain(engine), cold)

        restarted = engine_with(cache_dir=tmp_path)
        assert_same_bits(self.chain(restarted), cold)
        assert len(restarted.backend.kernels) == 2  # the chain's loop, and `walk`

    def test_kernels_are_keyed_on_structure_not_on_sizes_or_constants(self):
        engine = engine_with()
        calls = [graph_of(engine, expr=f"x * {n} + 0.5", inputs={"x": np.ones(n, "f4")}) for n in (3000, 4000)]
        assert len(compile_for(engine, calls)) == 1

    def test_past_the_cap_nothing_more_is_loaded(self, tuned):
        for _ in range(4):
            self.chain(tuned, "x * y - z")
        tuned.backend.kernels.load_all([])
        assert len(tuned.backend.kernels) == len(specs.COMMON)

    @pytest.mark.slow
    def test_a_damaged_file_is_compiled_again(self, tmp_path):
        engine_with(cache_dir=tmp_path).backend.kernels.load_all(specs.COMMON[2:3])
        (file,) = tmp_path.rglob("*.o")
        file.write_bytes(file.read_bytes()[:-100])
        cache = engine_with(cache_dir=tmp_path).backend.kernels
        cache.load_all(specs.COMMON[2:3])
        assert len(cache) == 1

    def test_an_unusable_folder_does_not_stop_compiling(self, tmp_path):
        (tmp_path / "file").touch()
        cache = engine_with(cache_dir=tmp_path / "file").backend.kernels
        cache.load_all(specs.COMMON[2:3])
        assert len(cache) == 1

    def test_numpy_goes_on_when_the_compiler_fails(self, tmp_path, monkeypatch, caplog):
        monkeypatch.setattr(kernel_cache, "_COMPILER", "no_such_module")
        engine = engine_with(cache_dir=tmp_path)
        engine.backend.warm_up()
        assert "compiling failed" in caplog.text
        assert_same_bits(self.chain(engine, "x + y"), self.x * 2)


def test_without_hardware_for_float16_numpy_does_its_arithmetic(monkeypatch):
    monkeypatch.setattr(specs, "_IS_X86", True)
    monkeypatch.setattr(specs, "host", lambda: ("x86-64", "+sse2"))
    engine, x = engine_with(), np.ones(5000, DType.FLOAT16.numpy)
    (step,) = engine.prepare(graph_of(engine, expr="x + x", inputs={"x": x})).plan.steps
    assert not specs.compilable(step.result)
