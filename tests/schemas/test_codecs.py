import json
import tracemalloc
import weakref

import msgpack
import numpy as np
import pytest

from support.tensors import wire
from tensorops import errors
from tensorops.schemas import buffers
from tensorops.schemas.codecs import JSON, MSGPACK, joined
from tensorops.schemas.codecs.json import decode_call
from tensorops.schemas.limits import MIB, Limits


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_as_editors_save_it(encoding):
    assert JSON.decode('{\r\n "é": [1]\r\n}\r\n'.encode(encoding), Limits()) == {"é": [1]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (b'{"a": 1,\n?}', "line 2, column 1"),
        (b"", "empty"),
        (b"{'a': 1}", "double quotes"),
        (b"[1] // one", "no comments"),
        (b'["caf\xe9"]', "UTF-8 at byte 5"),
        (b'["\\ud800"]', "column 3: half of a surrogate pair"),
        (b'["\xed\xa0\x80"]', "column 3: half of a surrogate pair"),
        (msgpack.packb({"inputs": []}), "application/msgpack"),
        (b"[" * 100_000, "deeply"),
    ],
)
def test_malformed_json(text, said):
    with pytest.raises(errors.MalformedBody, match=said):
        JSON.decode(text, Limits())


@pytest.mark.parametrize("padding", [b"", b"\x82\xa1p\xc5\xff\xff" + bytes(65535) + b"\xa1q"])
@pytest.mark.parametrize(
    "body",
    [b"", b"\xc1", b"\x92\x01", b"\x01\x01", b"\xa1\xff", b"\x81\x90\x01", b"\xdd\xff\xff\xff\xff", b"\x91" * 100_000],
)
def test_malformed_msgpack(padding, body):
    with pytest.raises(errors.MalformedBody):
        MSGPACK.decode(padding + body, Limits())


@pytest.mark.parametrize("shape", [(), (0, 3), (70_000,), (3, 40_000), (9000, 2, 3)])
def test_arrays_encode_alike_at_any_size(shape):
    x = np.resize(np.array([0.1, -0.0, np.nan, np.inf, -np.inf], np.float32), shape)
    spelled = json.loads(json.dumps(x.tolist() if x.size else []), parse_constant=str)
    document = {"outputs": [{"data": x, "after": {}}], "last": []}
    assert json.loads(joined(JSON.encode(document))) == {"outputs": [{"data": spelled, "after": {}}], "last": []}
    assert msgpack.unpackb(joined(MSGPACK.encode(document))) == {
        "outputs": [{"data": x.tobytes(), "after": {}}],
        "last": [],
    }


@pytest.mark.parametrize(("count", "shape"), [(20, (30_000,)), (2, (4096, *[1] * 31))])
def test_many_small_arrays_are_encoded_lazily_too(count, shape):
    array = np.ones(shape, np.int8)
    pieces = JSON.encode({"outputs": [array] * count})
    assert not isinstance(pieces, bytes)
    assert json.loads(b"".join(pieces)) == {"outputs": [array.tolist()] * count}


def test_a_large_tensor_is_not_copied_in_either_direction():
    x = np.arange(MIB, dtype=np.int32)
    body = msgpack.packb({"inputs": [[1, 2], wire(x)], "attrs": {"a": "b" * 40}})
    data = MSGPACK.decode(body, Limits(max_text_bytes=1000))["inputs"][1]["data"]
    assert np.shares_memory(np.frombuffer(data, "u1"), np.frombuffer(body, "u1"))
    assert MSGPACK.text_bytes(body) == len(body) - x.nbytes
    assert np.shares_memory(np.frombuffer(MSGPACK.encode({"data": x})[1], "u1"), x)


@pytest.mark.parametrize("value", [0, {}, {"a": {"b": 1}}, "}{", '\\"}{\\', "::::"])
def test_a_json_map_is_refused_by_its_own_width(value):
    def body(width):
        return json.dumps([{}] * 3000 + [dict.fromkeys(map(str, range(width)), value)] * 10).encode()

    limits = Limits(max_lists=32 * 1000)
    assert len(JSON.decode(body(1000), limits)[-1]) == 1000
    with pytest.raises(errors.LimitExceeded, match=r"one map has so many fields.*MAX_LISTS"):
        JSON.decode(body(1001), limits)


def test_lists_are_counted_before_they_fill_memory():
    limits = Limits(max_lists=1000, max_text_bytes=MIB)
    for codec, body, setting in [
        (MSGPACK, msgpack.packb({"inputs": [[[]] * 500_000]}), "MAX_LISTS"),
        (MSGPACK, msgpack.packb({"inputs": [[0] * 600_000] * 2}), "MAX_TEXT_BYTES"),
        (JSON, json.dumps([[]] * 200_000).encode(), "MAX_LISTS"),
    ]:
        tracemalloc.start()
        try:
            with pytest.raises(errors.LimitExceeded, match=setting):
                codec.decode(body, limits)
            assert tracemalloc.get_traced_memory()[1] < 6 * MIB
        finally:
            tracemalloc.stop()


def test_a_buffer_is_reused_only_after_its_last_view_is_gone():
    def fresh():
        return buffers.empty((3, MIB + 7), np.dtype(np.int8))

    first = fresh()
    address, view = first.ctypes.data, memoryview(first[1:].reshape(-1))[5:]
    del first
    second = fresh()
    assert second.ctypes.data != address
    del view
    assert fresh().ctypes.data == address


def test_buffers_whose_sizes_take_turns_stay_in_the_pool():
    def one_run():
        return [buffers.empty((size,), np.dtype(np.int8)).base for size in (41 * MIB, 23 * MIB, 3 * MIB)]

    for _ in range(3):
        one_run()
    earlier = [*map(weakref.ref, one_run())]
    assert all(memory is before() for memory, before in zip(one_run(), earlier, strict=True))


@pytest.mark.parametrize("values", [[1], list(range(3000)), list(range(60_000))], ids=len)
@pytest.mark.parametrize(
    "body",
    [
        '{"inputs": [{"data": %s, "dtype": "int32", "dtype": "int64"}]}',
        '{"inputs": [{"data": [7], "data": %s}]}',
        '{"inputs": {"x": %s, "x": {"uri": "s3://a:b"}}}',
        '{"inputs": {"a:b": [%s, {"k": 1, "\\u006b": 2}]}}',
    ],
)
def test_a_json_field_that_is_given_twice_is_refused(body, values):
    with pytest.raises(errors.MalformedBody, match="given twice"):
        decode_call((body % values).encode(), Limits())


def test_colons_in_json_text_are_no_fields():
    document = {"a:b": ["c:d", {"e": "::"}], "long": [1] * 40 + [{"f": ":"}]}
    assert JSON.decode(json.dumps(document).encode(), Limits()) == document
