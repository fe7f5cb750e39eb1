"""Seeded random models of one node of ai.onnx.ml, and formulas for the catalogue's examples of that dialect."""

from collections import defaultdict
from functools import partial

import numpy as np
from onnx import ValueInfoProto, helper
from onnx.numpy_helper import from_array

FEATURES = 4
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
LEVELS = [-np.inf, -1.0, 0.0, 0.5, 1.0, 2.0, np.inf]
"""Features and thresholds take few values, so that they are often equal."""


def node_of(name, inputs=("x",), outputs=None, **attrs):
    outputs = outputs or ["y", "z"][: 1 + name.endswith("Classifier")]
    return helper.make_node(name, inputs, outputs, domain="ai.onnx.ml", **attrs)


def model_of(nodes, x, outputs=None, initializers=(), version=3):
    port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
    outputs = [ValueInfoProto(name=name) for name in outputs or nodes[-1].output]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    graph = helper.make_graph(nodes, "g", [port], outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def numbers(draw, *shape):
    return draw.floats(*shape).ravel().tolist()


def rows(draw, *dtypes):
    return (3 * draw.floats(9, FEATURES)).astype(draw.pick("float32", *dtypes))


def levels(draw, *dtypes):
    return draw.rng.choice([*LEVELS, np.nan], (70, FEATURES)).astype(draw.pick("float32", *dtypes))


def labels(draw, count):
    return (3 * draw.rng.permutation(count) + 2).tolist()


def forest(draw, kind, trees, votes):
    """`votes` gives a leaf's targets and weights, from its tree."""
    attrs = defaultdict(list)

    def append(prefix, **fields):
        for name, value in fields.items():
            attrs[f"{prefix}_{name}"].append(value)

    def grow(tree, node, depth):
        is_leaf = not depth or not draw.int(0, 5)
        append("nodes", treeids=tree, nodeids=len(ids), values=draw.pick(*LEVELS), featureids=draw.int(0, FEATURES - 1))
        append("nodes", modes="LEAF" if is_leaf else draw.pick(*MODES), missing_value_tracks_true=draw.int(0, 1))
        append("nodes", truenodeids=0, falsenodeids=0)
        ids.append(own := len(ids))
        for target, weight in votes(tree) if is_leaf else ():
            append(kind, treeids=tree, nodeids=own, ids=target, weights=weight)
        for side in () if is_leaf else ("true", "false"):
            attrs[f"nodes_{side}nodeids"][node] = len(ids)
            grow(tree, len(attrs["nodes_modes"]), depth - 1)

    for tree in range(trees):
        ids = []
        grow(tree, len(attrs["nodes_modes"]), 3)
    return dict(attrs)


def tree_regressor(draw):
    """onnxruntime drops the base value of a target without a vote, and most transforms of a single target."""
    count = draw.int(1, 3)
    attrs = draw.some(base_values=numbers(draw, count), aggregate_function=draw.pick("AVERAGE", "MIN", "MAX"))
    attrs |= draw.some(post_transform=draw.pick(*TRANSFORMS[:3])) if count > 1 else {}

    def votes(tree):
        return [*enumerate(numbers(draw, count))][0 if "base_values" in attrs else draw.int(0, count - 1) :]

    return levels(draw, "float64"), {"n_targets": count, **attrs, **forest(draw, "target", draw.int(1, 10), votes)}


def tree_classifier(draw):
    count, is_boosted = draw.int(3, 4), draw.int(0, 1)

    def votes(tree):
        return [(tree % count, *numbers(draw, 1))] if is_boosted else enumerate(numbers(draw, count))

    attrs = draw.some(base_values=numbers(draw, count), post_transform=draw.pick(*TRANSFORMS))
    return levels(draw), {
        **forest(draw, "class", draw.int(4, 10), votes),
        "classlabels_int64s": labels(draw, count),
        **attrs,
    }


def binary_tree_classifier(draw):
    least = draw.pick(0, -0.3)
    attrs = forest(draw, "class", 4, lambda _: [(0, draw.rng.uniform(least, 0.3))])
    attrs |= draw.some(base_values=[0.1], post_transform=draw.pick("LOGISTIC", "LOGISTIC", "SOFTMAX"))
    return levels(draw), {"classlabels_int64s": labels(draw, 2), **attrs}


def tree_ensemble(draw):
    """Each tree is a full one of three nodes."""
    trees, x = draw.int(1, 10), levels(draw, "float64")
    modes, first = draw.ints(3 * trees, 0, 6), np.arange(trees)[:, None]
    members = [each for _ in range(modes.count(6)) for each in (*[2.0, 1.0][: draw.int(1, 2)], np.nan)]
    attrs = {
        "n_targets": 2,
        "tree_roots": [*range(0, 3 * trees, 3)],
        "nodes_modes": from_array(np.uint8(modes)),
        "nodes_featureids": draw.ints(3 * trees, 0, FEATURES - 1),
        "nodes_splits": from_array(draw.rng.choice(LEVELS, 3 * trees).astype(x.dtype)),
        "leaf_targetids": draw.ints(4 * trees, 0, 1),
        "leaf_weights": from_array(draw.floats(4 * trees).astype(x.dtype)),
        **({"membership_values": from_array(np.array(members, x.dtype))} if members else {}),
        **draw.some(aggregate_function=draw.int(0, 3), post_transform=draw.pick(0, 3)),  # onnxruntime swaps 1 and 2.
    }
    for side, children in (("true", [1, 0, 2]), ("false", [2, 1, 3])):
        attrs[f"nodes_{side}nodeids"] = (first * [3, 4, 4] + children).ravel().tolist()
        attrs[f"nodes_{side}leafs"] = [0, 1, 1] * trees
    return x, attrs


def linear(draw, count):
    return {"coefficients": numbers(draw, count, FEATURES), "intercepts": numbers(draw, count)}


def linear_regressor(draw):
    x, attrs = rows(draw), linear(draw, count := draw.int(1, 3))
    if draw.int(0, 1):
        return x / 99, attrs | {"targets": count, "intercepts": [0.4] * count, "post_transform": "PROBIT"}
    return x, attrs | {"targets": count}


def linear_classifier(draw):
    attrs = linear(draw, count := draw.int(1, 4)) | draw.some(post_transform=draw.pick(*TRANSFORMS), multi_class=1)
    return rows(draw, "float64", "int64"), {"classlabels_ints": labels(draw, max(count, 2)), **attrs}


def kernel(draw, count):
    kind = draw.pick("LINEAR", "POLY", "RBF", "SIGMOID")
    return {"kernel_type": kind, "kernel_params": [0.1, 0.5, 3.0], "support_vectors": numbers(draw, count, FEATURES)}


def svm_regressor(draw):
    attrs = draw.pick({"kernel_params": [0.0] * 3}, *[{"n_supports": FEATURES, **kernel(draw, FEATURES)}] * 3)
    return rows(draw), {
        "coefficients": numbers(draw, FEATURES),
        "rho": [0.3],
        **attrs,
        **draw.pick({}, {"one_class": 1}),
    }


def svm_classifier(draw):
    sizes = draw.ints(count := draw.int(2, 4), 1, 3)
    pairs, attrs = count * (count - 1) // 2, kernel(draw, sum(sizes))
    attrs |= {"coefficients": numbers(draw, count - 1, sum(sizes)), "rho": numbers(draw, pairs)}
    attrs |= draw.pick(
        {"prob_a": numbers(draw, pairs), "prob_b": numbers(draw, pairs)}, draw.some(post_transform="LOGISTIC")
    )
    return rows(draw), {"vectors_per_class": sizes, "classlabels_ints": labels(draw, count), **attrs}


def scaler(draw):
    count = draw.pick(1, FEATURES)
    return rows(draw, "float64", "int32"), {"offset": numbers(draw, count), "scale": numbers(draw, count)}


def imputer(draw):
    count = draw.pick(1, FEATURES)
    if draw.int(0, 1):
        return rows(draw).astype("int64"), {"imputed_value_int64s": draw.ints(count, 5, 9), "replaced_value_int64": 1}
    return levels(draw), {"imputed_value_floats": numbers(draw, count), "replaced_value_float": draw.pick(np.nan, 0.5)}


def label_encoder(draw):
    if draw.int(0, 1):
        return rows(draw).astype("int64"), {"keys_int64s": [2, -1, 0], "values_floats": numbers(draw, 3)}
    return levels(draw), {"keys_floats": [2.0, np.nan, 0.5], "values_int64s": [4, 5, 6], **draw.some(default_int64=9)}


NODES = {
    "Binarizer": lambda draw: (rows(draw), draw.some(threshold=0.5)),
    "FeatureVectorizer": lambda draw: (rows(draw, "int64"), {"inputdimensions": [draw.int(2, 6)]}),
    "Imputer": imputer,
    "LabelEncoder": label_encoder,
    "LinearClassifier": linear_classifier,
    "LinearRegressor": linear_regressor,
    "Normalizer": lambda draw: (rows(draw, "int64") * np.int8(draw.int(0, 3)), {"norm": draw.pick("MAX", "L1", "L2")}),
    "OneHotEncoder": lambda draw: (rows(draw, "int64"), {"cats_int64s": [2, -1, 0]}),
    "Scaler": scaler,
    "SVMClassifier": svm_classifier,
    "SVMRegressor": svm_regressor,
    "TreeEnsemble": tree_ensemble,
    "TreeEnsembleClassifier": tree_classifier,
    "TreeEnsembleClassifier of two": binary_tree_classifier,
    "TreeEnsembleRegressor": tree_regressor,
}


def random_model(name, draw):
    """A file, and its input."""
    if name == "ArrayFeatureExtractor":
        x, picks = rows(draw, "int64"), from_array(draw.integers("int64", draw.shape(1, 2), 0, FEATURES - 1), "picks")
        return model_of([node_of(name, ["x", "picks"])], x, initializers=[picks]), x
    x, attrs = NODES[name](draw)
    version = {"TreeEnsemble": 5, "LabelEncoder": 4}.get(name, 3)
    return model_of([node_of(name.split()[0], **attrs)], x, version=version), x


def stump(x, roots, splits, thresholds, leaves, base=0):
    return leaves[(x[:, 0] >= thresholds).astype(int)] + base


def classified(labels, scores):
    return labels[scores.argmax(1)], np.float32(scores)


def in_float32(function):
    return lambda *arrays, **attrs: np.float32(function(*arrays, **attrs))


def svm_of_two(x, coefficients, rho, vectors, labels, vectors_per_class):
    score = x @ vectors.reshape(2, 2).T @ coefficients + rho
    return labels[(score <= 0).astype(int)], np.float32([-score, score]).T


ML_IN_NUMPY = {
    "onnxml.ArrayFeatureExtractor": partial(np.take, axis=-1),
    "onnxml.Binarizer": lambda x: np.float32(x > 0),
    "onnxml.FeatureVectorizer": in_float32(lambda a, b, inputdimensions: np.hstack([a[:, :1], b])),
    "onnxml.Imputer": lambda x, imputed, replaced_value_float: np.where(x == replaced_value_float, imputed, x),
    "onnxml.LabelEncoder": lambda x, keys, values: np.array(
        [dict(zip(keys, values, strict=True)).get(n, -1) for n in x]
    ),
    "onnxml.LinearClassifier": lambda x, w, b, labels: classified(labels, x @ w.reshape(2, 2).T + b),
    "onnxml.LinearRegressor": in_float32(lambda x, w, b: x @ w[:, None] + b),
    "onnxml.Normalizer": lambda x: x / x.max(1, keepdims=True),
    "onnxml.OneHotEncoder": in_float32(np.equal.outer),
    "onnxml.Scaler": in_float32(lambda x, offset, scale: (x - offset) * scale),
    "onnxml.SVMClassifier": svm_of_two,
    "onnxml.SVMRegressor": in_float32(lambda x, w, rho, vector, n_supports: x @ vector[:, None] * w + rho),
    "onnxml.TreeEnsemble": stump,
    "onnxml.TreeEnsembleClassifier": lambda *given, binary: classified(given[5], [1, 0] + stump(*given[:5]) * [-1, 1]),
    "onnxml.TreeEnsembleRegressor": in_float32(stump),
    "onnxml.ZipMap": lambda x, labels: x,
}
