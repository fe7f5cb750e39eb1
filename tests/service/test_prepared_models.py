"""A stored model is checked for all its sizes, planned once, and starts warm from files that its workers share."""

import numpy as np
import pytest

from support.engines import ProgramRunner, compiling_engine
from support.servers import in_process, wait_for
from tensorops.errors import ShapeMismatch
from tensorops.ops import engine as engine_module
from tensorops.ops.backends import weights
from tensorops.ops.backends.weights import Weights
from tensorops.ops.cancellation import Abandoned, within
from tensorops.schemas.codecs import msgpack
from tensorops.schemas.python import tensor_form

WEIGHTS = np.random.default_rng(0).integers(-8, 8, (512, 1024)).astype("f4")
X = np.random.default_rng(1).integers(-8, 8, (3, 40, 1024)).astype("f4")
LAYER = {
    "inputs": {"x": {"dtype": "float32", "shape": [None, None, 1024]}, "w": tensor_form(WEIGHTS)},
    "expr": "maximum(x @ permute_dims(w * 2, axes=[1, 0]), 0)",
}
EXPECTED = np.maximum(X @ (2 * WEIGHTS.T), 0)
MSGPACK = {"content-type": "application/msgpack", "accept": "application/msgpack"}


def free(*shape):
    return {"dtype": "float32", "shape": list(shape)}


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(1) or function(*given, **named))
    return calls


def run(http, x):
    reply = http.post(
        "/v1/programs/m/run", content=msgpack.encode_to_keep({"inputs": [tensor_form(x)]}), headers=MSGPACK
    )
    (output,) = msgpack.msgpack.unpackb(reply.content)["outputs"]
    return np.frombuffer(output["data"], "f4").reshape(output["shape"])


def test_workers_share_one_file_of_packed_weights_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    computed, engine = counting(monkeypatch, weights.Preparation, "compute"), compiling_engine()

    def start_a_worker():
        model = ProgramRunner(engine, Weights(tmp_path), **LAYER)
        for rows in (slice(None), slice(1), slice(2)):  # The second has a plan of its own.
            np.testing.assert_array_equal(*model(x=X[rows]), EXPECTED[rows])

    start_a_worker()
    start_a_worker()
    (file,) = tmp_path.iterdir()
    assert (len(computed), file.stat().st_mode & 0o777) == (1, 0o600)
    file.write_bytes(bytes(64) + file.read_bytes()[64:])
    start_a_worker()
    assert len(computed) == 2


def test_weights_are_not_packed_on_the_event_loop(monkeypatch):
    computed = counting(monkeypatch, weights.Preparation, "compute")
    with pytest.raises(Abandoned):
        within(3600, lambda: ProgramRunner(compiling_engine(), **LAYER)(x=X))
    assert not computed


def test_a_folder_that_cannot_be_written_costs_only_memory(tmp_path):
    (tmp_path / "file").touch()
    np.testing.assert_array_equal(
        *ProgramRunner(compiling_engine(), Weights(tmp_path / "file/below"), **LAYER)(x=X), EXPECTED
    )


def test_a_restarted_model_is_ready_at_full_speed_and_its_files_go_with_it(tmp_path, monkeypatch):
    with in_process(data_dir=tmp_path) as http:
        assert http.put("/v1/programs/m", content=msgpack.encode_to_keep(LAYER), headers=MSGPACK).is_success
        np.testing.assert_array_equal(run(http, X), EXPECTED)
    computed = counting(monkeypatch, weights.Preparation, "compute")
    with in_process(data_dir=tmp_path) as http:
        wait_for(lambda: http.get("/readyz").is_success)
        planned = counting(monkeypatch, engine_module, "make_plan")
        for x, expected in ((X, EXPECTED), (X[:2, :7], EXPECTED[:2, :7])):
            np.testing.assert_array_equal(run(http, x), expected)
        assert not computed + planned
        next(tmp_path.glob("prepared/*/shapes.json")).write_text("7")
        np.testing.assert_array_equal(run(http, X[:1]), EXPECTED[:1])
        assert http.delete("/v1/programs/m").is_success
        wait_for(lambda: not any((tmp_path / "prepared").iterdir()))


@pytest.mark.parametrize(
    ("inputs", "expr"),
    [
        ({"x": free(None, 2), "y": free(3)}, "x + y"),
        ({"x": free(2, None), "y": free(3, 1)}, "x + y"),
        ({"x": free(None, None, 2), "y": free(None, None, 2), "w": free(5, 4)}, "softmax(x + y)[:, :512] @ w"),
        ({"x": free(None, 2), "y": free(None, 3)}, "concat(x, y, axis=0)"),
        ({"x": free(None, None), "w": free(8, 4), "b": free(2)}, "x @ w + b"),
        ({"x": free(1, 3, None, None), "w": free(4, 3, 3, 3), "b": free(5, 1, 1)}, "onnx.Conv(x, w) + b"),
    ],
)
def test_a_model_that_fails_for_every_size_is_refused_and_the_old_one_serves(client, inputs, expr):
    client.put_program("hopeless", {"inputs": {"x": free(None)}, "expr": "x + 1"})
    with pytest.raises(ShapeMismatch, match="no choice of the free sizes"):
        client.put_program("hopeless", {"inputs": inputs, "expr": expr})
    assert client.run_program("hopeless", [[1.0]])["output"].tolist() == [2]


@pytest.mark.parametrize(
    ("inputs", "expr", "shapes"),
    [
        ({"x": free(None), "y": free(77)}, "concat(x[:512], x[:1])[1:] @ y", [(77,), (77,)]),
        ({"x": free(None), "y": free(None), "z": free(None)}, "concat(x, y, x, x[:3]) @ z", [(3,), (4,), (13,)]),
        ({"x": free(None, None)}, "reshape(x, [11, 13])", [(13, 11)]),
        ({"x": free(None, None, None), "w": free(8, 4)}, "squeeze(x, axis=1) @ w", [(2, 1, 8), (8, 4)]),
        ({"x": free(None, None, None), "w": free(8, 4)}, "onnx.Squeeze(x, [1]) @ w", [(2, 1, 8), (8, 4)]),
    ],
)
def test_a_model_that_suits_only_some_sizes_is_kept(client, inputs, expr, shapes):
    client.put_program("choosy", {"inputs": inputs, "expr": expr})
    assert client.run_program("choosy", [np.ones(shape, "f4") for shape in shapes])["output"].all()
