"""A model's operators and tensors, as plain records."""

from collections.abc import Iterator
from itertools import chain, count
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.importers.flatbuffer import File, Table
from tensorops.ops.importers.tflite import schema, sparse
from tensorops.schemas import mapped
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.tensors import UNKNOWN, Shape

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_USUAL_SIGNATURE = "serving_default"
_LONGEST_NAME = 1000
_DTYPES = {dtype.value.upper(): dtype for dtype in DType}


class Tensor(NamedTuple):
    name: str
    type: str
    shape: Shape
    sizes: Shape
    """The shape, with `UNKNOWN` where the model allows any size."""
    has_rank: bool
    """Files from before this flag cannot tell a scalar from a tensor whose rank is open."""
    is_variable: bool
    is_sparse: bool
    data: memoryview | None
    """Every element, even if it is sparse. For a variable, its first value."""
    scales: list[float]
    zero_points: list[int]
    axis: int

    @property
    def dtype(self) -> DType:
        return _DTYPES[self.type]

    @property
    def has_dtype(self) -> bool:
        return self.type in _DTYPES

    @property
    def quantization(self) -> dict[str, Any]:
        if len(self.scales) == 1:
            return {"scale": self.scales[0], "zero_point": self.zero_points[0]}
        return {"scale": self.scales, "zero_point": self.zero_points, "axis": self.axis}


class Operator(NamedTuple):
    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    intermediates: list[Tensor]
    options: dict[str, Any]
    unread: list[str]
    """What the file says of it in fields that we do not know."""


class Model:
    """The subgraph that a signature names, and those that it leads to."""

    def __init__(self, file: File, key: str | None, limits: Limits) -> None:
        self.file, self.table, self._limits = file, file.root(), limits
        self.names: set[str] = set()
        self._variables: dict[tuple[str, str], str] = {}
        self._buffers: dict[int, memoryview] = {0: memoryview(b"")}
        self._unfolded = 0
        self.unread: set[str] = set()
        """What the file says of its tensors in fields that we cannot honour."""
        signature = _signature(self.table, key)
        self.main = Subgraph(self, index := signature.number(schema.Signature.SUBGRAPH, "I") if signature else 0)
        self.signature = {
            side.name.lower(): {
                _text(entry, schema.TensorMap.NAME): self.main.tensor(entry.number(schema.TensorMap.TENSOR, "I"))
                for entry in (signature.tables(side) if signature else ())
            }
            for side in (schema.Signature.INPUTS, schema.Signature.OUTPUTS)
        }
        """Its `inputs` and `outputs`, by the signature's names."""
        self.subgraphs, pending = {index: self.main}, list(self.main.operators)
        for operator in pending:
            for option, index in operator.options.items():
                if option.endswith("_subgraph_index") and index not in self.subgraphs:
                    self.subgraphs[index] = Subgraph(self, index)
                    pending += self.subgraphs[index].operators

    def unique_name(self, name: str, number: int | None = None) -> str:
        """The name itself, unless that is empty, too long or taken."""
        numbers = chain([] if number is None else [number], count(len(self.names)))
        others = (f"{name[:_LONGEST_NAME]} ({each})".lstrip() for each in numbers)
        free = next(each for each in chain([name] * (0 < len(name) <= _LONGEST_NAME), others) if each not in self.names)
        self.names.add(free)
        return free

    def variable_name(self, container: str, shared_name: str) -> str:
        if (container, shared_name) not in self._variables:
            self._variables[container, shared_name] = self.unique_name(shared_name or "variable")
        return self._variables[container, shared_name]

    def unfold(self, size: int) -> None:
        """Count bytes that the file only implies."""
        self._unfolded += size
        self._limits.enforce("max_body_bytes", self._unfolded, "the model would unfold to {} bytes more")

    def data(self, index: int) -> memoryview:
        if index not in self._buffers:
            fields, table = schema.Buffer, self.table.item(schema.Model.BUFFERS, index)
            self.unread.update(table.fields_from(len(fields), "Buffer"))
            offset, size = table.number(fields.OFFSET, "Q"), table.number(fields.SIZE, "Q")
            # A model of over 2 GB keeps its data after the flatbuffer.
            data = self.file.stretch(offset, size) if offset > 1 else table.data(fields.DATA)
            self._buffers[index] = mapped.copy_if_small(data)
        return self._buffers[index]


class Subgraph:
    """With only the tensors that it uses."""

    def __init__(self, model: Model, index: int) -> None:
        self._model, self._graph = model, model.table.item(schema.Model.SUBGRAPHS, index)
        self.tensors: dict[int, Tensor] = {}
        self.operators = [*map(self._operator, self._graph.tables(schema.Subgraph.OPERATORS))]
        self.inputs = [*map(self.tensor, self._graph.numbers(schema.Subgraph.INPUTS, "i"))]
        self.outputs = [*map(self.tensor, self._graph.numbers(schema.Subgraph.OUTPUTS, "i"))]

    def _operator(self, table: Table) -> Operator:
        fields = schema.Operator
        code = self._model.table.item(schema.Model.CODES, table.number(fields.CODE, "I"))
        # A writer may fill in either field, and LiteRT takes the larger.
        number = max(code.number(schema.Code.DEPRECATED_BUILTIN, "b"), code.number(schema.Code.BUILTIN, "i"))
        if (kind := schema.OPERATORS[number]) == "CUSTOM":
            kind = f"CUSTOM ({_text(code, schema.Code.CUSTOM)})"
        options, unread = _options(kind, table)
        if kind == "VAR_HANDLE":
            options = {"variable": self._model.variable_name(**options)}
        inputs = [None if each == -1 else self.tensor(each) for each in table.numbers(fields.INPUTS, "i")]
        outputs = [*map(self.tensor, table.numbers(fields.OUTPUTS, "i"))]
        intermediates = [*map(self.tensor, table.numbers(fields.INTERMEDIATES, "i"))] if kind == LSTM else []
        unread += table.fields_from(len(fields), "Operator")
        if table.has(fields.OPTIONS_2):
            unread += table.table(fields.OPTIONS_2).fields_from(0, "builtin_options_2")
        return Operator(kind, inputs, outputs, intermediates, options, unread)

    def tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            fields, table = schema.Tensor, self._graph.item(schema.Subgraph.TENSORS, index)
            kind, shape = schema.TYPES[table.number(fields.TYPE, "b")], table.integers(fields.SHAPE)
            if min(sizes := table.integers(fields.SHAPE_SIGNATURE) or shape, default=0) < -1:
                raise ValueError("a negative size")
            self._model.unread.update(_oddities(table))
            tensor = Tensor(
                self._model.unique_name(_text(table, fields.NAME), index),
                kind,
                tuple(shape),
                tuple(UNKNOWN if size == -1 else size for size in sizes),
                bool(sizes) or table.flag(fields.HAS_RANK),
                table.flag(fields.IS_VARIABLE),
                table.has(fields.SPARSITY),
                self._model.data(table.number(fields.BUFFER, "I")) or (memoryview(b"") if 0 in shape else None),
                *(_quantization(table) if "INT" in kind else ([], [], 0)),
            )
            is_implied = tensor.has_dtype and (tensor.is_sparse or tensor.is_variable)
            self.tensors[index] = tensor._replace(data=self._implied_data(tensor, table)) if is_implied else tensor
        return self.tensors[index]

    def _implied_data(self, tensor: Tensor, table: Table) -> memoryview:
        """All elements of a sparse tensor, or the first value of a variable one."""
        if min(tensor.shape, default=0) < 0:
            raise ValueError("a negative size")
        self._model.unfold((size := prod(tensor.shape)) * tensor.dtype.itemsize)
        if tensor.is_variable and tensor.data:
            self._model.unread.add("variable tensors with data")
        elements = np.zeros(size, tensor.dtype.numpy)
        if tensor.is_sparse:
            places = sparse.places(self._model.file, table.table(schema.Tensor.SPARSITY), tensor.shape)
            elements[places] = np.frombuffer(tensor.data or b"", elements.dtype).reshape(places.shape)
        elif tensor.dtype is DType.INT8 and tensor.scales:
            elements[:] = tensor.zero_points[0]
        return elements.view(np.uint8).data


def _text(table: Table, field: int) -> str:
    return str(table.data(field), "utf-8", "replace")


def _signature(model: Table, key: str | None) -> Table | None:
    by_key = {_text(each, schema.Signature.KEY): each for each in model.tables(schema.Model.SIGNATURES)}
    if key is None and len(by_key) <= 1:
        return next(iter(by_key.values()), None)
    if chosen := by_key.get(_USUAL_SIGNATURE if key is None else key):
        return chosen
    keys = listing(map(quote, by_key))
    if key is None:
        raise InvalidRequest(
            f"the model has the signatures {keys}, and none is {_USUAL_SIGNATURE}; "
            "pick one with ?signature=KEY, signature= in Python, or --signature"
        )
    raise InvalidRequest(f"the model has no signature {quote(key)}; it has {keys or 'none'}")


def _options(kind: str, operator: Table) -> tuple[dict[str, Any], list[str]]:
    """By name, and the fields that are left over. Without their own table they are all 0, as in LiteRT."""
    wanted, names = schema.OPTIONS.get(kind, ("", []))
    stated = schema.OPTION_TABLES[operator.number(schema.Operator.OPTIONS_TYPE, "B")]
    is_there = stated != "NONE" and operator.has(schema.Operator.OPTIONS)
    table = operator.table(schema.Operator.OPTIONS) if is_there else None
    own = table if stated == wanted else None
    options = {name: _option(own, field, name) for field, name in enumerate(names)}
    return options, table.fields_from(len(names) if own else 0, stated) if table else []


def _option(table: Table | None, field: int, name: str) -> Any:
    if name in ("new_shape", "squeeze_dims"):
        return table.integers(field) if table else []
    if name in ("container", "shared_name"):
        return _text(table, field) if table else ""
    if name == "quant_spec":
        return bool(table and table.data(field))
    code = schema.FORMATS.get(name, "i")
    number = table.number(field, code, schema.DEFAULTS.get(name, 0)) if table else 0
    return schema.ENUMS[name][number] if name in schema.ENUMS else bool(number) if code == "?" else number


def _quantization(tensor: Table) -> tuple[list[float], list[int], int]:
    if not tensor.has(schema.Tensor.QUANTIZATION):
        return [], [], 0
    fields, table = schema.Quantization, tensor.table(schema.Tensor.QUANTIZATION)
    scales, points = table.numbers(fields.SCALE, "f"), table.numbers(fields.ZERO_POINT, "q") or [0]
    if scales and len(points) not in (1, len(scales)):
        raise ValueError("scales and zero points differ in number")
    return scales, points * len(scales) if len(points) == 1 else points, table.number(fields.DIMENSION, "i")


def _oddities(tensor: Table) -> Iterator[str]:
    fields = schema.Tensor
    yield from tensor.fields_from(len(fields), "Tensor")
    if tensor.number(fields.EXTERNAL_BUFFER, "I"):
        yield "tensors whose data is in another file"
    if tensor.has(fields.QUANTIZATION):
        quantization = tensor.table(fields.QUANTIZATION)
        yield from quantization.fields_from(len(schema.Quantization), "QuantizationParameters")
        if quantization.number(schema.Quantization.DETAILS_TYPE, "B"):
            yield "blockwise, multi-axis or custom quantisation"
