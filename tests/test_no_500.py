"""No input causes a 500."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.engines import call_of, engine_with
from support.random_layers import LAYERS, Draw
from support.random_ort_layers import ORT_LAYERS
from support.servers import Server
from support.tensors import edges
from tensorops.ops.catalogue import OPS
from tensorops.ops.op import Role
from tensorops.schemas.dtypes import DType, in_order
from tensorops.schemas.errors import TensorOpsError

SHAPES = [(), (), (1,), (2,), (3,), (0,), (2, 3), (2, 3), (3, 2), (1, 3), (0, 3), (2, 0), (2, 1, 3)]
NUMBERS = [
    0,
    0,
    1,
    1,
    -1,
    -1,
    2,
    -2,
    3,
    70,
    2**31,
    2**63 - 1,
    -(2**63),
    2**64,
    -(10**40),
    0.5,
    1e308,
    np.nan,
    np.inf,
    True,
]
WORDS = [
    None,
    "float16",
    "bfloat16",
    "bool",
    "uint8",
    "uint64",
    "LEFT",
    "reflect",
    "wrap",
    "right",
    "tanh",
    "...",
    "ipu:1",
]


def odd_call(rng, op):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    def attr():
        return pick([pick(NUMBERS), pick(NUMBERS), pick(WORDS), [pick(NUMBERS[:13]) for _ in range(rng.integers(4))]])

    usual_dtype, usual_shape = pick(in_order(op.operands[0].dtypes)) if op.operands else None, pick(SHAPES)

    def operand(declared):
        dtype = (
            usual_dtype if usual_dtype in declared.dtypes and rng.random() < 0.8 else pick(in_order(declared.dtypes))
        )
        if rng.random() < 0.15:
            return None if declared.optional else pick(NUMBERS)
        shape = usual_shape if declared.role is Role.VALUE and rng.random() < 0.6 else pick(SHAPES)
        return np.asarray(rng.choice(edges(dtype), shape) if rng.random() < 0.3 else rng.integers(-1, 3, shape)).astype(
            dtype.numpy
        )

    wanted = [name for name, field in op.attrs.model_fields.items() if field.is_required() or rng.random() < 0.35]
    return [operand(declared) for declared in op.operands], {name: attr() for name in wanted}


def nearly_valid_call(rng, op):
    """Most odd calls of a larger operator fail its first check. This has one odd operand or attr, or two."""
    inputs, attrs, _ = (ORT_LAYERS if op.dialect == "ort" else LAYERS)[op.name.partition(".")[2]](draw := Draw(rng))
    attrs.pop("opset", None)
    for _ in range(draw.int(1, 2)):
        (odd_inputs, odd_attrs), place = odd_call(rng, op), draw.int(0, min(len(inputs), len(op.operands)) - 1)
        if odd_attrs and draw.int(0, 1):
            attrs[name] = odd_attrs[name := draw.pick(*odd_attrs)]
        elif isinstance(x := inputs[place], np.ndarray) and x.ndim and draw.int(0, 3):
            shorter = x[(*[slice(None)] * draw.int(0, x.ndim - 1), slice(draw.int(0, 2)))]
            inputs[place] = draw.pick(shorter, shorter, x[None], rng.choice(edges(DType.of(x.dtype)), x.shape))
        else:
            inputs[place] = odd_inputs[place]
    return inputs, attrs


def runs(engine, op, inputs, attrs):
    try:
        with contextlib.suppress(TensorOpsError):
            call = call_of(engine, op.name, *inputs, **attrs)
            for result, foretold in zip(engine.run(call), engine.describe(call), strict=True):
                array, tensor = result.tensor.array, foretold.tensor
                assert array.dtype == tensor.dtype.numpy
                assert all(size in (-1, real) for size, real in zip(tensor.shape, array.shape, strict=True))
            return True
    except Exception as error:
        pytest.fail(f"{op.name} {inputs} {attrs}: {error!r}")
    return False


@pytest.mark.slow
@pytest.mark.parametrize("dialect", sorted({op.dialect for op in OPS.values()}))
def test_odd_calls_are_refused_or_give_what_was_foretold(dialect):
    engine, rng = engine_with(max_result_bytes=2**20), np.random.default_rng(0)
    counts = {op: 150 if op.attr_names or len(op.operands) > 1 else 20 for op in OPS.values() if op.dialect == dialect}
    counts = dict.fromkeys(counts, 20) if dialect == "ort" else counts  # Nearly valid calls get further.
    assert sum(runs(engine, op, *odd_call(rng, op)) for op, count in counts.items() for _ in range(count))


@pytest.mark.slow
def test_nearly_valid_layers_are_refused_or_give_what_was_foretold():
    engine, rng = engine_with(max_result_bytes=2**20), np.random.default_rng(0)
    layers = [OPS[f"onnx.{name}"] for name in LAYERS]
    assert sum(runs(engine, op, *nearly_valid_call(rng, op)) for op in layers for _ in range(100))
    assert sum(runs(engine, op := OPS[f"ort.{name}"], *nearly_valid_call(rng, op)) for name in [*ORT_LAYERS] * 15)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path):
    with Server(tmp_path, max_result_bytes=2**24, deadline=20) as server:
        checks = "--checks=not_a_server_error,response_schema_conformance,content_type_conformance"
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", checks]
        options = [
            "--max-examples=20",
            "--seed=1",
            "--phases=examples,fuzzing",
            "--suppress-health-check=all",
            "--no-color",
        ]
        ended = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=400)
        assert ended.returncode == 0, ended.stdout[-6000:]
        assert server.metric('errors_total{code="internal"}') == 0
