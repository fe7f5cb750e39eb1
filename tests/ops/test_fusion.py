"""Fusing and compiling change the speed and the memory, and never the answer."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines import arrays, compiling_engine, evaluate, graph_of
from support.tensors import assert_same_bits, assert_same_values, moderate, random_bits, strided
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import NUMERIC, in_order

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


@pytest.mark.slow
def test_random_graphs_agree_exactly_fused_unfused_and_in_the_reference(tuned, reference):
    hot = compiling_engine()
    calls = [graph_of(hot, **request) for request in drawn(graphs(EXACT_FORMS, random_bits), 60)]
    for call in calls:
        (expected,) = arrays(reference, call)
        assert_same_values(*arrays(tuned, call), expected)
        assert_same_values(*arrays(hot, call), expected)


@pytest.mark.parametrize("ending", ["{}", "sum({}, axis=0)"])
@pytest.mark.slow
def test_warming_up_changes_no_bit_of_an_inexact_graph(tuned, reference, ending):
    hot = compiling_engine()
    for request in drawn(graphs(INEXACT_FORMS, moderate), 20):
        call = graph_of(hot, **request | {"expr": ending.format(f"abs({request['expr']})")})
        (cold,) = arrays(tuned, call)
        assert_same_bits(*arrays(hot, call), cold)
        assert_same_bits(*arrays(reference, call), cold)


@pytest.mark.parametrize("shape", [(9, 2**15 + 1), (2, 3, 5, 13_109)])
def test_warming_up_changes_no_bit_of_a_reduction_over_large_layers(tuned, reference, shape):
    hot, rng = compiling_engine(), np.random.default_rng(0)
    inputs = {"x": rng.normal(size=shape).astype("f4"), "y": rng.normal(size=shape[-1]).astype("f4")[::-1]}
    axes = list(range(len(shape) // 2))
    expr = f"sum(x * y, {axes}), prod(x, {axes}), max(x - y, {axes}), count_nonzero(x > y, {axes}), all(x > -2, {axes})"
    call = graph_of(hot, expr=expr, inputs=inputs)
    for compiled, cold, expected in zip(*(arrays(engine, call) for engine in (hot, tuned, reference)), strict=True):
        assert_same_bits(compiled, cold)
        assert_same_bits(compiled, expected)


@pytest.mark.slow
@settings(max_examples=100)
@given(graphs(EXACT_FORMS, random_bits))
def test_many_more_graphs_agree_unfused(tuned, reference, request_):
    call = graph_of(tuned, **request_)
    assert_same_values(*arrays(tuned, call), *arrays(reference, call))


@pytest.mark.parametrize("expr", [CHAIN, "sum(exp(x - y) * z)", "mean(astype(x, float64) * y)"])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.slow
def test_a_chain_needs_no_full_size_intermediates(tuned, expr, is_compiled, monkeypatch):
    engine, x = compiling_engine() if is_compiled else tuned, np.ones(2**24, np.float32)
    call = graph_of(engine, expr=expr, inputs={"x": x, "y": x, "z": x})
    assert engine.prepare(call).plan.most_bytes <= x.nbytes
    monkeypatch.setattr(buffers, "empty", np.empty)  # tracemalloc cannot see the pool's mapped memory.
    tracemalloc.start()
    try:
        (result,) = arrays(engine, call)
        assert result.nbytes <= tracemalloc.get_traced_memory()[1] < result.nbytes + x.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("key", [":3", "7", "5:", "::-6", "4:6"])
@pytest.mark.parametrize("part", ["y", "y * 2", "sort(y)", "cumulative_sum(y)", "concat(y[:2], x[:3])"])
@pytest.mark.slow
def test_a_slice_that_leaves_out_a_part_of_a_concatenation(reference, tuned, part, key):
    inputs = {"x": np.arange(5.0), "y": np.arange(9.0, 4, -1)}
    names = {**vars(np), **inputs, "concat": lambda *parts: np.concat(parts)}
    expected = np.asarray(eval(expr := f"concat(x, {part})[{key}] + 1", names))
    for engine in (reference, tuned, compiling_engine()):
        assert_same_bits(*evaluate(engine, expr, **inputs), expected)
