"""Traces a call: records each node's operands, attrs and result, for meanings and departures to inspect."""

import contextlib
from collections.abc import Mapping, Sequence

from tensorops.ops.comparing.departures import TracedCall
from tensorops.ops.engine import Engine, NamedTensor
from tensorops.ops.graphs.graph import Call, Name, Node, Output
from tensorops.ops.op import Argument, Role
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.tensors import ANYWHERE, Input, Scalar, Tensor
from tensorops.schemas.values import infer_dtype, scalar_to_array

_LONGEST_CONSTANT = 64


def trace_nodes(engine: Engine, call: Call, outcome: Sequence[NamedTensor] | TensorOpsError) -> dict[Name, TracedCall]:
    """Each node's trace, by name. A lone node's has values; in a larger graph, only dtypes and shapes."""
    nodes = call.graph.nodes
    if len(nodes) == 1 and all(output.source == nodes[0].name for output in call.graph.outputs):
        result = outcome if isinstance(outcome, TensorOpsError) else outcome[0].tensor
        return _traced_calls(nodes, call.inputs, {nodes[0].name: result})
    single = [node for node in nodes if node.op.outputs == ("output",)]
    outputs = tuple(Output(node.name, None, str(node.name)) for node in single)
    try:
        described = engine.describe(
            call._replace(graph=call.graph._replace(outputs=outputs, key=(call.graph.key, "each")))
        )
    except TensorOpsError:
        return {}
    results = {node.name: output.tensor for node, output in zip(single, described, strict=True)}
    return _traced_calls(single, {**call.inputs, **results}, results)


def operand_dtypes(node: Node, given: Sequence[Input]) -> list[DType]:
    """The dtype that the op's rule gives each operand."""
    arguments = [
        Argument(edge.argument, edge.operand, infer_dtype([each.value]), (), ANYWHERE, each.value)
        if isinstance(each, Scalar)
        else Argument(edge.argument, edge.operand, each.dtype, each.shape, ANYWHERE)
        for edge, each in zip(node.edges, given, strict=True)
    ]
    values = [argument for argument in arguments if argument.operand.role is Role.VALUE]
    targets = iter(node.op.dtype(values) if values else ())
    return [next(targets) if each.operand.role is Role.VALUE else each.dtype for each in arguments]


def as_tensors(node: Node, given: Sequence[Input]) -> list[Tensor]:
    """The operands, with each bare scalar as a tensor of the dtype that it takes."""
    if all(isinstance(each, Tensor) for each in given):
        return [each for each in given if isinstance(each, Tensor)]
    tensors = []
    for each, dtype in zip(given, operand_dtypes(node, given), strict=True):
        if isinstance(each, Scalar):
            number = int(each.value) if node.op.bools_are_numbers and type(each.value) is bool else each.value
            each = Tensor.of(scalar_to_array(number, dtype))
        tensors.append(each)
    return tensors


def _traced_calls(
    nodes: Sequence[Node], sources: Mapping[Name, Input], results: Mapping[Name, Tensor | TensorOpsError]
) -> dict[Name, TracedCall]:
    found = {}
    for node in nodes:
        if not all(edge.source in sources for edge in node.edges):
            continue
        with contextlib.suppress(TensorOpsError):  # A scalar that fits no dtype has been refused already.
            operands, attrs = [], dict(node.attrs)
            for edge, tensor in zip(
                node.edges, as_tensors(node, [sources[edge.source] for edge in node.edges]), strict=True
            ):
                if edge.operand.role is not Role.CONSTANT:
                    operands.append(tensor)
                elif tensor.array is not None and tensor.dtype.is_integer:
                    attrs[edge.argument] = tensor.array.reshape(-1)[:_LONGEST_CONSTANT].tolist()
            found[node.name] = TracedCall(operands, attrs, results[node.name])
    return found
