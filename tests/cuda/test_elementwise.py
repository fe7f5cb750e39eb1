"""Every elementwise primitive, on every dtype that an op can give it, against the reference back end."""

import contextlib
import itertools
import re
from functools import cache

import numpy as np
import pytest

from support.engines import call_of, engine_with
from support.tensors import assert_same_bits, assert_same_values, edges, random_bits
from tensorops.errors import TensorOpsError
from tensorops.ops.backends.cuda import renderer, sources
from tensorops.ops.backends.cuda.gpus import compiled
from tensorops.ops.catalogue import OPS
from tensorops.ops.ir.functions import FUNCTIONS, definition
from tensorops.ops.ir.primitives import PREDICATES, Elementwise, Structural
from tensorops.ops.ir.value import Value, in_dependency_order, place, select
from tensorops.ops.planning.plan import make_plan
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import TRUSTED

TERMS_TO_A_FORMULA = 7
INTERNAL = {Elementwise.FMA, Elementwise.BITCAST}  # reached through the functions' definitions


@cache
def reachable(dtype):
    """The primitives that ops apply to values of this dtype, each with its number of operands."""
    engine, found = engine_with(backend="reference"), {}
    for op, count in itertools.product(OPS, (1, 2, 3)):
        with contextlib.suppress(TensorOpsError):
            prepared = engine.prepare(call_of(engine, op, *[np.ones((2, 2), dtype.numpy)] * count))
            for value in in_dependency_order(prepared.plan.outputs if prepared else ()):
                if isinstance(value.primitive, Elementwise) and value.operands[-1].dtype is dtype:
                    found[value.primitive] = len(value.operands)
    return {
        kind: count for kind, count in found.items() if kind not in (Elementwise.CAST, Elementwise.SELECT, *INTERNAL)
    }


def leaf(name, array):
    return Value(Structural.INPUT, (), DType.of(array.dtype), array.shape, {"name": name})


def both_ways(engine, terms, inputs):
    """Each term's result on the GPU and on the CPU. Several share a formula, so that one compile covers them."""
    size = terms[0].size
    for start in range(0, len(terms), TERMS_TO_A_FORMULA):
        group = terms[start : start + TERMS_TO_A_FORMULA]
        case = leaf("case", np.zeros(size, np.uint8))
        result = group[0]
        for number, term in enumerate(group):
            result = select(case.eq(number), term, result)
        on_the_cpu = engine.backend.compile(make_plan([result], engine.limits))
        place([result], "cuda:0", ())
        plan = make_plan([result], engine.limits)
        assert {step.results[0].gpu for step in plan.steps} == {"cuda:0"}
        for number in range(len(group)):
            given = {**inputs, "case": np.full(size, number, np.uint8)}
            yield *engine.devices.compile(plan)(given), *on_the_cpu(given)


def test_the_headers_have_every_exact_primitive():
    source = sources.KernelSource("gather", 1).text
    defined = set(re.findall(r"(?:T|bool) (\w+)\(|[A-Z]\((\w+)[,)]", source[source.index("namespace op") :]))
    missing = set(Elementwise) - {name for pair in defined for name in pair} - set(FUNCTIONS)
    assert missing == {Elementwise.CAST, Elementwise.BITCAST}


@pytest.mark.parametrize("dtype", DType)
def test_primitives(engine, dtype):
    values = np.concatenate([edges(dtype), random_bits(np.random.default_rng(0), dtype, 83)])
    inputs = dict(zip("xy", (grid.ravel() for grid in np.meshgrid(values, values)), strict=True))
    inputs["exponent"] = np.maximum(inputs["y"], 0) if dtype.is_signed else inputs["y"]  # Ops refuse a negative one.
    x, y, exponent = (leaf(*pair) for pair in inputs.items())
    primitives = reachable(dtype)
    if dtype is DType.FLOAT32:
        on_integers = {*reachable(DType.INT32), *reachable(DType.UINT64)}
        assert {*primitives, *on_integers, Elementwise.CAST, Elementwise.SELECT, *INTERNAL} == set(Elementwise)
    terms = [
        Value(
            kind,
            (x, exponent if kind is Elementwise.POWER else y)[:count],
            DType.BOOL if kind in PREDICATES else dtype,
            x.shape,
        ).to(dtype)
        for kind, count in primitives.items()
    ]
    with np.errstate(invalid="ignore"):
        two_nans = (inputs["x"] != inputs["x"]) & (inputs["y"] != inputs["y"])
    for kind, (actual, expected) in zip(primitives, both_ways(engine, terms, inputs), strict=True):
        try:
            if kind in (Elementwise.SUBTRACT, Elementwise.MULTIPLY, Elementwise.DIVIDE):  # These may keep either NaN.
                assert_same_values(actual, expected)
                assert_same_bits(actual[~two_nans], expected[~two_nans])
            elif kind is Elementwise.FMOD or definition(kind, dtype):
                assert_same_values(actual, expected)
            else:
                assert_same_bits(actual, expected)
        except AssertionError as error:
            error.add_note(f"in {kind}")
            raise


@pytest.mark.parametrize("target", DType)
def test_casts(engine, target):
    rng = np.random.default_rng(0)
    inputs = {source: random_bits(rng, source, 2**16) for source in DType}
    for source in (DType.FLOAT16, DType.BFLOAT16, DType.INT16):
        inputs[source] = np.arange(2**16, dtype=np.uint16).view(source.numpy)
    # Just off a tie, where rounding twice goes wrong; and NaNs whose payload is all in the bits that are dropped.
    inputs[DType.FLOAT64][:2] = 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40
    inputs[DType.INT64][:2] = 2**60 + 2**52 + 1, -(2**60 + 2**36 + 1)
    inputs[DType.FLOAT32].view(np.uint32)[2], inputs[DType.FLOAT64].view(np.uint64)[2] = 0x7F800001, 0x7FF << 52 | 1
    terms = [leaf(*pair).to(target) for pair in inputs.items()]
    for actual, expected in both_ways(engine, terms, inputs):
        assert_same_bits(actual, expected)


@pytest.mark.cuda_compile
@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64])
def test_the_ptx_has_wide_loads_and_no_fast_math(nvrtc, dtype):
    x, y, z = (leaf(name, np.ones(2, dtype.numpy)) for name in "xyz")
    (step,) = make_plan([(x * y + z) / x], TRUSTED).steps
    source = renderer.render(step.kernel().body, has_lines=False)
    ptx = compiled(nvrtc, source.text, 91).decode()  # There is no sm_91, so this is sm_90's PTX.
    assert ".target sm_90" in ptx
    assert {"mul.rn", "add.rn", "div.rn"} <= set(
        re.findall(r"\b\w+\.rn\b", ptx)
    )  # An explicit .rn is never contracted.
    assert not re.search(r"\bfma\.|\.ftz|\.approx|\.local", ptx)
    wide = r"\.global(?:\.nc)?\.(?:v4\.\w32|v2\.\w64)"
    assert (len(re.findall(f"ld{wide}", ptx)), len(re.findall(f"st{wide}", ptx))) == (3, 1)
