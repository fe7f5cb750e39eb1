"""Weights are prepared a piece at a time, which changes no byte and takes little memory."""

import tracemalloc

import numpy as np
import pytest

from support.engines import ProgramRunner, engine_with
from support.packed_models import model_of, random_codes
from tensorops.ops.backends import pieces
from tensorops.ops.backends.cpu.commands import Commands
from tensorops.ops.backends.cpu.target import host
from tensorops.ops.backends.weights import Preparation, Weights
from tensorops.ops.importers.onnx import definition_of
from tensorops.ops.ir.shapes import row_major

ENGINE = engine_with(backend="reference")
QUANTIZED = "q = QuantizeLinear(x, s, u) a = DequantizeLinear(q, s, u) b = DequantizeLinear(w, s, z) y = MatMul(a, b)"
SCALES = {"s": np.float32(1), "u": np.uint8(3), "z": np.int8(0)}
N_BITS = "y = com.microsoft.MatMulNBits<K = {}, N = {}, bits = 4, block_size = 32>(x, w, s)"
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.random(shape, np.float32)


def preparations_of(nodes, shape, weights, owner=None):
    content = model_of(f"(float{list(shape)} x) => (y) {{ {nodes} }}", **weights).SerializeToString()
    plan = ProgramRunner(ENGINE, owner, **definition_of(content, {}, ENGINE.limits)).plan(x=floats(*shape))
    strides = [row_major(each.shape, each.dtype.itemsize) for each in plan.inputs]
    commands = Commands(plan, plan.memory, strides, host(), 1, packs=True).by_step.values()
    return [base for command in commands if command for base in command.bases if isinstance(base, Preparation)]


@pytest.mark.parametrize(
    ("nodes", "shape", "weights"),
    [
        ("y = MatMul(x, w)", (2, 67), {"w": floats(67, 71)}),
        ("y = Gemm<transB = 1>(x, w)", (2, 67), {"w": floats(71, 67)}),
        ("y = MatMul(x, w)", (3, 2, 9), {"w": floats(3, 9, 71)}),
        ("y = Conv(x, w)", (1, 5, 6, 6), {"w": floats(70, 5, 3, 3)}),
        ("y = Conv<group = 70>(x, w)", (1, 70, 6, 6), {"w": floats(70, 1, 3, 3)}),
        ("m = ReduceMax(w) v = Div(w, m) y = MatMul(x, v)", (2, 67), {"w": floats(67, 71)}),
        ("v = Mul(w, w) y = Add(x, v)", (67, 71), {"w": floats(67, 71)}),
        (QUANTIZED, (2, 67), {"w": random_codes(rng, "int8", 67, 71), **SCALES}),
        (N_BITS.format(96, 71), (2, 96), {"w": random_codes(rng, "uint8", 71, 3, 16), "s": floats(71 * 3)}),
    ],
)
def test_the_size_of_the_pieces_changes_no_byte(monkeypatch, nodes, shape, weights):
    preparations, counts = preparations_of(nodes, shape, weights), []
    whole = [b"".join(each.compute()) for each in preparations]
    assert [*map(len, whole)] == [each.nbytes for each in preparations]
    for size in (200, 2200):
        monkeypatch.setattr(pieces, "_PIECE", size)
        parts = [list(each.compute()) for each in preparations]
        assert [*map(b"".join, parts)] == whole
        counts += map(len, parts)
    assert max(counts) > 3


@pytest.mark.parametrize(
    ("nodes", "shape", "weights"),
    [
        ("y = MatMul(x, w)", (2, 1024), {"w": ((1024, 512), "f4")}),
        ("y = MatMul(x, w)", (2, 2**14), {"w": ((2**14, 32), "f4")}),
        (QUANTIZED, (2, 1024), {"w": ((1024, 2048), "i1")}),
        (N_BITS.format(1024, 4096), (2, 1024), {"w": ((4096, 32, 16), "u1"), "s": (4096 * 32, "f4")}),
    ],
)
def test_preparing_takes_far_less_memory_than_the_weights(monkeypatch, tmp_path, nodes, shape, weights):
    monkeypatch.setattr(pieces, "_PIECE", 2**15)
    monkeypatch.setattr("tensorops.ops.backends.weights.HUGE_PAGE", 2**15)
    arrays = {name: np.ones(*each) for name, each in weights.items()}
    first, second = Weights(tmp_path / "first"), Weights(tmp_path / "second")
    first.prepare(preparations_of(nodes, shape, SCALES | arrays, first))  # It loads what any first time does.
    preparations = preparations_of(nodes, shape, SCALES | arrays, second)
    tracemalloc.start()
    try:
        prepared = second.prepare(preparations)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(array.nbytes for array in prepared.values()) / 2
