"""Calls that run together get the bits that they get alone."""

from collections import deque
from contextlib import nullcontext
from functools import partial
from math import inf
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import pytest

from support.batches import behind_the_first, whatever_the_size
from support.engines import ProgramRunner, compiling_engine
from tensorops.ops import cancellation
from tensorops.ops.backends.cpu.parallel import batching
from tensorops.schemas.errors import TensorOpsError

THREADS = 3
CALLER = SimpleNamespace(due=inf, waiting=nullcontext, note_batch=lambda size, waited: None)
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def engine():
    with whatever_the_size():
        yield compiling_engine(threads=THREADS)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def free(dtype, *shape):
    return {"dtype": dtype, "shape": [None, *shape]}


def served(program, x, flag=None):
    cancellation.abandoned.set(flag or cancellation.NEVER)
    with batching.on_behalf_of(CALLER):
        return program(x=x)[0]


@pytest.fixture(scope="module")
def encoder(engine):
    inputs = {"x": free("int64"), "words": floats(50, 300), "up": floats(300, 530), "down": floats(530, 9)}
    expr = "e = take(words, x, axis=0); h = tanh(e @ up + 1); ((h @ onnx.Transpose(h)) @ h) @ down"
    return ProgramRunner(engine, inputs=inputs, expr=expr)


def assert_as_alone(program, inputs):
    alone = [program(x=x)[0] for x in inputs]
    futures, sizes = behind_the_first(THREADS, [partial(served, program, x) for x in inputs])
    assert [each.result().tobytes() for each in futures] == [each.tobytes() for each in alone]
    assert sizes[:2] == [1, len(inputs) - 1]


def test_any_lengths_even_more_than_fill_a_tile(encoder):
    assert_as_alone(encoder, [rng.integers(0, 50, length) for length in (3, 7, 2, 90, 16, 100, 99, 5, 300, 7)])


def test_integers(engine):
    weights = rng.integers(-128, 128, (1100, 70), np.int8)
    program = ProgramRunner(engine, inputs={"x": free("uint8", 1100), "w": weights}, expr="onnx.MatMulInteger(x, w)")
    assert_as_alone(program, [rng.integers(0, 256, (rows, 1100), np.uint8) for rows in (2, 9, 3, 14)])


def test_convolutions_of_different_sizes(engine):
    inputs = {"x": {"dtype": "float32", "shape": [1, 8, None, None]}, "w": floats(40, 8, 3, 3)}
    program = ProgramRunner(engine, inputs=inputs, expr="onnx.Conv(x, w)")
    assert_as_alone(program, [floats(1, 8, *size) for size in ((5, 6), (6, 7), (9, 7), (5, 6), (7, 9), (5, 6))])


def test_a_call_that_is_cancelled_leaves_the_others_alone(encoder):
    inputs, flag = [rng.integers(0, 50, 6) for _ in range(4)], cancellation.Event()
    alone = [encoder(x=x)[0].tobytes() for x in inputs]
    calls = [partial(served, encoder, x, flag if place == 1 else None) for place, x in enumerate(inputs)]
    futures, _ = behind_the_first(THREADS, calls, flag.set)
    assert isinstance(futures.pop(1).exception(), cancellation.Abandoned)
    assert [each.result().tobytes() for each in futures] == [alone[0], *alone[2:]]


def test_an_error_after_the_shared_product_is_its_callers_own(engine):
    inputs = {"x": free("float32", 40), "w": np.eye(40, dtype=np.float32)}
    program = ProgramRunner(engine, inputs=inputs, expr="take([5, 6], astype(x @ w, 'int64'))")
    program(x=np.zeros((2, 40), np.float32))
    calls = [partial(served, program, np.full((2, 40), index, np.float32)) for index in (0, 7, 1)]
    (first, wrong, last), sizes = behind_the_first(THREADS, calls)
    assert (sizes, first.result().min(), last.result().min()) == ([1, 2], 5, 6)
    assert isinstance(wrong.exception(), TensorOpsError)


@pytest.mark.parametrize(
    ("seconds_left", "most_traffic", "size"),
    [([inf] * 5, 100, 5), ([inf] * 5, 3, 3), ([inf] * 5, 0, 1), ([500, *[inf] * 4], 100, 2), ([inf, inf, 100], 100, 2)],
)
def test_a_batch_is_capped_by_its_work_and_by_its_nearest_deadline(seconds_left, most_traffic, size):
    queue = deque(batching._Member(SimpleNamespace(traffic=1), perf_counter() + left) for left in seconds_left)
    assert len(batching._next_batch(queue, most_traffic, pace=100)) == size
