"""The server's private memory while it takes a generated model of 2 GiB, warms it up and answers a first call."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.harness.memory import peak_private_bytes
from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.servers import launch
from benchmarks.servers.connection import LOOPBACK, Connection, request
from benchmarks.workloads import KI, MI
from tensorops.client import Client

_WIDTH = 2 * KI


def measure(run: Run) -> Iterator[Row]:
    rows = (32 if run.quick else 256) * KI
    cases = {
        "many layers in one file": partial(_save, ["MatMul"] * (rows // _WIDTH - 1), _WIDTH, is_external=False),
        "one matrix as external data": partial(_save, ["Gemm"], rows, is_external=True),
        "one embedding table as external data": partial(_save, ["Gather"], rows, is_external=True),
    }
    for name, save in cases.items():
        if not run.wants(case := f"a model of {rows * _WIDTH * 4 // MI:,} MiB, {name}"):
            continue
        figures, x = Figures(case, "B"), save(path := run.folder() / "model.onnx")
        with launch.tensorops(run) as server, figures.attempt(OURS):
            figures.add(OURS, peak_private_bytes(server.pid, partial(_put_and_call, server.port, path, x)))
            figures.add("limit", 300 * MI)
            with Client(f"{LOOPBACK}:{server.port}") as client:
                client.delete_program("large")
        for file in path.parent.iterdir():
            file.unlink()
        yield figures.within("limit", times=1)


def _save(layers: list[str], rows: int, path: Path, *, is_external: bool) -> np.ndarray:
    """Gives an input for which every result is 1."""
    is_table = layers == ["Gather"]
    x = np.array([0, rows - 1]) if is_table else np.ones((1, _WIDTH), np.float32)
    weight = np.full((rows, _WIDTH), 1 if is_table else 1 / _WIDTH, np.float32).tobytes()
    model = onnx.helper.make_model(onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 21)])
    graph = model.graph
    graph.input.append(onnx.helper.make_tensor_value_info("x0", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    graph.output.add(name=f"x{len(layers)}")
    for number, op in enumerate(layers):
        operands, attrs = [f"x{number}", f"w{number}"], {"transB": 1} if op == "Gemm" else {}
        graph.node.append(onnx.helper.make_node(op, operands[:: -1 if is_table else 1], [f"x{number + 1}"], **attrs))
        tensor = graph.initializer.add(name=f"w{number}", data_type=onnx.TensorProto.FLOAT, dims=[rows, _WIDTH])
        if is_external:
            path.with_name(tensor.name).write_bytes(weight)
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="location", value=tensor.name)
        else:
            tensor.raw_data = weight
    path.write_bytes(model.SerializeToString())
    return x


def _put_and_call(port: int, path: Path, x: np.ndarray) -> None:
    with Client(f"{LOOPBACK}:{port}") as client:
        client.put_program("large", path)
        with Connection(port) as connection:
            connection.send(request("GET", "/v2/models/large/ready"))
        if any((y != 1).any() for y in client.run_program("large", [x]).values()):
            raise Missing("the model gave a wrong result")
