"""Seeded requests of a few hundred bytes that ask for much: long axes, empty tensors, high ranks and many outputs."""

import math

import numpy as np

from support.random_calls import pick, random_attrs
from support.random_layers import LAYERS, Draw
from support.random_ort_layers import ORT_LAYERS
from support.random_tflite_layers import TFLITE_LAYERS
from support.random_tflite_operators import TFLITE_OPERATORS
from support.random_tosa_layers import TOSA_LAYERS
from support.tensors import wire
from tensorops.ops import descriptions
from tensorops.ops.op import Role
from tensorops.schemas.dtypes import DType, in_order

LONG = [1000, 2**12, 2**16, 2**20, 2**24, 2**27, 2**31, 2**40, 2**62]
NUMBERS = [0, 1, -1, 2, 0.5, 1e-9, 1e30, *LONG]
MOST_INLINE = 16
"""Elements. A larger tensor is made by the graph itself."""
SMALL_LAYERS = {f"onnx.{name}": layer for name, layer in LAYERS.items()} | TOSA_LAYERS | TFLITE_LAYERS
SMALL_LAYERS |= {f"ort.{name}": layer for name, layer in ORT_LAYERS.items()} | TFLITE_OPERATORS


def extreme_shape(rng):
    long, fits = pick(rng, LONG), pick(rng, [2**12, 2**20, 2**24, 2**25, 2**27])
    side = pick(rng, [300, 2**12, 2**13])
    shapes = [
        [long, 0],
        [long, pick(rng, LONG), 0],
        [long, 0, 2],
        [0] * pick(rng, [1, 2, 32]),
        [fits],
        [fits, 1],
        [fits // 2, 2],
        [side, side],
        [fits // 4, 2, 2],
        [2] * pick(rng, [12, 20, 24]),
        [1] * 31 + [fits],
        [pick(rng, [1, 2, 3]) for _ in range(rng.integers(3))],
    ]
    return [int(size) for size in rng.permutation(pick(rng, shapes))]


def _shape_beside(rng, shape):
    """One that stands a chance of fitting an op whose first operand has this shape."""
    stretched = [pick(rng, [size, 1]) if size != 1 else pick(rng, [1, 1, *LONG[:4]]) for size in shape]
    return pick(rng, [shape, shape, shape, shape[::-1], shape[:1], shape[-1:], [], stretched, extreme_shape(rng)])


def _integers(rng, name, shape):
    """Axes, or sizes and counts, whichever the name suggests."""
    rank = max(len(shape), 1)
    if "ax" in name or name in ("perm", "perms", "permutation", "source", "destination"):
        axes = rng.permutation(rank).tolist()
        return pick(rng, [axes, axes[:1], axes[:1], axes[1:]])
    counts = [pick(rng, [0, 1, 1, 2, -1, *shape, pick(rng, LONG)]) for _ in range(2 * rank)]
    return pick(rng, [extreme_shape(rng), [2, *shape], shape[::-1], counts, counts[:rank], counts[:rank], counts[:1]])


def _attr(rng, entry, shape):
    kind = pick(rng, [kind for kind in entry["type"].split(" or ") if kind != "null"])
    if entry["name"] == "key":
        return [pick(rng, [0, -1, None, "...", ":", "::-1", "::2", "1:"]) for _ in range(rng.integers(1, 4))]
    if kind in ("integer", "list"):
        integers = _integers(rng, entry["name"], shape)
        return integers if kind == "list" else pick(rng, integers or [0])
    choices = {"boolean": [False, True], "number": NUMBERS, "dtype": list(DType), "string": ["cpu", "ipu:0"]}
    return pick(rng, choices.get(kind, [kind.strip('"')]))


def _with_a_long_attr(rng, attrs):
    """One integer, or some of one list of them, made large."""
    names = [name for name, value in attrs.items() if np.asarray(value).dtype.kind == "i" and name != "opset"]
    if not names:
        return attrs
    name = pick(rng, names)
    return attrs | {name: np.where(rng.random(np.shape(attrs[name])) < 0.7, pick(rng, LONG), attrs[name]).tolist()}


def _example(op):
    given = op.example["inputs"]
    arrays = [x if x is None else np.array(x["data"], x["dtype"]) if type(x) is dict else np.array(x) for x in given]
    return arrays, dict(op.example.get("attrs", {}))


class _Graph:
    def __init__(self, rng):
        self.rng, self.nodes = rng, []

    def add(self, op, *inputs, **attrs):
        self.nodes.append({"name": f"n{len(self.nodes)}", "op": op, "inputs": list(inputs), "attrs": attrs})
        return self.nodes[-1]["name"]

    def tensor(self, dtype, shape):
        size = math.prod(shape)
        if size <= MOST_INLINE:
            return {"dtype": dtype, "shape": shape, "data": self.rng.integers(2, size=size).astype(dtype).tobytes()}
        if size > 2**40 or self.rng.random() < 0.5:
            return self.add("broadcast_to", self.tensor(dtype, []), shape=shape)
        scattered = self.add("remainder", self.add("arange", stop=size * 7919, step=7919), pick(self.rng, [2, 10007]))
        return self.add("reshape", self.add("astype", scattered, dtype=dtype), shape=shape)

    def call(self, op):
        rng, shape = self.rng, extreme_shape(self.rng)
        usual = pick(rng, in_order(op.operands[-1].dtypes)) if op.operands else DType.FLOAT32
        inputs = {}
        for operand in op.operands:
            if operand.optional and not op.all_or_none and rng.random() < 0.4:
                continue
            dtype = usual if usual in operand.dtypes else pick(rng, in_order(operand.dtypes))
            if operand.role is Role.CONSTANT and rng.random() < 0.9:
                integers = _integers(rng, operand.name, shape)
                inputs[operand.name] = pick(rng, [integers, integers, pick(rng, integers or [0])])
            else:
                given = self.tensor(dtype, _shape_beside(rng, shape) if inputs else shape)
                inputs[operand.name] = [given] * pick(rng, [1, 2, 40]) if operand.variadic else given
        attrs = {
            entry["name"]: _attr(rng, entry, shape)
            for entry in descriptions.describe(op)["attrs"]
            if entry["required"] or rng.random() < 0.5
        }
        if op.name in ("tosa.rescale", "tflite.quantized_add"):  # Their attrs must agree with each other.
            attrs = random_attrs(rng, op, np.zeros(1, usual.numpy))
        name = self.add(op.name, **attrs)
        self.nodes[-1]["inputs"] = inputs
        return name

    def stretched_layer(self, op):
        """Chance seldom finds shapes that a layer takes. So this starts from a small call, and lengthens it."""
        rng = self.rng
        arrays, attrs, *_ = SMALL_LAYERS[op.name](Draw(rng)) if op.name in SMALL_LAYERS else _example(op)
        attrs.pop("opset", None)  # It is for onnxruntime.
        sizes = np.shape(arrays[0])
        longer = {pick(rng, sizes or [1]): pick(rng, [0, 300, *LONG[:5], *LONG]) for _ in range(rng.integers(3))}
        reach = pick(rng, [1, len(arrays)])  # The first operand alone, or each one that has these sizes.
        inputs = []
        for number, array in enumerate(arrays):
            shape = [longer.get(size, size) if number < reach else size for size in np.shape(array)]
            if tuple(shape) != np.shape(array):
                inputs.append(self.tensor(DType.of(array.dtype), shape))
            else:
                inputs.append(None if array is None else wire(array))
        attrs = attrs if longer and rng.random() < 0.6 else _with_a_long_attr(rng, attrs)
        return self.add(op.name, *inputs, **attrs)


def extreme_request(rng, op):
    """A body for `/v1/run` around one call of the op."""
    graph = _Graph(rng)
    has_small_call = op.name in SMALL_LAYERS or (op.dialect in ("onnx", "onnxml") and op.example.get("inputs"))
    result = graph.stretched_layer(op) if has_small_call and rng.random() < 0.7 else graph.call(op)
    if op.outputs is None or len(op.outputs) > 1:
        return {"nodes": graph.nodes, "outputs": [result]}
    ending = pick(rng, ["alone", "alone", "repeated", "reduced"])
    if ending == "repeated":
        outputs = [graph.add("onnx.Identity", result) for _ in range(pick(rng, [2, 40, 900]))]
    elif ending == "reduced":  # A small reply, however much work it takes.
        outputs = [graph.add(pick(rng, ["sum", "any", "count_nonzero"]), result, axis=pick(rng, [None, 0, -1]))]
    else:
        outputs = [result]
    return {"nodes": graph.nodes, "outputs": outputs}
