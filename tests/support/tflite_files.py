"""Small .tflite files, valid or not, written without LiteRT. The field numbers are those of schema.fbs."""

from typing import NamedTuple

import numpy as np
import tflite

from support.flatbuffer_files import packed

byte = np.uint8


class Tensor(NamedTuple):
    name: str
    table: dict
    data: np.ndarray | None = None


def tensor(name, dtype="float32", shape=(2,), scale=None, zero_point=0, axis=0, fields=None):
    """A size of -1 is free. `fields` are added to its table."""
    sizes = np.int32(shape)
    table = {0: abs(sizes), 1: byte(getattr(tflite.TensorType, dtype.upper())), 3: name}
    if -1 in shape:
        table[7] = sizes
    if scale is not None:
        scales = np.float32(scale).reshape(-1)
        table[4] = {2: scales, 3: np.zeros(len(scales), np.int64) + zero_point, 6: axis}
    return Tensor(name, table | (fields or {}))


def constant(name, array, *quantization):
    return tensor(name, array.dtype.name, array.shape, *quantization)._replace(data=array)


class Operator(NamedTuple):
    kind: str
    inputs: list
    result: Tensor | list
    """Or a list of any number."""
    table: str | None = None
    options: dict | None = None
    code: dict | None = None

    @property
    def results(self):
        return self.result if isinstance(self.result, list) else [self.result]


def model(*graphs, signatures=()):
    """A graph is its operators, inputs and outputs. A signature is its key, graph's number, inputs and outputs."""
    codes, buffers, subgraphs, places = [], [{}], [], []
    for operators, inputs, outputs in graphs:
        listed = [each for op in operators for each in (*op.inputs, *op.results)]
        used = {each.name: each for each in (*listed, *inputs, *outputs) if each}
        places.append(place := {name: index for index, name in enumerate(used)})
        tensors, tables = [], []
        for each in used.values():
            tensors.append(each.table | {2: len(buffers)})
            buffers.append({} if each.data is None else {0: np.frombuffer(each.data.tobytes(), byte)})
        for op in operators:
            number = getattr(tflite.BuiltinOperator, op.kind)
            tables.append({0: len(codes), 1: _indices(place, op.inputs), 2: _indices(place, op.results)})
            codes.append(op.code or {0: byte(min(number, 127)), 3: number})
            if op.table:
                tables[-1] |= {3: byte(getattr(tflite.BuiltinOptions, f"{op.table}Options")), 4: op.options or {}}
        subgraphs.append({0: tensors, 1: _indices(place, inputs), 2: _indices(place, outputs), 3: tables})
    listed = [
        {2: key, 4: graph}
        | {
            side: [{0: name, 1: places[graph][each.name]} for name, each in named.items()]
            for side, named in enumerate(sides)
        }
        for key, graph, *sides in signatures
    ]
    return packed({0: 3, 1: codes, 2: subgraphs, 4: buffers, 7: listed}, b"TFL3")


def _indices(place, tensors):
    return np.int32([place[each.name] if each else -1 for each in tensors])


def chain(*operators):
    """A model whose inputs are the tensors without data that no operator gives, and whose output is the last result."""
    results = {each.name for op in operators for each in op.results}
    inputs = {each.name: each for op in operators for each in op.inputs if each and each.data is None}
    return model((operators, [each for name, each in inputs.items() if name not in results], operators[-1].results))


def two_results(x="serving_default_x:0", first="Call:0", second="Call:1", area="area", offset="offset"):
    """Its signature has x squared as `area`, which is the second output, and -x as `offset`."""
    x, negated, squared = map(tensor, (x, first, second))
    graph = [Operator("NEG", [x], negated), Operator("SQUARE", [x], squared)], [x], [negated, squared]
    return model(graph, signatures=[("serving_default", 0, {"x": x}, {area: squared, offset: negated})])


def several_signatures(*keys):
    """The first gives -x, the second x squared, and the third the magnitude of x."""
    x, y = tensor("in"), tensor("out")
    graphs = [([Operator(kind, [x], y)], [x], [y]) for kind in ("NEG", "SQUARE", "ABS")]
    return model(*graphs, signatures=[(key, number, {"x": x}, {"y": y}) for number, key in enumerate(keys)])
