"""Bodies, formats, errors and limits, as an HTTP caller meets them."""

import gzip
import io
import json
import zlib

import msgpack
import msgpack_numpy
import numpy as np
import pytest
import safetensors.numpy

from support.servers import MSGPACK, in_process, post_msgpack, refusal
from support.tensors import array_of, assert_same_bits, npy_bytes, wire
from tensorops.schemas.dtypes import DType

ADD = {"inputs": [[1, 2], 10]}
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_the_reply_has_exactly_the_promised_fields(http):
    body = '{"inputs": [[true, false], [[1, 2], [3, 4]], [[0, 0], [0, 0]]]}'
    for headers in (
        {},
        {"content-type": "application/x-www-form-urlencoded"},
        {"content-type": "Application/JSON; charset=utf-8"},
    ):
        assert http.post("/v1/ops/tflite.select", content=body, headers=headers).json() == {
            "outputs": [
                {"name": "output", "dtype": "int64", "shape": [2, 2], "data": [[1, 2], [0, 0]], "device": "cpu"}
            ]
        }


@pytest.mark.parametrize(
    ("sent", "accept", "got"),
    [
        ("application/json", "*/*", "application/json"),
        ("application/x-msgpack", "*/*", "application/msgpack"),
        ("application/vnd.msgpack", "application/json", "application/json"),
        ("application/json", "application/json;q=0.5, application/msgpack", "application/msgpack"),
        ("application/json", "application/json;q=0, */*", "application/msgpack"),
        ("application/msgpack", "text/html", "application/msgpack"),
    ],
)
def test_the_reply_follows_accept_or_else_the_request(http, sent, accept, got):
    body = json.dumps(ADD) if "json" in sent else msgpack.packb(ADD)
    response = http.post("/v1/ops/add", content=body, headers={"content-type": sent, "accept": accept})
    assert response.headers["content-type"] == got
    reply = response.json() if "json" in got else msgpack.unpackb(response.content)
    assert array_of(reply["outputs"][0]).tolist() == [11, 12]


def test_json_spells_what_it_has_no_number_for(http):
    def data(tensor):
        return json.loads(http.post("/v1/ops/positive", json={"inputs": [tensor]}).text, parse_constant=None)[
            "outputs"
        ][0]["data"]

    assert data(["NaN", "Infinity", "-Infinity", 1]) == ["NaN", "Infinity", "-Infinity", 1]
    assert data({"dtype": "bfloat16", "data": 1.5}) == 1.5
    assert data({"dtype": "int8", "shape": [2**40, 0], "data": []}) == []
    assert data({"dtype": "uint64", "data": [2**64 - 1]}) == [2**64 - 1]


def test_an_output_can_be_sent_back_as_it_is(http):
    (output,) = http.post("/v1/ops/ADD", json={**ADD, "encoding": "b64"}).json()["outputs"]
    assert http.post("/v1/ops/add", json={"inputs": {"x2": output, "x1": 1}}).json()["outputs"][0]["data"] == [12, 13]


@pytest.mark.parametrize(
    ("body", "code", "said"),
    [
        ({"input": []}, "invalid_request", "unknown field 'input'; did you mean inputs?"),
        ({"inputs": [{"dtpye": "int8", "data": [1]}, 1]}, "invalid_request", "numpy.add: x1: unknown field 'dtpye'"),
        ({**ADD, "attrs": {"axis": 0}}, "invalid_request", "unknown attr 'axis'"),
        ({**ADD, "outputs": [{"dtyp": "int8"}]}, "invalid_request", "unknown field 'dtyp'"),
        ({**ADD, "encoding": "hex"}, "invalid_request", "encoding"),
        ([], "invalid_request", "expected a map"),
        ({"inputs": 5}, "invalid_request", "inputs"),
        ({"inputs": {"x1": 1, "y": 2}}, "arity_mismatch", "no operand 'y'"),
        ({"inputs": [1, None]}, "invalid_tensor", "x2"),
        ({"inputs": [{"dtype": "uint8", "data": [1]}, 300]}, "invalid_tensor", "x2: the scalar is outside the range"),
        ({"inputs": [{"data": [1], "device": "cuda:7"}, 1]}, "device_unavailable", "cuda:7"),
        ({"inputs": [{"data": [1], "device": "ipu:4"}, 1]}, "device_unavailable", "TENSOROPS_IPUS"),
        ({"inputs": [{"data": 1, "device": "cpu"}, {"data": 1, "tile_set": "io"}]}, "placement_mismatch", "to_device"),
        ({"inputs": [{"ref": "nowhere"}, 1]}, "not_found", "nowhere"),
        ({"inputs": [{"uri": "x.npy"}, 1]}, "invalid_request", "only in a job"),
        ({**ADD, "outputs": [{"shape": [3]}]}, "output_mismatch", "[3]"),
        ({**ADD, "outputs": [{}, {}]}, "output_mismatch", "2 entries"),
        ({**ADD, "\n" * 10_000: 1}, "invalid_request", "\\n"),
        ({**ADD, "outputs": [{"name": "\U0001f600\ud800"}]}, "malformed_body", "column 60: half of a surrogate pair"),
    ],
)
def test_refusals(http, body, code, said):
    detail = refusal(http.post("/v1/ops/add", content=json.dumps(body)), code)
    assert said in detail
    assert len(detail) < 600


def test_no_refusal_echoes_tensor_data(http):
    for tensor in (
        {"dtype": "int8", "data": [31337]},
        {"dtype": "bool", "data": ["31337"]},
        {"dtype": "int8", "shape": [1], "b64": "31337"},
        "31337",
    ):
        assert "31337" not in http.post("/v1/ops/abs", json={"inputs": [tensor]}).text


def test_a_declared_size_that_depends_on_data_is_checked_after_running(http):
    def ask(shape):
        return http.post("/v1/ops/argwhere", json={"inputs": [[1, 0, 1]], "outputs": [{"shape": shape}]})

    assert ask([2, 1]).is_success
    assert ask([None, 1]).is_success
    refusal(ask([3, 1]), "output_mismatch")


def test_mistakes_outside_the_body(http):
    assert "tosa.select" in refusal(http.post("/v1/ops/tosa.selct", json=ADD), "unknown_op")
    assert "tosa.select@1.1" in refusal(http.get("/v1/ops/tosa.select@9"), "unknown_op")
    assert "dry_run" in refusal(http.post("/v1/ops/add?dryrun=true", json=ADD), "invalid_request")
    refusal(http.post("/v1/ops/add?dry_run=perhaps", json=ADD), "invalid_request")
    refusal(http.get("/v1/nothing"), "not_found")
    refusal(http.delete("/v1/run"), "method_not_allowed")
    refusal(http.post("/v1/ops/add", content="{"), "malformed_body")
    refusal(http.post("/v1/ops/add", content="<a/>", headers={"content-type": "text/xml"}), "unsupported_media_type")
    refusal(http.post("/v1/ops/add", json=ADD, headers={"content-encoding": "br"}), "unsupported_media_type")


def test_devices(http):
    devices = http.get("/v1/devices").json()["devices"]
    assert {each["name"]: each["emulated"] for each in devices if "cuda" not in each["name"]} == {"cpu": False} | {
        f"ipu:{n}": True for n in range(4)
    }


def test_every_example_in_the_catalogue_and_in_openapi_works(http):
    for entry in http.get("/v1/ops").json()["ops"]:
        assert http.post(f"/v1/ops/{entry['name']}", json=entry["example"]).is_success, entry["name"]
    for name, rows in {"vectors": [[1.0, 0.0]], "tags": [1]}.items():
        http.put(f"/v1/tensors/{name}", json=rows)
    description, tried = http.get("/openapi.json").json(), 0
    for path, methods in description["paths"].items():
        url = path.format(op="tflite.select", name="example", model="add", version="1", job_id="", index="")
        for method, operation in methods.items():
            for example in (
                operation.get("requestBody", {})
                .get("content", {})
                .get("application/json", {})
                .get("examples", {})
                .values()
            ):
                if "jobs" not in path:
                    assert http.request(method, url, json=example["value"]).is_success, path
                    tried += 1
    assert tried >= 10
    mentioned = {part.partition('"')[0] for part in json.dumps(description).split("#/components/schemas/")[1:]}
    assert mentioned <= description["components"]["schemas"].keys()
    assert "HTTPValidationError" not in mentioned
    assert "swagger" in http.get("/docs").text


class TestOtherFormats:
    @pytest.mark.parametrize(
        "compress", [gzip.compress, zlib.compress, lambda raw: gzip.compress(raw[:9]) + gzip.compress(raw[9:])]
    )
    def test_compressed_bodies(self, http, compress):
        x = np.zeros(3 * 2**20 + 5, np.int8)
        body = compress(msgpack.packb({"inputs": [wire(x), 1]}))
        headers = {**MSGPACK, "content-encoding": "deflate" if compress is zlib.compress else "gzip"}
        assert_same_bits(
            array_of(msgpack.unpackb(http.post("/v1/ops/add", content=body, headers=headers).content)["outputs"][0]),
            x + 1,
        )
        refusal(http.post("/v1/ops/add", content=body[:-5], headers=headers), "malformed_body")

    def test_replies_as_files(self, http):
        def ask(op, x, accept, **attrs):
            return post_msgpack(http, f"/v1/ops/{op}", {"inputs": [wire(x)], "attrs": attrs}, accept=accept)

        assert_same_bits(np.load(io.BytesIO(ask("abs", X, "application/x-npy").content)), X)
        top = safetensors.numpy.load(ask("top_k", X, "application/x-safetensors", k=1).content)
        assert {name: array.tolist() for name, array in top.items()} == {"values": [[2], [5]], "indices": [[2], [2]]}
        assert "safetensors" in refusal(ask("top_k", X, "application/x-npy", k=1))
        assert "safetensors" in refusal(ask("abs", X.astype(DType.BFLOAT16.numpy), "application/x-npy"))

    @pytest.mark.parametrize("stored", [X, X.astype(">f4"), np.asfortranarray(X), np.asfortranarray(X.astype(">f4"))])
    def test_multipart_and_msgpack_numpy_in_any_order(self, http, stored):
        files = {"x": ("x.npy", npy_bytes(stored)), "y": (None, "0.5"), "spec": (None, '{"expr": "x + y"}')}
        assert_same_bits(array_of(http.post("/v1/run", files=files).json()["outputs"][0]), X + 0.5)
        body = msgpack.packb({"inputs": [stored, np.float32(0.5)]}, default=msgpack_numpy.encode)
        reply = msgpack.unpackb(http.post("/v1/ops/add", content=body, headers=MSGPACK).content)
        assert_same_bits(array_of(reply["outputs"][0]), X + 0.5)

    def test_parts_of_one_name_are_a_variadic_operand(self, http):
        files = [("arrays", ("a.npy", npy_bytes(X))), ("arrays", ("b.npy", npy_bytes(-X)))]
        assert_same_bits(array_of(http.post("/v1/ops/concat", files=files).json()["outputs"][0]), np.concat([X, -X]))

    @pytest.mark.parametrize(
        ("content", "said"),
        [
            (npy_bytes(np.array([{}], object)), "never read"),
            (npy_bytes(X.astype(DType.BFLOAT16.numpy)), "how NumPy saves bfloat16"),
            (npy_bytes(X.astype(complex)), "not supported"),
            (npy_bytes(X)[:-1], "but 23 follow"),
            (npy_bytes(X) + b"\0", "but 25 follow"),
            (npy_bytes(X)[:20], "header is damaged"),
            (npy_bytes(X).replace(b"(2, 3)", b"(-6,) "), "0 or more"),
            (b"PK\x03\x04", ".npz"),
        ],
    )
    def test_bad_npy_files(self, http, content, said):
        assert said in refusal(http.post("/v1/ops/abs", files={"x": ("x.npy", content)}))
        assert said in refusal(
            http.put("/v1/tensors/bad", content=content, headers={"content-type": "application/x-npy"})
        )

    def test_a_pickle_in_a_msgpack_numpy_map_is_never_read(self, http):
        body = msgpack.packb({"inputs": [np.array([{}], object)]}, default=msgpack_numpy.encode)
        assert "never read" in refusal(http.post("/v1/ops/abs", content=body, headers=MSGPACK), "invalid_tensor")


def test_each_limit_names_its_setting(tmp_path):
    limits = {
        "max_body_bytes": 200_000,
        "max_text_bytes": 20_000,
        "max_result_bytes": 100_000,
        "max_rank": 3,
        "max_nodes": 4,
    }
    with in_process(data_dir=tmp_path, **limits) as http:
        big = msgpack.packb({"inputs": [wire(np.zeros(200_000, np.int8))]})
        for setting, response in [
            ("MAX_BODY_BYTES", http.post("/v1/ops/abs", content=big, headers=MSGPACK)),
            ("MAX_BODY_BYTES", http.post("/v1/ops/abs", content=iter([big]), headers=MSGPACK)),
            (
                "MAX_BODY_BYTES",
                http.post("/v1/ops/abs", content=gzip.compress(big), headers={**MSGPACK, "content-encoding": "gzip"}),
            ),
            ("MAX_TEXT_BYTES", http.post("/v1/ops/abs", json={"inputs": [[0] * 20_000]})),
            ("MAX_TEXT_BYTES", post_msgpack(http, "/v1/ops/abs", {"inputs": [[0] * 20_000]})),
            ("MAX_RESULT_BYTES", http.post("/v1/ops/add", json={"inputs": [[0] * 200, [[0]] * 200]})),
            ("MAX_RESULT_BYTES", post_msgpack(http, "/v1/ops/argwhere", {"inputs": [wire(np.ones(20_000, bool))]})),
            ("MAX_RANK", http.post("/v1/ops/abs", json={"inputs": [[[[[1]]]]]})),
            ("MAX_RANK", http.post("/v1/ops/expand_dims", json={"inputs": [[[[1]]]]})),
            ("MAX_NODES", http.post("/v1/run", json={"expr": "x+x+x+x+x+x", "inputs": {"x": 1}})),
        ]:
            assert f"TENSOROPS_{setting}" in refusal(response, "limit_exceeded")
        assert post_msgpack(http, "/v1/ops/argwhere", {"inputs": [wire(np.zeros(20_000, bool))]}).is_success


@pytest.mark.parametrize("size", [3, 50_000])
def test_a_remembered_envelope_never_stands_for_another_call(http, size):
    """These bodies all have one length, and each is sent often enough to be remembered."""
    rng = np.random.default_rng(0)
    for dtype, fill, device in [("int32", 1, "ipu:0"), ("int32", 2, "ipu:0"), ("int16", 1, "ipu:1")] * 4:
        bytes_, x = rng.integers(0, 3, size, np.uint8), rng.integers(0, 99, size * 4 // np.dtype(dtype).itemsize, dtype)
        inputs = {"c": {**wire(bytes_), "dtype": "bool"}, "x": wire(x, device=device), "fill": fill}
        reply = post_msgpack(http, "/v1/run", {"expr": f"where(c, x[:{size}], fill), c", "inputs": inputs})
        picked, mask = msgpack.unpackb(reply.content)["outputs"]
        assert picked["device"] == device
        assert_same_bits(array_of(picked), np.where(bytes_, x[:size], fill))
        assert_same_bits(array_of(mask), bytes_ != 0)
        assert post_msgpack(http, "/v1/run", {"expr": "x", "inputs": inputs}, accept="application/json").json()


def test_a_remembered_envelope_still_checks_values_and_shapes_that_come_from_data(http):
    for shape in ([2, 3], [2, 3], [2, 3], [3, 2]):
        reply = post_msgpack(http, "/v1/ops/onnx.Reshape", {"inputs": [wire(X), wire(np.array(shape))]})
        assert msgpack.unpackb(reply.content)["outputs"][0]["shape"] == shape
    statuses = [
        post_msgpack(http, "/v1/ops/take", {"inputs": [wire(X), wire(np.array(n))]}).status_code for n in range(8)
    ]
    assert statuses == [200] * 6 + [422] * 2


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/docs",
        "/healthz",
        "/v1/ops/add",
        "/v1/programs",
        "/v1/tensors/long",
        "/v1/tensors/none",
        "/v2",
        "/nowhere",
    ],
)
def test_head_is_get_without_the_body(server, path):
    server.http.post("/v1/run", json={"expr": "arange(20000)", "outputs": [{"store": "long"}]})
    for accept in ("application/json", "application/x-npy"):
        head, get = (server.http.request(method, path, headers={"accept": accept}) for method in ("HEAD", "GET"))
        assert (head.status_code, head.content) == (get.status_code, b"")
        for name in ("content-type", "content-length", "etag", "vary"):
            assert head.headers.get(name) == get.headers.get(name)


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("POST", "/v1/tensors/x", "DELETE, GET, HEAD, PATCH, PUT"),
        ("PUT", "/v1/ops/add", "GET, HEAD, POST"),
        ("HEAD", "/v1/run", "POST"),
        ("DELETE", "/v1/jobs", "GET, HEAD, POST"),
        ("POST", "/docs", "GET, HEAD"),
        ("GET", "/v2/models/add/infer", "POST"),
    ],
)
def test_a_405_lists_every_method_of_the_path(http, method, path, allowed):
    reply = http.request(method, path)
    assert (reply.status_code, reply.headers["allow"]) == (405, allowed)
