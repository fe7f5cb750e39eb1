"""The real tritonclient against a running server."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.tensors import assert_same_bits, edges
from tensorops.schemas.dtypes import DType

MASK, X = np.array([[True], [False]]), np.array([[1, 2], [3, 4]], np.float32)


@pytest.fixture
def stub(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


def test_health_and_metadata(stub, client):
    client.put_program("scale", {"inputs": {"x": {"dtype": "float16", "shape": [None, 2]}}, "expr": "x * 2"})
    assert stub.is_server_live()
    assert stub.is_server_ready()
    assert "binary_tensor_data" in stub.get_server_metadata()["extensions"]
    assert [
        stub.is_model_ready(*model) for model in (["where"], ["scale"], ["tosa.select", "1.1"], ["nope"], ["add", "7"])
    ] == [True] * 3 + [False] * 2
    assert stub.get_model_metadata("scale")["inputs"] == [{"name": "x", "datatype": "FP16", "shape": [-1, 2]}]
    assert stub.get_model_metadata("tosa.select")["versions"] == ["1", "1.1"]
    for model in (index := stub.get_model_repository_index()):
        assert stub.get_model_metadata(model["name"], model["version"])["outputs"]
    assert {"scale", "onnx.Where"} <= {model["name"] for model in index}
    assert_same_bits(stub.infer("scale", inputs(x=X.astype("f2"))).as_numpy("output"), 2 * X.astype("f2"))


@pytest.mark.parametrize("binary", [True, False])
def test_every_dtype_in_and_out(stub, binary):
    for dtype in set(DType) - (set() if binary else {DType.BFLOAT16}):
        x = np.append(edges(dtype)[edges(dtype) == edges(dtype)], np.array([np.nan] * dtype.is_float, dtype.numpy))
        result = stub.infer(
            "onnx.Identity", inputs(binary, input=x), outputs=[triton.InferRequestedOutput("output", binary)]
        )
        assert_same_bits(result.as_numpy("output"), x)
    for shape in ((), (0, 2)):
        assert stub.infer("abs", inputs(binary, x=np.ones(shape, "i1"))).as_numpy("output").shape == shape


def test_versions_parameters_positions_and_compression(stub):
    wide = X.astype(np.int64)
    result = stub.infer(
        "tosa.select", inputs(INPUT0=MASK, INPUT1=wide, INPUT2=-wide), model_version="1.1", request_id="r1", priority=1
    )
    assert (result.as_numpy("output").tolist(), result.get_response()["id"]) == ([[1, 2], [-3, -4]], "r1")
    result = stub.infer("top_k", inputs(x=X), parameters={"k": 1}, outputs=[triton.InferRequestedOutput("indices")])
    assert (result.as_numpy("indices").tolist(), result.as_numpy("values")) == ([[1], [1]], None)
    for shape, algorithm in (([4, 1], "gzip"), ("[4, 1]", "deflate")):
        options = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
        assert stub.infer("reshape", inputs(x=X), parameters={"shape": shape}, **options).as_numpy("output").shape == (
            4,
            1,
        )


def test_inputs_bind_by_name_never_by_the_order_sent(stub):
    for names in (("INPUT1", "INPUT0"), ("b", "a")):
        result = stub.infer(
            "onnx.Sub",
            inputs(**dict(zip(names, (X, 3 * X), strict=True))),
            outputs=[triton.InferRequestedOutput("OUTPUT0")],
        )
        assert_same_bits(result.as_numpy("OUTPUT0"), 2 * X)
    with pytest.raises(InferenceServerException, match="no operand 'left'"):
        stub.infer("onnx.Sub", inputs(left=X, right=X))


def test_the_same_call_on_other_data(stub):
    for number in range(4):
        assert_same_bits(stub.infer("add", inputs(x1=X, x2=X * number)).as_numpy("output"), X * (number + 1))


def test_errors_have_the_protocol_s_form(stub):
    for model, status, said in (("tosa.select", "400", "need the same dtype"), ("tosa.selekt", "404", "did you mean")):
        with pytest.raises(InferenceServerException, match=said) as refused:
            stub.infer(model, inputs(cond=MASK, then_val=X, else_val=X.astype("f2")))
        assert refused.value.status() == status


@pytest.mark.parametrize(
    ("size", "payload", "stated"),
    [(4, b"123", None), (4, b"12345", None), (-1, b"", None), (4, b"1234", "0"), (4, b"1234", "9999")],
)
def test_broken_framing(server, size, payload, stated):
    head = json.dumps(
        {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "parameters": {"binary_data_size": size}}]}
    )
    headers = {"inference-header-content-length": stated or str(len(head))}
    response = server.http.post("/v2/models/abs/infer", content=head.encode() + payload, headers=headers)
    assert (response.status_code, type(response.json()["error"])) == (400, str)


@pytest.mark.filterwarnings("ignore:Sending a large body directly")  # aiohttp, about tritonclient
def test_the_asyncio_client(server):
    async def infer():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{server.port}") as stub:
            return (await stub.infer("add", inputs(x1=large, x2=large))).as_numpy("output")

    large = np.arange(2**20, dtype=np.float32)
    assert_same_bits(asyncio.run(infer()), 2 * large)


def infer(http, model, tensor=(), **fields):
    given = {"name": "x", "datatype": "FP32", "shape": [2], "data": [-1, 2], **dict(tensor)}
    return http.post(f"/v2/models/{model}/infer", json={"inputs": [given], **fields})


@pytest.mark.parametrize(
    ("tensor", "fields"),
    [
        ({}, {"model_name": "sum", "model_version": "1"}),
        ({"name": "input-0"}, {}),
        ({"name": "input-1"}, {}),
        ({"parameters": {"content_type": "np", "headers": None, "tag": 1}}, {}),
        ({}, {"parameters": {"sequence_id": 0, "sequence_end": False, "X-Team": "a", "triton_enable": True}}),
        ({}, {"parameters": {"content_type": "np", "headers": None, "trace": "a", "axis": 0}}),
        ({}, {"outputs": [{"name": "output", "parameters": {"content_type": "np", "classification": 0}}]}),
    ],
)
def test_what_other_clients_add_is_accepted(http, tensor, fields):
    assert infer(http, "sum", tensor, **fields).json()["outputs"][0]["data"] == [1]


@pytest.mark.parametrize(
    ("model", "tensor", "fields", "said"),
    [
        ("sum", {}, {"parameters": {"keep_dims": True}}, "keepdims"),
        ("abs", {}, {"parameters": {"axis": 0}}, "axis"),
        ("sum", {}, {"parameters": {"dim": 0}}, "dim"),
        ("sum", {}, {"parameters": {"keep-dims": True}}, "keepdims"),
        ("sort", {}, {"parameters": {"direction": "down"}}, "direction"),
        ("abs", {}, {"parameters": {"sequence_id": "a"}}, "sequences"),
        ("abs", {}, {"parameters": {"sequence_start": True}}, "sequences"),
        ("abs", {"parameters": {"scale": 0.5}}, {}, "scale"),
        ("abs", {"parameters": {"shared_memory_region": "r"}}, {}, "not supported"),
        ("abs", {}, {"outputs": [{"name": "output", "parameters": {"classification": 2}}]}, "not supported"),
        ("abs", {"datatype": "INT32", "data": [None, 1]}, {}, "null"),
    ],
)
def test_what_would_change_the_answer_is_not_ignored(http, model, tensor, fields, said):
    reply = infer(http, model, tensor, **fields)
    assert (reply.status_code, said in reply.json()["error"]) == (400, True), reply.text


def test_a_parameter_does_not_pass_for_a_label_if_it_names_an_input(http):
    http.put("/v1/programs/per_user", json={"inputs": {"x": None, "user_weight": 1}, "expr": "x * user_weight"})
    assert "takes no parameters" in infer(http, "per_user", parameters={"user_weight": 2}).json()["error"]
    assert infer(http, "per_user", parameters={"user_id": 2}).json()["outputs"][0]["data"] == [-1, 2]


def test_null_is_nan_only_under_v2(http):
    assert infer(http, "isnan", {"data": [None, 1]}).json()["outputs"][0]["data"] == [True, False]
    assert http.post("/v1/ops/isnan", json={"inputs": [{"dtype": "float32", "data": [None, 1]}]}).status_code == 422


def test_the_health_replies_have_the_protocol_s_fields(server):
    assert server.http.get("/v2/health/live").json()["live"] is True
    assert server.http.get("/v2/health/ready").json()["ready"] is True
