"""Models of ai.onnx.ml: labels, damaged trees, and the walk's kernel. tests/differential holds them to onnxruntime."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper

from support.engines import ProgramRunner, compiling_engine
from support.ml_models import model_of, node_of, random_model
from support.random_layers import Draw
from support.tensors import assert_same_bits
from tensorops.ops.importers import definition_of
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.planning.regions import cut
from tensorops.ops.reference import evaluator, function
from tensorops.schemas import errors
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import TRUSTED

X = np.float32([[0, 0], [0, 2], [0, np.nan]])
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [1, 0, 0],
    "nodes_values": [1.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "class_treeids": [0, 0],
    "class_nodeids": [1, 2],
    "class_ids": [0, 0],
    "class_weights": [0.25, 0.75],
    "classlabels_strings": ["no", "yes"],
}


def load(engine, content):
    runner = ProgramRunner(engine, **definition_of(content, {}, engine.limits))
    runner.program.outputs(engine)
    return runner


def stump(**changes):
    return node_of("TreeEnsembleClassifier", **STUMP | changes)


def test_text_labels_are_indices_and_a_zip_map_is_its_tensor(http):
    nodes = [
        stump(),
        helper.make_node("Cast", ["y"], ["label"], to=onnx.TensorProto.STRING),
        node_of("ZipMap", ["z"], ["chances"], classlabels_strings=["no", "yes"]),
    ]
    content, headers = model_of(nodes, X, ["label", "chances"]), {"Content-Type": "application/x-onnx"}
    http.put("/v1/programs/labelled", content=content, headers=headers).raise_for_status()
    entry = http.get("/v1/programs/labelled").json()
    assert [port.get("labels") for port in (*entry["inputs"], *entry["outputs"])] == [None, *[["no", "yes"]] * 2]
    label, chances = http.post("/v1/programs/labelled/run", json={"inputs": [X[:2].tolist()]}).json()["outputs"]
    assert (label["data"], chances["data"]) == ([0, 1], [[0.75, 0.25], [0.25, 0.75]])


def test_a_table_of_text_labels_gives_indices_too(tuned):
    table, picks = helper.make_tensor("table", onnx.TensorProto.STRING, [3], [b"a", b"b", b"c"]), np.int64([2, 0])
    runner = load(tuned, model_of([node_of("ArrayFeatureExtractor", ["table", "x"])], picks, initializers=[table]))
    assert runner.program.outputs(tuned)[0].labels == ["a", "b", "c"]
    assert runner(x=picks)[0].tolist() == [[2, 0]]


@pytest.mark.parametrize(
    ("node", "named"),
    [
        (helper.make_node("Cast", ["y"], ["out"], to=onnx.TensorProto.FLOAT), "the strings 'y' as an input of Cast"),
        (node_of("OneHotEncoder", ["x"], ["out"], cats_strings=["a"]), "'cats_strings' of OneHotEncoder"),
    ],
)
def test_other_strings_are_refused(tuned, node, named):
    with pytest.raises(errors.InvalidGraph, match=named):
        load(tuned, model_of([stump(), node], X))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LEQ", "BRANCH_EQ", "LEAF"]}, "cycle"),
        ({"nodes_truenodeids": [3, 0, 0]}, "a node that there is not"),
        ({"nodes_falsenodeids": [-1, 0, 0]}, "nodes_falsenodeids that is out of range"),
        ({"class_nodeids": [1, 7]}, "a node that there is not"),
        ({"nodes_nodeids": [0, 1, 1]}, "two with one id"),
        ({"nodes_featureids": [2, 0, 0]}, "read feature 2"),
        ({"class_ids": [0, 2]}, "without a label"),
        ({"nodes_values": [1.0]}, "1 nodes_values where it needs 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "known mode"),
        ({"pruned": 1}, "'pruned'"),
    ],
)
def test_a_damaged_tree_is_refused_when_it_is_loaded(tuned, changes, named):
    with pytest.raises(errors.TensorOpsError, match=named):
        load(tuned, model_of([stump(**changes)], X))


def test_a_few_bytes_cannot_ask_for_huge_leaves(tuned):
    attrs = {name.replace("class_", "target_"): value for name, value in STUMP.items() if "labels" not in name}
    with pytest.raises(errors.LimitExceeded):
        load(tuned, model_of([node_of("TreeEnsembleRegressor", n_targets=2**40, **attrs)], X))


def test_a_tile_of_a_walk_needs_only_its_own_rows():
    x = Value(Structural.INPUT, (), DType.FLOAT64, (5, 1), {"name": "x"})
    tables = constant([-1, 0], DType.INT32), constant([[0, -2, -3]], DType.INT32), constant([2], DType.FLOAT64)
    part = cut([prim.descend(x, *tables, 1)], (range(1, 2), range(1, 3)), {x})
    assert part.reads == [(x, (range(1, 3), range(1)))]
    walk = evaluator(part.values, part.inputs, partial(function, limits=TRUSTED))
    assert walk(np.float64([[1], [2]]))[0].tolist() == [[1, 2]]


def test_the_kernel_walks_as_the_reference_does(reference):
    content, x = random_model("TreeEnsembleClassifier", Draw(np.random.default_rng(1)))
    compiled, plain = (load(engine, content) for engine in (compiling_engine(), reference))
    for ours, expected in zip(compiled(x=x), plain(x=x), strict=True):
        assert_same_bits(ours, expected)
    assert [each.shape[0] for each in plain(x=x[:0])] == [0, 0]
