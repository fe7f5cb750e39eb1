"""A .tflite flatbuffer as a program definition, with one node for each operator of its first subgraph."""

from collections.abc import Iterator
from itertools import chain, count
from typing import Any, NamedTuple

import tflite

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.catalogue import OPS
from tensorops.ops.importers.refusals import reading_flatbuffer, require_nothing_missing
from tensorops.ops.op import Op
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.messages import clip


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS, _TYPES, _OPTIONS = map(_names, (tflite.BuiltinOperator, tflite.TensorType, tflite.BuiltinOptions))
_ENUMERATED = {"padding": _names(tflite.Padding), "fused_activation_function": _names(tflite.ActivationFunctionType)}
_RENAMED = {"PADV2": "pad", "SELECT": "select@2.4"}
_RELUS = ("RELU", "RELU6", "RELU_N1_TO_1")
_COPYING = (
    *("RESHAPE", "TRANSPOSE", "BROADCAST_TO", "STRIDED_SLICE", "CONCATENATION", "PAD", "PADV2", "SELECT", "SELECT_V2"),
    *("MAXIMUM", "MINIMUM", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
)
"""These work on the stored integers, so all their quantised tensors must have one scale and zero point."""
_LONGEST_NAME = 1000


class _Tensor(NamedTuple):
    name: str
    type: str
    shape: list[int]
    sizes: list[int | None]
    """The shape, with `None` where the model allows any size."""
    data: memoryview | None
    scales: list[float]
    zero_points: list[int]
    axis: int
    oddity: str | None

    @property
    def dtype(self) -> str:
        return DType(self.type.lower()).value

    @property
    def quantization(self) -> dict[str, Any]:
        if len(self.scales) == 1:
            return {"scale": self.scales[0], "zero_point": self.zero_points[0]}
        return {"scale": self.scales, "zero_point": self.zero_points, "axis": self.axis}


class _Operator(NamedTuple):
    name: str
    inputs: list[_Tensor | None]
    outputs: list[_Tensor]
    options: Any

    @property
    def quantized(self) -> list[_Tensor]:
        return [tensor for tensor in (*self.inputs, *self.outputs) if tensor and tensor.scales]

    @property
    def op(self) -> Op | None:
        name = _RENAMED.get(self.name, self.name.lower())
        special = OPS.get(f"tflite.quantized_{'relu' if self.name in _RELUS else name}") if self.quantized else None
        return special or OPS.get(f"tflite.{name}")


def definition_of(model: Buffer, limits: Limits) -> dict[str, Any]:
    with reading_flatbuffer("TFLite"):
        reader = _Reader(memoryview(model))
        operators, (inputs, outputs) = list(reader.operators()), reader.ports()
    tensors = reader.tensors.values()
    missing = {f"the dtype {each.type}" for each in tensors if each.type.lower() not in map(str, DType)}
    missing.update(f"{each.oddity} tensors" for each in tensors if each.oddity)
    require_nothing_missing(missing | {problem for operator in operators for problem in _missing_for(operator)})
    constants = [each for each in tensors if each.data is not None and each not in inputs]
    limits.enforce_program_nodes(len(operators) + len(constants))
    nodes = [
        {
            "name": each.name,
            "op": "onnx.Constant",
            "inputs": [{"dtype": each.dtype, "shape": each.shape, "data": each.data}],
            "hidden": True,
        }
        for each in constants
    ]
    with reading_flatbuffer("TFLite"):
        nodes += map(_node, operators)
    return {
        "inputs": {each.name: {"dtype": each.dtype, "shape": each.sizes} for each in inputs},
        "nodes": nodes,
        "outputs": [each.name for each in outputs],
        "quantization": {each.name: each.quantization for each in (*inputs, *outputs) if each.scales},
    }


class _Reader:
    """Reads only the tensors that are used. Parts may be shared, so it bounds all that it reads by the file's size."""

    def __init__(self, file: memoryview) -> None:
        if not tflite.Model.ModelBufferHasIdentifier(file, 0):
            raise ValueError
        self._file, self._model = file, tflite.Model.GetRootAs(file)
        self._graph, self._budget = _item(self._model, "Subgraphs", 0), 8 * len(file) + MIB
        self.tensors: dict[int, _Tensor] = {}
        self._names: set[str] = set()

    def ports(self) -> tuple[list[_Tensor], list[_Tensor]]:
        inputs, outputs = ([*map(self._tensor, self._vector(self._graph, side))] for side in ("Inputs", "Outputs"))
        return inputs, outputs

    def operators(self) -> Iterator[_Operator]:
        for index in range(self._graph.OperatorsLength()):
            self._spend(64)
            operator, options = self._graph.Operators(index), None
            code = _item(self._model, "OperatorCodes", operator.OpcodeIndex())
            name = _OPERATORS.get(code.BuiltinCode(), f"number {code.BuiltinCode()}")
            name = f"CUSTOM ({self._text(code.CustomCode())})" if name == "CUSTOM" else name
            table, kind = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "NONE")
            if table is not None and kind != "NONE":
                (options := getattr(tflite, kind)()).Init(table.Bytes, table.Pos)
            inputs = [None if each == -1 else self._tensor(each) for each in self._vector(operator, "Inputs")]
            yield _Operator(name, inputs, [*map(self._tensor, self._vector(operator, "Outputs"))], options)

    def _tensor(self, index: int) -> _Tensor:
        if index not in self.tensors:
            tensor = _item(self._graph, "Tensors", index)
            shape, quantization = self._vector(tensor, "Shape"), tensor.Quantization()
            kind = _TYPES.get(tensor.Type(), f"number {tensor.Type()}")
            scales = self._vector(quantization, "Scale") if quantization and "INT" in kind else []
            points = self._vector(quantization, "ZeroPoint") if scales else []
            self.tensors[index] = _Tensor(
                self._unique(self._text(tensor.Name()), index),
                kind,
                shape,
                [None if size == -1 else size for size in self._vector(tensor, "ShapeSignature") or shape],
                self._data(tensor.Buffer()) or (memoryview(b"") if 0 in shape else None),
                scales,
                points or [0] * len(scales),
                quantization.QuantizedDimension() if scales else 0,
                "variable" if tensor.IsVariable() else "sparse" if tensor.Sparsity() else None,
            )
        return self.tensors[index]

    def _data(self, index: int) -> memoryview | None:
        if not index:
            return None
        buffer = _item(self._model, "Buffers", index)
        if buffer.Offset() > 1:  # A model of over 2 GB keeps its data after the flatbuffer.
            return self._file[buffer.Offset() : buffer.Offset() + buffer.Size()]
        return memoryview(buffer.DataAsNumpy()) if buffer.DataLength() else None

    def _unique(self, name: str, index: int) -> str:
        """The file's own name, unless that is empty, too long or taken."""
        others = (f"{name[:_LONGEST_NAME]} ({index + number})".lstrip() for number in count())
        free = next(
            each for each in chain([name] * (0 < len(name) <= _LONGEST_NAME), others) if each not in self._names
        )
        self._names.add(free)
        return free

    def _vector(self, table: Any, field: str) -> list[Any]:
        self._spend(length := getattr(table, f"{field}Length")())
        return getattr(table, f"{field}AsNumpy")().tolist() if length else []

    def _text(self, encoded: bytes | None) -> str:
        self._spend(len(encoded or b""))
        return (encoded or b"").decode(errors="replace")

    def _spend(self, amount: int) -> None:
        checkpoint()
        self._budget -= amount
        if self._budget < 0:
            raise ValueError


def _item(table: Any, field: str, index: int) -> Any:
    """The generated accessors would read past a vector's end."""
    if not 0 <= index < getattr(table, f"{field}Length")():
        raise IndexError
    return getattr(table, field)(index)


def _missing_for(operator: _Operator) -> Iterator[str]:
    name, op, quantized = clip(operator.name), operator.op, operator.quantized
    if op is None or len(operator.outputs) != 1:
        yield f"the operator {name}"
        return
    operands = zip([*op.operands, *[*op.operands[-1:]] * len(operator.inputs)], operator.inputs, strict=False)
    for operand, tensor in operands:
        if tensor and tensor.type.lower() in map(str, DType) and DType(tensor.dtype) not in operand.dtypes:
            yield f"{name} on {tensor.dtype}"
    if operator.name in _COPYING:
        if any(each.quantization != quantized[0].quantization for each in quantized):
            yield f"{name} between different scales or zero points"
    elif quantized and not any(attr.endswith("_scale") for attr in op.attr_names):
        yield f"{name} on quantised tensors"
    if any(len(set(each.zero_points)) > 1 for each in quantized):
        yield "a zero point for each channel"
    if (
        operator.name == "SOFTMAX"
        and operator.inputs
        and operator.outputs[0].type != getattr(operator.inputs[0], "type", "")
    ):
        yield "SOFTMAX to another dtype"
    if isinstance(operator.options, tflite.FullyConnectedOptions) and operator.options.WeightsFormat():
        yield "shuffled weights"


def _node(operator: _Operator) -> dict[str, Any]:
    op, (output,) = operator.op, operator.outputs
    assert op is not None
    inputs: list[Any] = [tensor and tensor.name for tensor in operator.inputs]
    facts: dict[str, Any] = {"out_data_type": output.dtype, "activation": operator.name}
    for role, tensor in [*zip(op.by_name, operator.inputs, strict=False), ("output", output)]:
        if tensor and tensor.scales:
            facts |= {f"{role}_scale": tensor.quantization["scale"], f"{role}_zero_point": tensor.zero_points[0]}
            facts.setdefault("quantized_dimension", tensor.axis)
    for attr in op.attr_names:
        if attr not in facts and (read := getattr(operator.options, attr.title().replace("_", ""), None)):
            facts[attr] = _ENUMERATED[attr][read()] if attr in _ENUMERATED else read()
    shape = operator.inputs[1] if operator.inputs[1:] else None
    if operator.name == "RESHAPE" and not (shape and len(shape.shape) == 1):  # Older models have it among the options.
        has_option = isinstance(operator.options, tflite.ReshapeOptions) and operator.options.NewShapeLength()
        inputs[1:] = [
            {"dtype": "int32", "data": operator.options.NewShapeAsNumpy()[:64].tolist() if has_option else output.shape}
        ]
    attrs = {attr: facts[attr] for attr in op.attr_names if attr in facts}
    return {"name": output.name, "op": op.name, "inputs": inputs, "attrs": attrs}
