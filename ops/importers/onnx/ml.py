"""Rewrites a model's nodes of ai.onnx.ml for the dialect `onnxml`: lists become tensors, and text labels indices."""

from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx.numpy_helper import from_array

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.importers.onnx.arrays import Allowance
from tensorops.ops.importers.onnx.forests import Forest, listed_numbers
from tensorops.ops.importers.onnx.parsing import nodes_within
from tensorops.ops.importers.onnx.support import op_for
from tensorops.schemas.messages import clip, quote

Labels: TypeAlias = dict[str, list[str] | list[int]]

_DOMAIN = "ai.onnx.ml"
_TEXT, _INDEX = onnx.TensorProto.STRING, onnx.TensorProto.INT64
_LABELLED = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
    "ZipMap": "classlabels_int64s",
}
_PICKS = ("ArrayFeatureExtractor", "Gather")
_MOVES = (*_PICKS, "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
"""These only move the elements of their first input, and so do the same to indices."""


def index_labels(graph: onnx.GraphProto) -> tuple[Labels, set[str]]:
    """Gives the outputs' labels, and what is missing because it needs the text itself."""
    texts, columns, missing = Labels(), Labels(), set[str]()
    tables = {name for node in graph.node if node.op_type in _PICKS for name in node.input[:1]}
    for tensor in graph.initializer:
        if tensor.data_type == _TEXT and tensor.name in tables and [len(tensor.string_data)] == tensor.dims:
            texts[tensor.name] = _decoded(tensor.string_data)
            tensor.CopyFrom(from_array(np.arange(len(tensor.string_data)), tensor.name))
    for node in graph.node:
        check_cancelled()
        source, result = (next(iter(names), "") for names in (node.input, node.output))
        attributes = {each.name: each for each in node.attribute}
        if source in texts and node.op_type == "Cast" and "to" in attributes and attributes["to"].i == _TEXT:
            attributes["to"].i, texts[result] = _INDEX, texts[source]
        elif source in texts and node.op_type in _MOVES and texts.keys().isdisjoint(node.input[1:]):
            texts[result] = texts[source]
        elif texts:
            read = (name for each in nodes_within([node]) for name in each.input if name in texts)
            missing.update(f"the strings {quote(name)} as an input of {clip(node.op_type)}" for name in read)
        if source in columns and node.op_type == "Identity":
            columns[result] = columns[source]
        if node.domain == _DOMAIN and (numbered := _LABELLED.get(node.op_type)):
            if given := attributes.get("classlabels_strings"):
                (columns if node.op_type == "ZipMap" else texts)[result] = _decoded(given.strings)
                given.CopyFrom(onnx.AttributeProto(name=numbered, type=given.INTS, ints=range(len(given.strings))))
            elif node.op_type == "ZipMap" and numbered in attributes:
                columns[result] = list(attributes[numbered].ints)
    missing.update(f"the strings {quote(value.name)} as an input" for value in graph.input if value.name in texts)
    for value in (*graph.output, *graph.value_info):
        if value.name in texts:
            value.type.tensor_type.elem_type = _INDEX
    labels = texts | columns
    return {value.name: labels[value.name] for value in graph.output if value.name in labels}, missing


def make_tensors(model: onnx.ModelProto, allowance: Allowance) -> None:
    """So that they are stored and shared as weights."""
    for node in nodes_within(node for body in (model.graph, *model.functions) for node in body.node):
        check_cancelled()
        if node.domain != _DOMAIN or not (op := op_for(node, 0)):
            continue
        made: dict[str, Any] = Forest(node, allowance).attributes() if "splits" in op.by_name else {}
        for given in (each for each in node.attribute if not each.ref_attr_name):
            if op.aliases.get(given.name, given.name) in op.by_name and given.type in (given.INTS, given.FLOATS):
                given.CopyFrom(onnx.helper.make_attribute(given.name, from_array(listed_numbers(given))))
        for name, value in made.items():
            node.attribute.append(onnx.helper.make_attribute(name, value if type(value) is str else from_array(value)))


def free_output_sizes(graph: onnx.GraphProto) -> None:
    """skl2onnx misstates them, as for a forest with several targets, and onnxruntime only warns."""
    if any(node.domain == _DOMAIN for node in graph.node):
        for axis in (axis for value in graph.output for axis in value.type.tensor_type.shape.dim):
            axis.Clear()


def _decoded(strings: Any) -> list[str]:
    return [each.decode(errors="replace") for each in strings]
