"""Long JSON lists that go straight into arrays, against the ordinary decoder: the same bits, or the same error."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tensors import assert_same_bits, random_bits
from tensorops.errors import TensorOpsError
from tensorops.schemas.codecs import JSON, joined, json_arrays
from tensorops.schemas.codecs import json as json_codec
from tensorops.schemas.dtypes import DType
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import Limits

KINDS = [
    ["true", "false"],
    ["0", "1"],
    ["0", "-128", "127", "255", "-1"],
    ["1", "2.0", "-0.0", "0", "3e2"],
    ["0.1", "-2.5E-3", "1e-320", "1e-999", "65519.9", "1.00048828125000000000000001", "1e-0"],
    ["9223372036854775807", "-9223372036854775808", "1152921573326323713"],
    ["1e30", "-3.4028235677973366e38", "0.5"],
]
ODD = [
    *[
        "-0",
        "null",
        "true",
        '"NaN"',
        "NaN",
        "1e999",
        "7",
        "0.5",
        "65520",
        "[]",
        "[1]",
        "{}",
        "",
        "01",
        "1.",
        "+1",
        "tru",
    ],
    *["1152921573326323713", "18446744073709551615", "18446744073709551617", "-9223372036854775809", "1e18", "1 2"],
]


@contextlib.contextmanager
def tiny_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_arrays, "_PIECE", 64)
        for module in (json_arrays, json_codec):
            patch.setattr(module, "MIN_BYTES", 2)
        yield


def outcome(decode, body, limits=None):
    limits = limits or Limits()
    try:
        document = decode(body, limits)
        tensors = [read_input(each, limits) for each in document.pop("inputs")]
    except TensorOpsError as error:
        return error.code, error.detail
    return document, [(tensor.dtype, tensor.shape, tensor.array.tobytes()) for tensor in tensors]


@st.composite
def lists(draw):
    shape, kind = draw(st.lists(st.integers(1, 7), min_size=1, max_size=3)), draw(st.sampled_from(KINDS))
    rng, comma = np.random.default_rng(draw(st.integers(0, 999))), draw(st.sampled_from([",", ", ", " ,\r\n\t"]))
    leaves = rng.choice(kind, shape).astype(object)
    if draw(st.integers(0, 2)) == 0:
        leaves.flat[rng.integers(leaves.size)] = draw(st.sampled_from(ODD))

    def written(part):
        return part if isinstance(part, str) else f"[{comma.join(map(written, part))}]"

    text = written(leaves)
    for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2]))):
        at = rng.choice([at for at, mark in enumerate(text) if mark in "[,]"] or [0])
        text = text[:at] + draw(st.sampled_from(["", "[", "]", ",", "],[", "[],", "1"])) + text[at + rng.integers(2) :]
    return text


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.lists(st.tuples(lists(), st.none() | st.sampled_from(DType), st.booleans()), min_size=1, max_size=2))
def test_any_list_reads_as_in_the_ordinary_decoder(tensors):
    fields = [
        [f'"data": {text}', f'"dtype": {json.dumps(dtype)}'][:: 1 if first else -1] for text, dtype, first in tensors
    ]
    body = ('{"inputs": [' + ", ".join("{" + ", ".join(each) + "}" for each in fields) + "]}").encode()
    with tiny_pieces():
        assert outcome(JSON.decode_call, body) == outcome(JSON.decode, body)


@pytest.mark.parametrize(
    "text",
    [
        '{"inputs": [], "attrs": {"data": LIST}}',
        '{"inputs": [], "nodes": [{"attrs": {"data": LIST}}]}',
        '{"inputs": [{"data": LIST, "data": [1]}]}',
        '{"inputs": [{"name": "\\"data": LIST}]}',
        '{"inputs": [], "a\\"data": LIST}',
        '{"inputs": [{"data": LIST}],\n}',
        '{"inputs": [{"data": LIST',
        '{"inputs": [{"data": LIST, "shape": [2, 5]}]}',
    ],
)
def test_only_an_input_s_data_becomes_an_array(text):
    body = text.replace("LIST", json.dumps(list(range(5000)))).encode()
    assert outcome(JSON.decode_call, body) == outcome(JSON.decode, body)


@pytest.mark.parametrize("setting", [{"max_lists": 5000}, {"max_rank": 1}, {"max_text_bytes": 20_000}])
def test_the_limits_hold(setting):
    body = json.dumps({"inputs": [{"data": [[1, 2]] * 5000}]}).encode()
    refused = outcome(JSON.decode_call, body, Limits(**setting))
    assert refused == outcome(JSON.decode, body, Limits(**setting))
    assert refused[0] == "limit_exceeded"


@pytest.mark.skipif(json_arrays.Parser is None, reason="pysimdjson has no wheel for this Python")
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("shape", [(60_000,), (20_000, 3), (2, 3, 10_000)])
@pytest.mark.parametrize("dtype", [DType.BOOL, DType.INT64, DType.FLOAT64])
def test_large_tensors_come_as_arrays(dtype, shape, indent):
    x = random_bits(np.random.default_rng(0), dtype, shape)
    x = np.where(np.isfinite(x) & ((abs(x) < 2**53) | (abs(x) > 2**65)), x, 0) if dtype.is_float else x
    body = json.dumps({"inputs": {"a": {"data": [1]}, "b": [{"data": x.tolist()}]}}, indent=indent).encode()
    assert_same_bits(JSON.decode_call(memoryview(body), Limits())["inputs"]["b"][0]["data"], x)
    in_a_node = JSON.decode_call(b'{"nodes": [%s]}' % body, Limits())["nodes"][0]
    assert_same_bits(in_a_node["inputs"]["b"][0]["data"], x)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DType)
def test_written_arrays_hold_each_element_s_exact_value_and_kind(dtype):
    x = random_bits(np.random.default_rng(0), dtype, (2, 40_000))
    with np.errstate(invalid="ignore"):
        x = np.where(np.isfinite(x), x, np.array(-0.0, x.dtype)) if dtype.is_float else x
    for array in (x, x[:, :999], x.T):
        exact = array.astype(np.float64) if dtype.is_float else array
        assert repr(json.loads(joined(JSON.encode(array)))) == repr(exact.tolist())
