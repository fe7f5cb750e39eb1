"""Every way to write a tensor, and the rule that values never change silently."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from support.tensors import assert_same_bits
from tensorops import errors, ops
from tensorops.schemas.codecs import JSON
from tensorops.schemas.dtypes import DType
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import Limits


def read(document):
    return read_input(document, Limits()).array


def from_text(text):
    return read(JSON.decode(text.encode(), Limits()))


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([1, 2.5, "NaN"], np.array([1, 2.5, np.nan])),
        ([True], np.array([True])),
        ([[], []], np.empty((2, 0))),
        ({"dtype": "int8", "shape": [2, 1], "data": [1, 2.0]}, np.array([[1], [2]], "i1")),
        ({"dtype": "int8", "shape": [2.0, 1], "data": [[1], [2]]}, np.array([[1], [2]], "i1")),
        ({"dtype": "int8", "shape": [2, 0, 3], "data": [[], []]}, np.empty((2, 0, 3), "i1")),
        ({"dtype": "int8", "shape": [2, 0, 3], "data": []}, np.empty((2, 0, 3), "i1")),
        ({"dtype": "FP32", "data": "-Infinity"}, np.array(-np.inf, "f4")),
        ({"dtype": "<u2", "shape": [1], "b64": "AQI="}, np.array([513], "u2")),
        ({"dtype": "bool", "data": [0, 1, True]}, np.array([False, True, True])),
        ({"dtype": "bool", "shape": [3], "data": b"\0\2\xff"}, np.array([False, True, True])),
        ({"dtype": "uint64", "data": ["18446744073709551615", 2**63 + 1]}, np.array([2**64 - 1, 2**63 + 1], "u8")),
        ({"dtype": "int64", "data": [2**53 + 1, 1e18]}, np.array([2**53 + 1, 10**18])),
        ({"dtype": "float16", "data": [65519, 2049, 1e-30]}, np.array([65504, 2048, 0], "f2")),
        ({"dtype": "float32", "data": [2**60 + 2**36 + 1]}, np.array([2**60 + 2**37], "f4")),
        ({"dtype": "bf16", "data": [1 + 2**-8 + 2**-40]}, np.array([1 + 2**-7], DType.BFLOAT16.numpy)),
        # As Go writes bytes and empty slices:
        ({"dtype": "uint8", "shape": [3], "data": "AQID"}, np.array([1, 2, 3], "u1")),
        ({"dtype": "uint8", "shape": None, "data": "Bw=="}, np.array(7, "u1")),
        ({"dtype": "uint8", "shape": None, "data": [7]}, np.array(7, "u1")),
        ({"dtype": "uint8", "shape": [0], "data": None}, np.empty(0, "u1")),
    ],
)
def test_forms(document, expected):
    assert_same_bits(read(document), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *(("uint8", value) for value in (300, -1, 1.9, "1", True, None, math.nan, {}, b"1")),
        *(("float16", value) for value in (-1e9, 65520, "nan", "1.5", None, 10**400)),
        *(("int64", value) for value in (2**63, "9223372036854775808", "1.0", " 1", 9007199254740993.0)),
        *(("bool", value) for value in ("false", 2, 0.5, None)),
        ("float32", 1e39),
        ("bfloat16", 3.4e38),
    ],
)
def test_a_value_that_would_change_is_refused_by_position(dtype, value):
    with pytest.raises(errors.InvalidTensor, match="element 70001 "):
        read({"dtype": dtype, "data": [0] * 70001 + [value, 1, value]})


@pytest.mark.parametrize(
    "document",
    [
        [[1, 2], [3]],
        [1, [2]],
        [[1], 2],
        [True, 2],
        [2**63],
        None,
        "x",
        b"raw",
        {},
        {"dtype": "complex64", "data": [1]},
        {"dtype": "int8", "shape": [3], "data": [1, 2]},
        {"dtype": "int8", "shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]},
        {"dtype": "int8", "shape": [-1], "data": [1]},
        {"dtype": "int8", "shape": [True], "data": [1]},
        {"dtype": "int8", "shape": [2]},
        {"dtype": "int16", "shape": [2], "data": b"123"},
        {"dtype": "int8", "data": b"1"},
        {"dtype": "int8", "shape": [1], "b64": "A!Q=="},
        {"dtype": "int8", "shape": [1], "b64": "AQ==", "data": [1]},
        {"data": [1], "device": "gpu"},
        {"data": [1], "device": "cpu", "tile_set": "io"},
    ],
)
def test_broken_tensors(document):
    with pytest.raises(errors.InvalidTensor):
        read(document)


@pytest.mark.parametrize("shape", [[2**62 + 1, 4], [2**40, 2**40, 0], [1] * 33])
def test_sizes_are_exact_and_bounded(shape):
    with pytest.raises(errors.LimitExceeded):
        read({"dtype": "int8", "shape": shape, "data": b"1234"})


@pytest.mark.parametrize("count", [300, 70_000])
def test_long_lists_are_read_as_exactly_as_short_ones(count):
    for dtype, usual, odd in [
        ("f32", 0.5, 7),
        ("f32", 0.5, "NaN"),
        ("f64", 0.1, 2**63),
        ("bool", True, 0),
        ("bool", False, True),
    ]:
        alone = [read({"dtype": dtype, "data": [value]}) for value in (usual, odd)]
        assert_same_bits(
            read({"dtype": dtype, "data": [usual] * count + [odd]}), np.concat([*[alone[0]] * count, alone[1]])
        )
    for dtype, usual, odd in [("f16", 0.5, 1e9), ("f32", 0.5, "12345678"), ("f32", 0.5, 10**400), ("bool", True, None)]:
        with pytest.raises(errors.InvalidTensor, match=f"element {count} "):
            read({"dtype": dtype, "data": [usual] * count + [odd]})
    assert np.signbit(from_text(f"[{'1.5, ' * count}-0]")[-1])


def test_json_numbers_keep_their_meaning():
    assert_same_bits(
        from_text('{"dtype": "f32", "data": [NaN, -Infinity, -0, 0]}'), np.array([np.nan, -np.inf, -0.0, 0], "f4")
    )
    for huge in ("1e999", "9" * 5000):
        with pytest.raises(errors.InvalidTensor, match="outside the range"):
            from_text(f'{{"dtype": "float64", "data": [{huge}]}}')


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("FP32", "float32"),
        ("Float32", "float32"),
        ("f4", "float32"),
        ("BF16", "bfloat16"),
        ("i8", "int8"),
        ("<i8", "int64"),
        ("|b1", "bool"),
    ],
)
def test_dtype_spellings(spelling, name):
    assert DType(spelling) == name


def test_a_torch_tensor_of_bfloat16(monkeypatch, client):
    class Tensor:
        """Like torch's, which is too large a dependency for one test: NumPy can read it only as another dtype."""

        def __init__(self, array):
            self.array, self.dtype = array, array.dtype.name

        def view(self, dtype):
            return Tensor(self.array.view(dtype))

        def __array__(self, dtype=None, copy=None):
            if self.dtype == "bfloat16":
                raise TypeError("Got unsupported ScalarType BFloat16")
            return self.array

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, bfloat16="bfloat16", int16="int16"))
    x = np.array([[1.5, -2], [3e38, 4]], DType.BFLOAT16.numpy).T
    for call in (ops.call, client.call):
        assert_same_bits(call("negative", Tensor(x)), -x)
