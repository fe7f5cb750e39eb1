"""Making awkward arrays, and comparing results."""

import base64
import io
import json
from pathlib import Path

import ml_dtypes
import numpy as np

from tensorops.schemas.dtypes import DType

CASES = [
    json.loads(line)
    for file in sorted((Path(__file__).parent.parent / "cases").glob("*.jsonl"))
    for line in file.read_text().splitlines()
]

# The one table of tolerances: relative, and absolute as a fraction of the operands' scale. It covers transcendental
# functions, and sums and products against another library's. Everything else is compared exactly.
TOLERANCE = {DType.FLOAT16: 2e-3, DType.BFLOAT16: 1.6e-2, DType.FLOAT32: 2e-6, DType.FLOAT64: 1e-14}


def edges(dtype):
    """The values at which implementations part ways."""
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        low, high = dtype.bounds
        values = {low, low + 1, high, high - 1, high // 2 + 1, *range(-3, 4), 7, -7, 100, dtype.bits, dtype.bits + 1}
        return np.array(sorted(value for value in values if low <= value <= high), dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, 0.5, 1, 1.5, 2, 2.5, 3, 0.1, 255.5, 256, 300.7, 2**31, 3e9, 2**63, 1e19, np.inf, np.nan]
    sizes += [float(info.max), float(info.tiny), float(info.smallest_subnormal)]
    with np.errstate(all="ignore"):
        return np.array([*sizes, *(-size for size in map(float, sizes))]).astype(dtype.numpy)


def random_bits(rng, dtype, shape):
    """Any bit pattern, signalling NaNs included, with a good share of edge values."""
    size = int(np.prod(shape))
    if dtype is DType.BOOL:
        return (rng.random(size) < 0.5).reshape(shape)
    array = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype.numpy).copy()
    array[rng.integers(0, size, size // 4)] = rng.choice(edges(dtype), size // 4)
    return array.reshape(shape)


def moderate(rng, dtype, shape):
    """Small values with many ties."""
    values = rng.integers(-8 * (dtype.is_signed or dtype.is_float), 2 if dtype is DType.BOOL else 9, shape)
    return np.asarray(values / 4 if dtype.is_float else values).astype(dtype.numpy)


def unaligned(array):
    """A read-only copy at an odd address."""
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def strided(array):
    """A copy whose axes lie backwards in memory, in reverse order, with gaps."""
    if array.ndim == 0:
        return array
    view = np.zeros([*array.shape[::-1], 2], array.dtype)[..., 0].T[::-1]
    view[...] = array
    return view


def wire(array, **extra):
    """An array as a msgpack request writes it."""
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes(), **extra}


def array_of(tensor):
    """The array in a tensor of any reply or case."""
    dtype = DType(tensor["dtype"]).numpy
    data = base64.b64decode(tensor["b64"]) if "b64" in tensor else tensor["data"]
    if isinstance(data, bytes):
        return np.frombuffer(data, dtype).reshape(tensor["shape"])
    is_float = DType(tensor["dtype"]).is_float
    return np.array(data, np.float64 if is_float else dtype).astype(dtype).reshape(tensor["shape"])


def assert_same_bits(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        bits = f"u{actual.itemsize}"
        np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def _one_nan(array):
    with np.errstate(invalid="ignore"):
        return (
            np.where(array != array, np.array(np.nan, array.dtype), array) if DType.of(array.dtype).is_float else array
        )


def assert_same_values(actual, expected):
    """The same bits, but for which NaN it is."""
    assert_same_bits(_one_nan(actual), _one_nan(np.asarray(expected)))


def assert_close(actual, expected, scale=0.0):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    tolerance = TOLERANCE.get(DType.of(actual.dtype))
    if tolerance is None:
        np.testing.assert_array_equal(actual, expected)
        return
    tiny = float(ml_dtypes.finfo(actual.dtype).tiny)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance, tolerance * scale + tiny)


def npy_bytes(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()
