"""ONNX Runtime's CPU provider, with all graph optimisations. Its arena reuses memory even for `new`."""

import ast
import os
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto, helper

from benchmarks.harness.prepared import Prepared, first
from benchmarks.harness.rows import Unsupported
from benchmarks.models import Call
from benchmarks.workloads import COORDINATES, Workload

_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Gt: "Greater"}
_FUNCTIONS = {"where": "Where", "nonzero": "NonZero"}


def new(workload: Workload) -> Prepared:
    call = partial(_session(workload).run, None, workload.arrays())
    return Prepared(call, lambda outputs: outputs[0].T if workload.expr == COORDINATES else outputs[0])


def out(workload: Workload) -> Prepared:
    if workload.expr == COORDINATES:
        raise Unsupported("an output buffer needs a known shape")
    session, result = _session(workload), np.empty(workload.result.shape, workload.result.dtype)
    binding, arrays = session.io_binding(), workload.arrays()
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, onnxruntime.OrtValue.ortvalue_from_numpy(result))
    return Prepared(partial(session.run_with_iobinding, binding), lambda _: result)


def model(call: Call, folder: Path) -> Prepared:
    return Prepared(call.on(partial(_open(folder / call.file, alone=True).run, None)), first)


def in_turn(calls: list[Call], folder: Path) -> Prepared:
    session, inputs = _open(folder / calls[0].file, alone=True), [call.inputs() for call in calls]
    return Prepared(lambda: [session.run(None, each)[0] for each in inputs], first)


def answers(file: Path) -> Prepared:
    """Some inputs, and the outputs without any optimisation. A list of maps becomes a matrix."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # With more, trees are summed in another order, and tied votes fall otherwise.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    given = Call(file.name, 500 if file.name.startswith("rows") else 1, 21).inputs()
    outputs = [
        np.float32([[row[label] for label in sorted(row)] for row in each]) if isinstance(each, list) else each
        for each in session.run(None, given)
    ]
    return Prepared(lambda: ([given[port.name] for port in session.get_inputs()], outputs), tuple)


def _session(workload: Workload) -> onnxruntime.InferenceSession:
    if any(operand.dtype == "bfloat16" for operand in workload.operands.values()):
        raise Unsupported("no bfloat16 arrays")
    return _open(_model(workload).SerializeToString())


def _open(source: bytes | Path, *, alone: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    # Each session has a pool of its own, which would otherwise spin on into the other variant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "0" if alone else "1")
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _model(workload: Workload) -> ModelProto:
    nodes: dict[str, NodeProto] = {}

    def lower(tree: ast.expr) -> str:
        match tree:
            case ast.Name(name):
                return name
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                kind, operands = _OPERATORS[type(operator)], [left, right]
            case ast.Call(ast.Name(function), operands):
                kind = _FUNCTIONS[function]
        name = ast.unparse(tree)  # so that a repeated part is one node
        nodes[name] = helper.make_node(kind, [lower(operand) for operand in operands], [name])
        return name

    output = helper.make_empty_tensor_value_info(lower(ast.parse(workload.expr, mode="eval").body))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype)), operand.shape)
        for name, operand in workload.operands.items()
    ]
    graph = helper.make_graph(list(nodes.values()), "workload", inputs, [output])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
