"""The compiler against the reference, bit for bit, on random graphs of views, reductions, scans and gathers.

Operands and results lie against pages that cannot be touched, so a kernel that strays past one ends the process.
"""

from functools import partial

import numpy as np
import pytest

from support.engines import AVX2, compiling_engine, evaluate
from support.random_expressions import RandomExpression
from support.random_graphs import RandomGraph, behind_a_fence, fenced
from support.tensors import assert_same_values
from tensorops.ops import reference as definitions
from tensorops.ops.backends import tiles
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import in_dependency_order
from tensorops.ops.planning import folding, summation
from tensorops.ops.planning.memory import peak_bytes
from tensorops.ops.planning.plan import make_plan
from tensorops.ops.reference import multiply_add, sorting
from tensorops.schemas import buffers


@pytest.fixture(autouse=True)
def _in_miniature(monkeypatch):
    """Small graphs then meet everything that is done to large ones."""
    monkeypatch.setattr(buffers, "empty", fenced)
    monkeypatch.setattr(summation, "_ALONG_ROWS", (512, 128))
    monkeypatch.setattr(summation, "_DOWN_COLUMNS", (40, 16))
    monkeypatch.setattr(summation, "_FITS_THE_CACHE", 256)
    monkeypatch.setattr(summation, "PRODUCT_BLOCK", 7)
    monkeypatch.setattr(multiply_add, "PRODUCT_BLOCK", 7)
    monkeypatch.setattr(folding, "LARGEST_FOLDED", 16)
    monkeypatch.setattr(sorting, "LONGEST_RUN", 64)
    monkeypatch.setattr(sorting, "_BATCH", 48)
    monkeypatch.setattr(tiles, "TILE_BYTES", 2048)
    monkeypatch.setattr(tiles, "_SHORTEST_ROW", 4)


def agree(engine, reference, seeds, steps=8, kinds=None):
    for seed in seeds:
        graph = RandomGraph(seed, steps, kinds=kinds)
        plan = make_plan(graph.results, reference.limits)
        results = engine.backend.compile(plan)(graph.inputs)
        for number, expected in enumerate(reference.backend.compile(plan)(graph.inputs)):
            assert results[number].flags.c_contiguous, seed
            assert not any(
                np.shares_memory(results[number], each) for each in (*results[:number], *graph.inputs.values())
            )
            try:
                assert_same_values(results[number], expected)
            except AssertionError as error:
                error.add_note(f"with the seed {seed}")
                raise


@pytest.mark.parametrize(("target", "seeds"), [(None, range(40)), (AVX2, range(40, 60))], ids=["host", "avx2"])
def test_compiled(reference, target, seeds):
    agree(compiling_engine(target), reference, seeds)


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, AVX2], ids=["host", "avx2"])
def test_many_more_compiled(reference, target):
    agree(engine := compiling_engine(target), reference, range(100, 600))
    agree(engine, reference, range(600, 650), steps=40)


def test_the_arena_keeps_live_values_apart_and_wastes_little(reference):
    for seed in range(300):
        plan = make_plan(RandomGraph(seed, 24).results, reference.limits)
        spans = {}
        for step in plan.steps:
            for result in (each for each in step.results if step.group and each in plan.memory.places):
                output, start, strides = plan.memory.places[result]
                stop = start + result.dtype.itemsize + sum(np.multiply(strides, np.subtract(result.shape, 1)))
                if output is None and stop - start == result.nbytes:
                    assert all(stop <= low or high <= start for low, high in spans.values()), seed
                    assert stop <= plan.memory.arena_bytes
                    spans[result] = start, stop
            for value in step.frees:
                spans.pop(value, None)
        assert plan.memory.arena_bytes <= 1.5 * peak_bytes(plan.steps) + 64 * len(plan.steps), seed


def test_uses_that_are_merged_and_then_merged_again_under_a_view(reference):
    agree(compiling_engine(), reference, [50339, 51339], steps=16, kinds=21)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 600), marks=pytest.mark.slow)], ids=str)
def test_expressions_give_what_numpy_does(tuned, seeds):
    for engine in (compiling_engine(), tuned):
        for each in map(RandomExpression, seeds):
            (result,) = evaluate(engine, each.text, **each.inputs)
            np.testing.assert_array_equal(result, each.expected, each.text, strict=True)


@pytest.mark.parametrize("dtype", ["i2", "f4", "i8"])
def test_a_reversed_part_is_not_read_where_it_is_masked_off(dtype):
    x, y = (behind_a_fence(np.ones((rows, 33), dtype), at_the_start=True) for rows in (33, 70))
    (result,) = evaluate(compiling_engine(), "flip(concat(x, y, axis=0), axis=1) + 1", x=x, y=y)
    assert (result == 2).all()


@pytest.mark.slow
def test_not_yet_compiled(tuned, reference):
    agree(tuned, reference, range(1000, 1200))


@pytest.mark.slow
def test_planning_changes_no_bit(reference):
    """The reference back end runs a plan too, so here that is held to the graph as it was built."""
    as_built = partial(definitions.function, limits=reference.limits)
    for seed in range(2000, 2400):
        graph = RandomGraph(seed)
        values = in_dependency_order(graph.results)
        inputs = [value for value in values if value.primitive is Structural.INPUT]
        with np.errstate(all="ignore"):
            expected = definitions.evaluator(graph.results, inputs, as_built)(
                *(graph.inputs[each.params["name"]] for each in inputs)
            )
        for pair in zip(
            reference.backend.compile(make_plan(graph.results, reference.limits))(graph.inputs), expected, strict=True
        ):
            assert_same_values(*pair)
