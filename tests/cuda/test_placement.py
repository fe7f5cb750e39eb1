"""What runs where, and what a GPU's memory holds. The GPUs are the stand-in's."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.cuda import TOTAL_BYTES, CudaError, as_cupy
from support.engines import arrays, engine_with, graph_of, run
from support.jobs import Bench
from support.servers import in_process, post_msgpack, refusal, wait_for
from support.tensors import array_of, assert_same_bits, wire
from tensorops.errors import DeviceUnavailable, LimitExceeded, Overloaded

pytestmark = pytest.mark.cuda_compile

X = np.arange(25_000, dtype=np.float32)


def on_gpu(array, number=0):
    return wire(array, device=f"cuda:{number}")


def evaluate(engine, expr, **inputs):
    (array,) = arrays(engine, graph_of(engine, expr=expr, inputs=inputs))
    return array


def memory(http):
    return next(each["memory"] for each in http.get("/v1/devices").json()["devices"] if each["name"] == "cuda:0")


def put(http, name, array):
    http.put(f"/v1/tensors/{name}", json={"dtype": "float32", "data": array.tolist(), "device": "cuda:0"})


def doubled(http, name):
    (output,) = http.post("/v1/run", json={"expr": "x + x", "inputs": {"x": {"ref": name}}}).json()["outputs"]
    assert output["device"] == "cuda:0"
    return array_of(output)


@pytest.fixture
def service(stand_in, tmp_path):
    """With room on a GPU for three and a half tensors like X."""
    with in_process(backend="reference", data_dir=tmp_path, sync=False, cuda_memory_bytes=7 * X.nbytes // 2) as http:
        yield http


def test_work_on_the_cpu_does_not_look_for_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit(1)")
    code = "from tensorops import ops; print(ops.evaluate('to_device(x, device=\"ipu:0\") + 1', x=[1]))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "[2]\n"


def test_without_cupy_the_remedy_is_the_extra():
    with as_cupy(None), pytest.raises(DeviceUnavailable, match=r"not installed.*tensorops\[cuda\]"):
        run(engine_with(), "add", on_gpu(X), 1)


def test_without_a_driver_the_remedy_is_the_driver(stand_in):
    def fail():
        raise CudaError("cudaErrorInsufficientDriver")

    stand_in.cuda.runtime.getDeviceCount = fail
    with pytest.raises(DeviceUnavailable, match=r"cudaErrorInsufficientDriver.*install NVIDIA's driver"):
        run(engine_with(), "add", on_gpu(X), 1)


def test_without_that_device_the_remedy_names_the_others(stand_in):
    with pytest.raises(DeviceUnavailable, match=r"no device cuda:2; use cpu, cuda:0.* or cuda:1"):
        run(engine_with(), "to_device", X, device="cuda:2")


def test_a_failing_gpu_is_never_replaced_by_the_cpu(stand_in):
    stand_in.fault = "cudaErrorLaunchFailure"
    with pytest.raises(DeviceUnavailable, match="cuda:0 failed"):
        run(engine_with(), "add", on_gpu(X), 1)


def test_a_fused_chain_is_one_launch(stand_in):
    found = evaluate(engine_with(), "where(x + y > 9, (x + y) * x, x - y)", x=on_gpu(X), y=X)
    assert_same_bits(found, np.where(X + X > 9, (X + X) * X, 0))
    assert (stand_in.launches, stand_in.downloaded) == ({"cuda:0": 1}, X.nbytes)


def test_the_same_call_is_planned_anew_for_each_device(stand_in):
    engine = engine_with()
    for device in ("cpu", "cuda:1", "ipu:0", "cuda:0", "cpu"):
        assert_same_bits(run(engine, "add", wire(X, device=device), 1), X + 1)
    assert stand_in.launches == {"cuda:0": 1, "cuda:1": 1}


def test_each_part_of_a_mixed_graph_runs_where_it_is_placed(stand_in):
    expr = 'to_device(to_device(to_device(x[::-1] * 2, device="cuda:0") + 1, device="cuda:1") + 2, device="cpu") * 3'
    assert_same_bits(evaluate(engine_with(), expr, x=X), (X[::-1] * 2 + 3) * 3)
    assert stand_in.launches == {"cuda:0": 1, "cuda:1": 1}
    assert not any("op::multiply(r" in source for source in stand_in.sources)


def test_what_runs_while_checking_runs_on_the_gpu_too(stand_in):
    assert_same_bits(
        evaluate(engine_with(), 'to_device(argwhere(x), device="cpu") + 1', x=on_gpu(X[:9] > 6)), [[8], [9]]
    )
    assert stand_in.launches["cuda:0"]


def test_out_of_memory_is_a_clean_error_and_the_next_call_runs(stand_in):
    engine = engine_with(cuda_memory_bytes=3 * X.nbytes // 2)
    with pytest.raises(LimitExceeded, match="TENSOROPS_CUDA_MEMORY_BYTES") as kept:
        run(engine, "add", on_gpu(X), 1)
    assert kept.value.__traceback__
    assert stand_in.allocated(0) == 0
    stand_in.taken_by_others = TOTAL_BYTES
    with pytest.raises(Overloaded, match="cuda:0 has no room"):
        run(engine, "add", on_gpu(X[:9]), 1)
    stand_in.taken_by_others = 0
    assert_same_bits(run(engine, "add", on_gpu(X[:9]), 1), X[:9] + 1)
    assert stand_in.allocated(0) == 0


def test_a_cached_block_that_is_split_does_not_keep_out_a_call_that_fits(stand_in):
    engine, large, x = engine_with(cuda_memory_bytes=10**6), np.ones(175_000, np.float32), np.tile(X, 4)
    for _ in range(2):
        assert run(engine, "sum", on_gpu(large)) == 175_000
        assert_same_bits(evaluate(engine, "x + x", x=on_gpu(x)), 2 * x)


def test_nor_does_one_that_holds_a_resident_tensor(service):
    assert post_msgpack(service, "/v1/ops/sum", {"inputs": [on_gpu(np.tile(X, 3)[:70_000])]}).is_success
    put(service, "x", x := np.tile(X, 2)[:40_000])
    assert_same_bits(doubled(service, "x"), 2 * x)


def test_a_context_is_opened_only_on_a_gpu_that_is_used(stand_in, service):
    wait_for(lambda: service.get("/readyz").is_success)
    assert stand_in.sources
    assert 'device="cuda:0",kind="total"' in service.get("/metrics").text
    assert "free_bytes" not in memory(service)
    assert not stand_in.contexts
    assert post_msgpack(service, "/v1/ops/add", {"inputs": [on_gpu(X, 1), 1]}).is_success
    assert 'device="cuda:1",kind="free"' in service.get("/metrics").text
    assert "free_bytes" in service.get("/v1/devices").json()["devices"][-1]["memory"]
    assert stand_in.contexts == {1}


def test_a_new_thread_opens_no_context_on_the_first_gpu_even_if_its_call_fails(stand_in):
    engine = engine_with()
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(run, engine, "add", on_gpu(X, 1), 1).result(), X + 1)
    stand_in.fault = "an illegal address"
    with ThreadPoolExecutor(1) as pool, pytest.raises(DeviceUnavailable):
        pool.submit(run, engine, "add", on_gpu(X, 1), 1).result()
    assert stand_in.contexts == {1}


def test_a_thread_that_was_using_another_gpu_is_left_on_it(stand_in):
    stand_in.cuda.runtime.setDevice(0)
    assert_same_bits(run(engine_with(), "add", on_gpu(X, 1), 1), X + 1)
    assert stand_in.cuda.runtime.getDevice() == 0


def test_concurrent_calls_have_a_stream_each_and_streams_are_used_again(stand_in):
    engine = engine_with()
    with ThreadPoolExecutor(4) as pool:
        for number, total in enumerate(pool.map(lambda number: run(engine, "add", on_gpu(X), number), range(40))):
            assert_same_bits(total, X + number)
    assert 1 <= len(stand_in.streams) <= 4


def test_a_resident_tensor_is_uploaded_once_for_each_version(stand_in, service):
    put(service, "x", X)
    for _ in range(3):
        assert_same_bits(doubled(service, "x"), 2 * X)
    assert stand_in.uploaded == memory(service)["resident_bytes"] == X.nbytes
    service.post("/v1/ops/add_", json={"inputs": [{"ref": "x"}, {"ref": "x"}]}).raise_for_status()
    assert_same_bits(doubled(service, "x"), 4 * X)
    assert (stand_in.uploaded, stand_in.launches["cuda:0"]) == (2 * X.nbytes, 5)
    service.delete("/v1/tensors/x")
    wait_for(lambda: memory(service)["used_bytes"] == 0)
    put(service, "x", -X)
    assert_same_bits(doubled(service, "x"), -2 * X)


def test_resident_tensors_make_way_and_come_back(stand_in, service):
    for number, name in enumerate("abc"):
        put(service, name, X + number)
    for name in "abacab":  # Beside a result there is room for two, so c evicts b, and b evicts c.
        assert_same_bits(doubled(service, name), 2 * (X + "abc".index(name)))
    assert stand_in.uploaded == 4 * X.nbytes
    refusal(post_msgpack(service, "/v1/ops/add", {"inputs": [on_gpu(np.tile(X, 2)), 1]}), "limit_exceeded")
    assert_same_bits(doubled(service, "a"), 2 * X)


def test_devices_and_metrics_show_each_gpu(service):
    gpus = [each for each in service.get("/v1/devices").json()["devices"] if "memory" in each]
    assert [(each["name"], each["emulated"], each["memory"]["total_bytes"]) for each in gpus] == [
        ("cuda:0", False, TOTAL_BYTES),
        ("cuda:1", False, TOTAL_BYTES),
    ]
    assert 'tensorops_gpu_memory_bytes{device="cuda:1",kind="budget"} 350000' in service.get("/metrics").text


def test_a_job_streams_through_a_gpu_that_could_not_hold_it(stand_in, tmp_path):
    x = (np.arange(2**19, dtype=np.float32) % 7).reshape(512, 1024)
    bench = Bench(tmp_path, backend="reference", threads=1, cuda_memory_bytes=x.nbytes // 2)
    try:
        inputs = {"x": {**bench.saved("x.npy", x), "device": "cuda:1"}}
        bench.run({"expr": "x + x", "inputs": inputs, "outputs": [{"uri": "twice.npy"}]})
        assert_same_bits(np.load(bench.root / "twice.npy"), 2 * x)
        assert stand_in.uploaded == stand_in.downloaded == x.nbytes
        bench.run({"expr": "sum(x, axis=1)", "inputs": inputs, "outputs": [{"uri": "sums.npy"}]})
        assert_same_bits(np.load(bench.root / "sums.npy"), x.sum(1))
        assert stand_in.downloaded < 1.1 * x.nbytes < 2 * x.nbytes <= stand_in.uploaded  # Only sums came back.
        assert set(stand_in.launches) == {"cuda:1"}
    finally:
        bench.close()
