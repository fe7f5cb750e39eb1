"""Our own functions are within 2 ulp, have C's special values, and give the same bits however they are computed."""

import itertools
import math
import os
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from support.engines import compiling_engine, evaluate, run
from support.tensors import assert_same_bits, assert_same_values, edges, random_bits, strided
from tensorops.ops.ir.functions import FUNCTIONS
from tensorops.ops.reference.multiply_add import fma
from tensorops.schemas.dtypes import DType
from tensorops.schemas.rounding import round_to

UNARY = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf".split()  # noqa: SIM905
BINARY = ["pow", "atan2", "hypot", "logaddexp"]
EXACT = ["floor_divide", "remainder", "nextafter"]
WIDE = [DType.FLOAT32, DType.FLOAT64]
IN_MPMATH = {
    "log2": lambda x: mpmath.log(x, 2),
    "pow": mpmath.power,
    "logaddexp": lambda a, b: max(a, b) + mpmath.log1p(mpmath.exp(-abs(a - b))),
}

EXHAUSTIVE = "EXHAUSTIVE" in os.environ
"""`make test-functions` tries every float32, and a hundred times the samples."""
SAMPLES, STEP = (4000, 1) if EXHAUSTIVE else (40, 8191)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def compiled():
    return compiling_engine(threads=2)


def in_numpy(name, *operands):
    return np.vectorize(math.erf, [operands[0].dtype])(*operands) if name == "erf" else getattr(np, name)(*operands)


def arguments(dtype, rng, count):
    """Of every size, and crowded where the functions change their formula, cancel or overflow."""
    limits = np.finfo(dtype.numpy)
    points = [0.5, 0.625, 1, math.sqrt(0.5), math.sqrt(2), math.log(2) / 2, math.log(limits.max), math.log(limits.tiny)]
    nearly = 1 + rng.uniform(-1, 1, count) * 2.0 ** -rng.integers(1, limits.nmant, count)
    groups = [
        random_bits(rng, dtype, count),
        *(rng.uniform(-bound, bound, count) for bound in (1, 3, 30, 1.1 * math.log(limits.max))),
        rng.uniform(-1, 1, count) * 2.0 ** rng.integers(-60, 60, count),
        rng.choice(points, count) * rng.choice([1, -1], count) * nearly,
        rng.integers(1, 2 ** rng.integers(1, 55, count)) * (math.pi / 2),
    ]
    return np.concatenate([each.astype(dtype.numpy) for each in groups])


def operands_for(name, dtype, count):
    rng = np.random.default_rng(0)
    x, y = arguments(dtype, rng, count), arguments(dtype, rng, count)
    if name in UNARY:  # The last two: an asin that is just under 1, and the float64 nearest to a multiple of pi/2.
        return [np.concatenate([x, [0.8390503, 6381956970095103 * 2.0**797]], dtype=x.dtype)]
    if name == "pow":  # so that the results are of every size too
        logs = rng.uniform(-1.05, 1, x.size) * math.log(np.finfo(dtype.numpy).max)
        return np.concatenate([x, abs(x), x]), np.concatenate([y, logs / np.log(abs(x)), np.round(y)], dtype=x.dtype)
    return np.tile(x, 2), np.concatenate([y, rng.permutation(y)])


def test_every_function_is_tested():
    assert {*UNARY, *BINARY, *EXACT} - {"pow"} | {"power", "threefry"} == set(FUNCTIONS)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", UNARY + BINARY)
@pytest.mark.slow
def test_within_2_ulp_of_mpmath(compiled, name, dtype):
    operands, limits, worst = operands_for(name, dtype, SAMPLES), np.finfo(dtype.numpy), 0
    actual, rough = run(compiled, name, *operands), in_numpy(name, *(each.astype(float) for each in operands))
    is_number = np.isfinite(rough.astype(dtype.numpy)) & (rough != 0) & np.isfinite(operands).all(0)
    is_number &= (name != "atan2") | (operands[0] != 0)  # mpmath has no -0.
    assert_same_values(actual[~is_number], rough[~is_number].astype(dtype.numpy))
    with mpmath.workprec(120):
        for result, *given in zip(*(each[is_number].tolist() for each in (actual, *operands)), strict=True):
            exact = (IN_MPMATH.get(name) or getattr(mpmath, name))(*map(mpmath.mpf, given))
            size = max(abs(exact), abs(max(given)) / 2) if (name, dtype) == ("logaddexp", DType.FLOAT64) else exact
            error = abs(result - exact) / mpmath.ldexp(1, max(mpmath.frexp(size)[1] - 1, limits.minexp) - limits.nmant)
            assert error <= 2, given
            worst = max(worst, float(error))
    print(f"{name} in {dtype}: {worst:.2f} ulp")


@pytest.mark.parametrize("name", UNARY)
def test_float32_is_within_2_ulp_throughout(compiled, name):
    """Against our float64, which the test above holds to mpmath. An infinity counts as 2^128."""
    worst = 0
    for start in range(0, 2**32, STEP << 20):
        x = np.arange(start, min(start + (STEP << 20), 2**32), STEP, np.uint32).view(np.float32)
        actual, exact = run(compiled, name, x), run(compiled, name, x.astype(float))
        binade = (exact.view(np.int64) & 0x7FF << 52).view(float)
        formula = (
            "max(where(isnan(a) & isnan(b), 0, "
            "abs(clip(astype(a, 'float64'), -top, top) - clip(b, -top, top)) / clip(binade, 2.0**-126, top / 2)))"
        )
        (error,) = evaluate(compiled, formula, a=actual, b=exact, binade=binade, top=2.0**128)
        assert error * 2**23 <= 2
        worst = max(worst, error * 2**23)
    print(f"{name} in float32, throughout: {worst:.2f} ulp")


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_special_values_are_c_s(compiled, name, dtype):
    sizes = [0, np.finfo(dtype.numpy).smallest_subnormal, 0.5, 1, 2, 3, 2.5, np.finfo(dtype.numpy).max, np.inf, np.nan]
    values = [*sizes, *(-float(size) for size in sizes)]
    operands = np.array([*itertools.product(values, repeat=1 + (name in BINARY))], dtype.numpy).T.copy()
    # NumPy's own power takes a root for 0.5 in some of its loops.
    function = np.float_power if name == "pow" else lambda *wide: in_numpy(name, *wide)
    actual, expected = run(compiled, name, *operands), function(*operands.astype(float)).astype(dtype.numpy)
    is_special = ~np.isfinite(expected) | (expected == 0) | (abs(expected) == 1)
    assert_same_values(actual[is_special], expected[is_special])
    np.testing.assert_array_max_ulp(actual[~is_special], expected[~is_special], 2)


@pytest.mark.parametrize("dtype", WIDE)
def test_results_that_a_float_holds_are_exact(compiled, dtype):
    limits = np.finfo(dtype.numpy)
    cases = [(base, n) for base in range(2, 40) for n in range(54) if base**n < 2 << limits.nmant]
    cases += [(2, n) for n in range(limits.minexp - limits.nmant, limits.maxexp)]
    x, y = np.array(cases, dtype.numpy).T.copy()
    powers = np.array([float(Fraction(base) ** n) for base, n in cases], dtype.numpy)
    assert_same_bits(run(compiled, "pow", x, y), powers)
    assert_same_bits(run(compiled, "pow", x * x * x * x, y * 0 + 0.25), x)
    assert_same_bits(run(compiled, "log2", powers[x == 2]), y[x == 2])
    tens = np.array([float(10**n) for n in range(int(math.log10(limits.max)))], dtype.numpy)
    assert run(compiled, "log10", tens).tolist() == [*range(len(tens))]
    assert run(compiled, "hypot", *np.array([[3, 5, 8, 20], [4, 12, 15, 21]], dtype.numpy)).tolist() == [5, 13, 17, 29]


@pytest.mark.parametrize("dtype", [*WIDE, DType.FLOAT16, DType.BFLOAT16])
def test_a_constant_exponent_changes_no_bit(compiled, dtype):
    x = np.concatenate([edges(dtype), np.random.default_rng(0).normal(0, 3, 500).astype(dtype.numpy)])
    for exponent in (-1, 0.5, 1, 2, 3, 4, 5):
        assert_same_values(run(compiled, "pow", x, exponent), run(compiled, "pow", x, np.full_like(x, exponent)))


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", UNARY + BINARY + EXACT)
def test_the_reference_gives_the_same_bits(compiled, reference, name, dtype):
    operands = operands_for(name, dtype, 150)
    expected = run(reference, name, *operands)
    assert_same_values(run(compiled, name, *operands), expected)
    assert_same_values(run(reference, name, *(strided(each[::200]) for each in operands)), expected[::200])
    if name in EXACT:
        assert_same_values(expected, in_numpy(name, *operands))


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin"])
def test_16_bit_floats_round_the_float32_result(compiled, name, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    assert_same_values(run(compiled, name, x), round_to(run(compiled, name, x.astype("f4")), dtype))


@pytest.mark.parametrize("dtype", WIDE)
def test_the_reference_s_fused_multiply_add_rounds_once(dtype):
    """The sums lie on and just off ties, cancel, or are subnormal. No float lies nearer to the exact one."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype.numpy)
    half = limits.nmant // 2 + 1
    a, b = ((1 + rng.integers(0, 2**half, 3000) / 2**half) * rng.choice([1, limits.tiny**0.5], 3000) for _ in "ab")
    c = a * b * rng.choice([0, -1, 1, 2.0**-80, -(2.0**-80), 2.0**-120, 2.0**limits.nmant], 3000)
    a, b, c = (each.astype(dtype.numpy) for each in (a, b, c))
    result = fma(a, b, c)
    rivals = (np.nextafter(result, side * np.inf, dtype=dtype.numpy) for side in (1, -1))
    for row in zip(*(each.tolist() for each in (a, b, c, result, *rivals)), strict=True):
        x, y, z, found, *others = map(Fraction, row)
        assert abs(x * y + z - found) <= min(abs(x * y + z - other) for other in others)
