"""Parsing an ONNX file, and going through its parts."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx
from google.protobuf.message import DecodeError

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import MalformedBody
from tensorops.schemas.limits import Limits
from tensorops.schemas.onnx_files import DAMAGED, without_weights

_AS_RAW_DATA = "save its weights as raw_data, as onnx.numpy_helper.from_array does, or raise that setting"


def parse(content: Buffer, limits: Limits, reserve: Callable[[int], None]) -> onnx.ModelProto:
    """Its large tensors stay where they are, as external data in `OWN_FILE`. `reserve` is told of the other bytes."""
    copied = 0

    def on_copy(nbytes: int) -> None:
        nonlocal copied
        check_cancelled()
        copied += nbytes
        limits.enforce("max_body_bytes", copied, "the model has at least {} bytes besides raw weights", _AS_RAW_DATA)
        reserve(nbytes)

    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(without_weights(content, limits, on_copy))
    except DecodeError:
        raise MalformedBody(DAMAGED) from None
    if not model.graph.output:
        raise MalformedBody("this is not an ONNX model, or its graph has no outputs")
    return model


def nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_within(attribute.g.node)


def attributes_of(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> dict[str, onnx.AttributeProto]:
    """In a function's body, an attribute may refer to one that the call has `given`. If it has not, there is none."""
    found = ((each.name, given.get(each.ref_attr_name) if each.ref_attr_name else each) for each in node.attribute)
    return {name: attribute for name, attribute in found if attribute is not None}


def tensors_within(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in nodes_within(node for body in (model.graph, *model.functions) for node in body.node):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.g.initializer


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    """Its `location`, and perhaps `offset` and `length`. There are none if its data is in the model."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return {}
    return {"location": "", **{entry.key: str(entry.value) for entry in tensor.external_data}}
