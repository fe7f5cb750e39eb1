"""Cases for every op whose expected results come from outside: a real runtime, ONNX's node tests, or NumPy."""

import json
import math
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from support import random_numbers
from support.differential import unequal
from support.ml_models import ML_IN_NUMPY
from support.tensors import CASES, array_of, assert_close, assert_same_bits
from tensorops.ops import catalogue
from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE
from tensorops.ops.importers.onnx.parsing import nodes_within
from tensorops.ops.importers.onnx.support import OPSETS, missing_for, op_for, opset_of

RECORDED = Path(__file__).parent.parent / "cases" / "recorded"
ORT_EXAMPLES = RECORDED.parent / "ort_examples.json"


class Case(NamedTuple):
    op: str
    inputs: list
    attrs: dict
    expected: list
    assert_matches: Callable


def all_cases():
    return [*from_runtimes(), *from_ort_examples(), *from_onnx(), *from_numpy(), *from_random_formulas()]


def from_runtimes():
    """The conformance cases that have a result, and those that `differential/record_cases.py` recorded."""

    def assert_agrees(op, actual, expected):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        with np.errstate(all="ignore"):
            assert not unequal(catalogue.OPS[op], actual, expected).any(), (actual, expected)

    def case_of(case, assert_matches):
        inputs, outputs = ([*map(array_of, tensors)] for tensors in (case["inputs"], case["expect"]["outputs"]))
        return Case(case["op"], inputs, case["attrs"], outputs, assert_matches)

    yield from (case_of(case, assert_same_bits) for case in CASES if "outputs" in case["expect"])
    for file in sorted(RECORDED.glob("*.jsonl")):
        for case in map(json.loads, file.read_text().splitlines()):
            yield case_of(case, assert_close if "Softmax" in case["op"] else partial(assert_agrees, case["op"]))


def from_ort_examples():
    """The catalogue's examples, with the answers that `differential/record_ort_examples.py` recorded."""
    for name, answer in json.loads(ORT_EXAMPLES.read_text()).items():
        example, expected = catalogue.example(catalogue.OPS[name]), np.array(answer["data"], answer["dtype"])
        assert_matches = partial(assert_close, scale=float(abs(expected).max()))
        yield Case(name, example["inputs"], example.get("attrs", {}), [expected], assert_matches)


LEFT_OUT = re.compile(
    r"SequenceMap|String.*|TfIdfVectorizer|ImageDecoder"
    r"|Random.*|Bernoulli"
)

DISPUTED = re.compile(
    # The standard's own function bodies lose the digits that these ask for. The operators themselves pass.
    r"test_(logsoftmax_small_log_probability|sce_small_loss|attention_4d_causal_fp16).*_expanded.*"
    # It counts what ceil_mode adds as padding, unlike onnxruntime and the same test in onnx 1.21.
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    # They expect the rounding error of NumPy's float32 transform, 1.9e-7, where the answer is 0.
    r"|test_dft_inverse(_opset19)?"
)


class NodeTest(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list
    expected: list
    assert_matches: Callable


def node_tests():
    """ONNX's own tests, but for `LEFT_OUT`, other dtypes and older rules. Each has its own tolerance."""

    def assert_matches(test, actual, expected):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = max(test.rtol, 2**-6) if expected.dtype.name == "bfloat16" else test.rtol  # as in ONNX's runner
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, test.atol)

    def arrays(given):
        return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in given]

    with warnings.catch_warnings(action="ignore"):  # They are computed now, and some overflow or divide by zero.
        tests = load_model_tests(kind="node")
    for test in tests:
        graph = test.model.graph
        codes = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        is_in_scope = all(
            node.domain in ("", "ai.onnx.ml") and not LEFT_OUT.fullmatch(node.op_type)
            for node in nodes_within(graph.node)
        )
        if (
            is_in_scope
            and codes <= set(DTYPE_BY_CODE)
            and (opset_of(test.model.opset_import) in OPSETS or graph.node[0].domain or not missing_for(test.model, ()))
            and "training_dropout" not in test.name
            and not DISPUTED.fullmatch(test.name)
        ):
            yield NodeTest(test.name, test.model, *map(arrays, test.data_sets[0]), partial(assert_matches, test))


def from_onnx():
    """Each operator's first node test with a result that is not empty, as a direct call. test_models.py runs all."""

    def attr(attribute):
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    cases = {}
    alone = [test for test in node_tests() if [each.domain for each in nodes_within(test.model.graph.node)] == [""]]
    alone = [test for test in alone if test.model.graph.node[0].output[0]]
    for test in sorted(alone, key=lambda test: (test.expected[0].size == 0, len(test.expected), test.name)):
        (node,) = test.model.graph.node
        by_name = dict(zip((value.name for value in test.model.graph.input), test.inputs, strict=True))
        op = op_for(node, opset_of(test.model.opset_import)).name
        attrs = {each.name: attr(each) for each in node.attribute}
        cases.setdefault(
            op,
            Case(
                op,
                [*map(by_name.get, node.input)],
                attrs,
                test.expected[: len(catalogue.OPS[op].outputs or test.expected)],
                test.assert_matches,
            ),
        )
    return cases.values()


def scatter_add(x, indices, updates):
    np.add.at(total := x.copy(), indices, updates)
    return total


def put_along_axis(x, indices, values, axis):
    np.put_along_axis(changed := x.copy(), indices, values, axis)
    return changed


def top_k(x, k):
    order = np.argsort(-x, stable=True)[:k]
    return x[order], order


def sequence(tensors):
    return np.concat([x.ravel() for x in tensors]), np.int64([x.shape for x in tensors])


IN_NUMPY = {
    **ML_IN_NUMPY,
    "numpy.add_": np.add,
    "numpy.astype": lambda x, dtype: x.astype(dtype),
    "numpy.concat": lambda *arrays: np.concat(arrays),
    "numpy.einsum": lambda *operands, subscripts: np.einsum(subscripts, *operands),
    "numpy.empty": np.zeros,
    "numpy.empty_like": np.zeros_like,
    "numpy.erf": lambda x: np.vectorize(math.erf)(x).astype(x.dtype),
    "numpy.expand_dims": partial(np.expand_dims, axis=0),
    "numpy.eye": lambda n_rows: np.eye(n_rows),
    "numpy.index": lambda x, indices: x[indices],
    "numpy.put_along_axis": put_along_axis,
    "numpy.unique_values": np.unique,
    "numpy.loop": lambda count, total, x, **attrs: (total + x.sum(), total + x.cumsum()),
    "onnx.If": np.where,
    "onnx.SequenceEmpty": lambda: (np.float32([]), np.zeros((0, 0), int)),
    "onnx.SequenceConstruct": lambda *tensors: sequence(tensors),
    "onnx.SplitToSequence": lambda x: sequence(np.split(x, len(x))),
    "onnx.SequenceInsert": lambda values, shapes, x: sequence([*values.reshape(2, 2), x]),
    "onnx.SequenceErase": lambda values, shapes: sequence(values.reshape(2, 2)[:-1]),
    "onnx.SequenceAt": lambda values, shapes, position: values.reshape(2, 2)[position],
    "onnx.SequenceLength": lambda values, shapes: np.int64(len(shapes)),
    "onnx.ConcatFromSequence": lambda values, shapes, axis: np.concat(values.reshape(2, 2), axis),
    "onnx.Optional": lambda x: sequence([x]),
    "onnx.OptionalHasElement": lambda values, shapes: shapes.any(),
    "onnx.OptionalGetElement": lambda values, shapes: values.reshape(shapes[0]),
    "onnx.GlobalLpPool": lambda x: np.linalg.norm(x, axis=(2, 3), keepdims=True),
    "onnx.Cast@packed": lambda data, source, shape: numpy_helper.to_array(
        helper.make_tensor("", onnx.TensorProto.INT4, shape, data.tobytes(), raw=True)
    ).astype("int8"),
    "onnx.Clip@6": lambda x, max: np.minimum(x, max),
    "onnx.Dropout@7": np.copy,
    "onnx.Pad@2": lambda x, pads: np.pad(x, pads),
    "onnx.BatchNormalization@9": lambda x, scale, bias, *_: (x - x.mean()) / np.sqrt(x.var() + 1e-5) * scale + bias,
    "onnx.GridSample@16": lambda x, grid: np.array(
        [[[[x[0, 0, 1, 1], [0.75, 0.25] @ x[0, 0, :2, 1:] @ [0.25, 0.75]]]]]
    ),
    "onnx.RoiAlign@10": lambda x, rois, images: np.mean(
        [x[..., y : y + 2, z : z + 2] for y in (0, 1) for z in (0, 1)], 0
    ).mean((2, 3), keepdims=True),
    "onnx.MaxRoiPool": lambda x, rois, pooled_shape: x[..., :2, :2].max((2, 3), keepdims=True),
    "onnx.Resize@10": lambda x, scales: x.repeat(2, 2),
    "numpy.getitem": lambda x, key: x[..., slice(*key[1])],
    "numpy.log_softmax": lambda x: x - np.logaddexp.reduce(x, -1, keepdims=True),
    "numpy.saturating_add": np.add,
    "numpy.scatter_add": scatter_add,
    "numpy.setitem": lambda x, values, key: np.where(np.arange(2) == key[1], values, x),
    "numpy.sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "numpy.softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "numpy.stack": lambda *arrays: np.stack(arrays),
    "numpy.take_along_axis": partial(np.take_along_axis, axis=-1),
    "numpy.tile": lambda x, repetitions: np.tile(x, repetitions),
    "numpy.to_device": lambda x, device: x,
    "numpy.top_k": top_k,
    "nd4j.add": np.add,
    "nd4j.broadcast_to": np.broadcast_to,
    "nd4j.cast": lambda x, dtype: x.astype(dtype),
    "nd4j.permute": np.transpose,
    "nd4j.reshape": np.reshape,
    "popxl.cast": lambda x, data_type: x.astype(data_type),
    "popxl.io_tile_copy": np.copy,
    "popxl.ipu_copy": lambda x, destination: x,
    "popxl.reshape": np.reshape,
    "popxl.transpose": np.transpose,
}
"""Ops that NumPy has under another name or signature, or as a formula. ND4J and PopXL cannot be run."""


def from_random_formulas():
    for op, inputs, attrs, expected in random_numbers.formulas():
        yield Case(op, inputs, {**attrs, "seed": random_numbers.SEED}, [expected], assert_close)


def from_numpy():
    """Each op's example from the catalogue, as NumPy computes it. test_numpy_dialect.py sweeps dtypes and edges."""
    for name, op in catalogue.OPS.items():
        if function := IN_NUMPY.get(name) or getattr(np, name.removeprefix("numpy."), None):
            example = catalogue.example(op)
            inputs, attrs = example["inputs"], example.get("attrs", {})
            arrays = [np.array(x["data"], x["dtype"]) if isinstance(x, dict) else np.array(x) for x in inputs]
            with np.errstate(all="ignore"):
                result = function(*arrays, **attrs)
            yield Case(name, inputs, attrs, list(result) if isinstance(result, tuple) else [result], assert_close)
