"""Plants a random fault in one layer of a quantised or half-precision model."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

FAULTS = ("scale", "zero point", "weight", "bias", "activation")


def is_product(op):
    return any(part in op.lower() for part in ("conv", "gemm", "matmul", "fully"))


def _changed(fault, array, rng):
    """`array` is a layer's scale, zero point, weights or bias."""
    if fault == "scale":
        return array * array.dtype.type(rng.choice([1 / 8, 1 / 4, 1 / 2, 2, 16, 32]))
    if fault == "zero point":
        ends = np.iinfo(array.dtype)
        return (
            (array + np.where(array < (ends.min + ends.max) / 2, 1, -1) * rng.integers(60, 160))
            .clip(*(ends.min, ends.max))
            .astype(array.dtype)
        )
    if fault == "weight":
        return np.where(rng.random(array.shape) < rng.uniform(0.1, 1), rng.permuted(array), array)
    return (array + rng.standard_normal(array.shape) * rng.uniform(1, 8) * np.abs(array).max()).astype(array.dtype)


def in_tflite(definition, fault, rng):
    """A copy of the definition, and which of its products has the fault."""
    nodes = [node | {"attrs": dict(node.get("attrs", {}))} for node in definition["nodes"]]
    products = [node for node in nodes if is_product(node["op"])]
    node = products[number := rng.integers(len(products))]
    attrs, named = node["attrs"], {each["name"]: each for each in nodes}
    if fault == "activation":
        attrs["fused_activation_function"] = "NONE" if attrs["fused_activation_function"] != "NONE" else "RELU"
    elif fault in ("weight", "bias"):
        (given,) = (constant := named[node["inputs"][1 if fault == "weight" else 2]])["inputs"]
        constant["inputs"] = [
            given | {"data": _changed(fault, np.frombuffer(given["data"], given["dtype"]), rng).tobytes()}
        ]
    elif fault == "scale" and rng.random() < 0.5:
        attrs["filter_scale"] = _changed(fault, np.float32(attrs["filter_scale"]), rng).tolist()
    else:  # The file has these once, for the layer and for its readers.
        part = fault.replace(" ", "_")
        stored = np.float32 if fault == "scale" else np.int8
        value = attrs[f"output_{part}"] = _changed(fault, stored(old := attrs[f"output_{part}"]), rng).item()
        _restate(nodes, node["name"], part, old, value)
    return definition | {"nodes": nodes}, number


def _restate(nodes, name, part, old, value):
    named = {each["name"]: each for each in nodes}
    for reader in (each for each in nodes if name in each["inputs"]):
        attrs, place = reader["attrs"], reader["inputs"].index(name)
        roles = [role for role in ("input", "xy"[place]) if f"{role}_{part}" in attrs]
        attrs |= {f"{role}_{part}": value for role in roles}
        if part == "scale" and is_product(reader["op"]):  # A bias is in steps of the input's scale.
            (given,) = (bias := named[reader["inputs"][2]])["inputs"]
            bias["inputs"] = [
                given | {"data": np.int32(np.frombuffer(given["data"], np.int32) * old / value).tobytes()}
            ]
        if not roles:  # It works on the stored integers.
            attrs |= dict.fromkeys(attrs.keys() & {f"output_{part}"}, value)
            _restate(nodes, reader["name"], part, old, value)


def in_onnx(model, fault, rng):
    """A copy, and the name of the product that has the fault. There is none if that layer has no such part."""
    model = copy.deepcopy(model)
    graph = model.graph
    constants = {each.name: each for each in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}

    def stored(name):
        """The constants that an operand is made from."""
        maker = makers.get(name)
        return [
            each
            for each in (maker.input if maker and maker.op_type == "DequantizeLinear" else [name])
            if each in constants
        ]

    def reader(node, *ops):
        return next(
            (each for each in graph.node if node and node.output[0] in each.input and each.op_type in ops), None
        )

    products = [node for node in graph.node if is_product(node.op_type) and any(map(stored, node.input[1:4]))]
    node = products[rng.integers(len(products))]
    op, last, grid = node.op_type, node, []
    if op.startswith("Q"):
        weights, grid = node.input[3:6], node.input[7:9] if op == "QGemm" else node.input[6:8]
        bias = node.input[6:7] if op == "QGemm" else node.input[8:9]
    elif op.endswith("Integer"):
        last = reader(reader(node, "Cast"), "Mul")
        weights, bias = [node.input[1], makers[last.input[1]].input[1], node.input[3]], []
    else:
        weights = node.input[1:3] if op == "MatMulNBits" else stored(node.input[1])
        bias = stored(node.input[2])[:1] if op in ("Conv", "Gemm") and node.input[2:] else []
        grid = rounding.input[1:] if (rounding := reader(node, "QuantizeLinear")) else []
    if not bias and (adding := reader(last, "Add")):
        sources = (
            makers[name].input[0] if name in makers and makers[name].op_type == "Reshape" else name
            for name in adding.input
        )
        bias = [name for name in sources if name in constants]
    if fault == "activation":
        if op.startswith("Q"):  # Its range is its only activation.
            tensor = constants[grid[1]]
            zero_point = numpy_helper.to_array(tensor)
            ends = np.iinfo(zero_point.dtype)
            moved = np.array(ends.min + (100 if zero_point == ends.min else 0), zero_point.dtype)
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
        else:
            name, last.output[0] = last.output[0], "before the fault"
            added = helper.make_node(str(rng.choice(["Tanh", "Abs", "Relu"])), [last.output[0]], [name])
            graph.node.insert(list(graph.node).index(last) + 1, added)
        return model, node.name
    parts = {
        "weight": weights[:1],
        "bias": bias,
        "scale": [*weights[1:2], *grid[:1]],
        "zero point": [*weights[2:3], *grid[1:2]],
    }
    if not parts[fault]:
        return None
    tensor = constants[str(rng.choice(parts[fault]))]
    if tensor.data_type in (onnx.TensorProto.INT4, onnx.TensorProto.UINT4):
        tensor.raw_data = _changed(fault, np.frombuffer(tensor.raw_data, np.uint8), rng).tobytes()
    else:
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(
            numpy_helper.from_array(np.asarray(_changed(fault, array.ravel(), rng)).reshape(array.shape), tensor.name)
        )
    return model, node.name


def anonymous(definition):
    """With numbers for its nodes' names, as some converters leave them."""
    names = [name for node in definition["nodes"] for name in node.get("outputs") or [node["name"]] if name]
    numbers = {name: f"t{number}" for number, name in enumerate(names) if name not in definition["outputs"]}

    def renamed(given):
        return [numbers.get(each, each) if type(each) is str else each for each in given]

    nodes = [
        node
        | {"name": renamed([node["name"]])[0]}
        | {key: renamed(node[key]) for key in node.keys() & {"inputs", "outputs"}}
        for node in definition["nodes"]
    ]
    return definition | {"nodes": nodes}
