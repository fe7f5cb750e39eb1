"""One subgraph's operators and tensors, as plain records."""

from collections.abc import Iterator
from itertools import chain, count
from typing import Any, NamedTuple

from tensorops.ops.importers.flatbuffer import File, Table
from tensorops.ops.importers.tflite import schema
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.tensors import UNKNOWN, Shape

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
    data: memoryview | None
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
    options: dict[str, Any]
    unread: list[str]
    """What the file says of it in fields that we do not know."""


class Subgraph:
    """The one that a signature names, with only the tensors that it uses."""

    def __init__(self, file: File, key: str | None) -> None:
        self._file, self._model = file, file.root()
        signature = _signature(self._model, key)
        index = signature.number(schema.Signature.SUBGRAPH, "I") if signature else 0
        self._graph = self._model.item(schema.Model.SUBGRAPHS, index)
        self._names: set[str] = set()
        self._buffers: dict[int, memoryview] = {0: memoryview(b"")}
        self.tensors: dict[int, Tensor] = {}
        self.unread: set[str] = set()
        """What the file says of its tensors in fields that we cannot honour."""
        self.operators = [*map(self._operator, self._graph.tables(schema.Subgraph.OPERATORS))]
        self.inputs = [*map(self._tensor, self._graph.numbers(schema.Subgraph.INPUTS, "i"))]
        self.outputs = [*map(self._tensor, self._graph.numbers(schema.Subgraph.OUTPUTS, "i"))]
        self.signature = {
            side.name.lower(): {
                _text(entry, schema.TensorMap.NAME): self._tensor(entry.number(schema.TensorMap.TENSOR, "I"))
                for entry in (signature.tables(side) if signature else ())
            }
            for side in (schema.Signature.INPUTS, schema.Signature.OUTPUTS)
        }
        """Its `inputs` and `outputs`, by the signature's names."""

    def _unique_name(self, name: str, number: int) -> str:
        """The file's own name, unless that is empty, too long or taken."""
        others = (f"{name[:_LONGEST_NAME]} ({each})".lstrip() for each in count(number))
        free = next(
            each for each in chain([name] * (0 < len(name) <= _LONGEST_NAME), others) if each not in self._names
        )
        self._names.add(free)
        return free

    def _operator(self, table: Table) -> Operator:
        fields = schema.Operator
        code = self._model.item(schema.Model.CODES, table.number(fields.CODE, "I"))
        # A writer may fill in either field, and LiteRT takes the larger.
        number = max(code.number(schema.Code.DEPRECATED_BUILTIN, "b"), code.number(schema.Code.BUILTIN, "i"))
        if (kind := schema.OPERATORS[number]) == "CUSTOM":
            kind = f"CUSTOM ({_text(code, schema.Code.CUSTOM)})"
        inputs = [None if each == -1 else self._tensor(each) for each in table.numbers(fields.INPUTS, "i")]
        outputs = [*map(self._tensor, table.numbers(fields.OUTPUTS, "i"))]
        options, unread = _options(kind, table)
        unread += table.fields_from(len(fields), "Operator")
        if table.has(fields.OPTIONS_2):
            unread += table.table(fields.OPTIONS_2).fields_from(0, "builtin_options_2")
        return Operator(kind, inputs, outputs, options, unread)

    def _tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            fields, table = schema.Tensor, self._graph.item(schema.Subgraph.TENSORS, index)
            kind, shape = schema.TYPES[table.number(fields.TYPE, "b")], table.integers(fields.SHAPE)
            if min(sizes := table.integers(fields.SHAPE_SIGNATURE) or shape, default=0) < -1:
                raise ValueError("a negative size")
            self.unread.update(_oddities(table))
            self.tensors[index] = Tensor(
                self._unique_name(_text(table, fields.NAME), index),
                kind,
                tuple(shape),
                tuple(UNKNOWN if size == -1 else size for size in sizes),
                bool(sizes) or table.flag(fields.HAS_RANK),
                self._data(table.number(fields.BUFFER, "I")) or (memoryview(b"") if 0 in shape else None),
                *(_quantization(table) if "INT" in kind else ([], [], 0)),
            )
        return self.tensors[index]

    def _data(self, index: int) -> memoryview:
        if index not in self._buffers:
            fields, table = schema.Buffer, self._model.item(schema.Model.BUFFERS, index)
            self.unread.update(table.fields_from(len(fields), "Buffer"))
            offset, size = table.number(fields.OFFSET, "Q"), table.number(fields.SIZE, "Q")
            # A model of over 2 GB keeps its data after the flatbuffer.
            self._buffers[index] = self._file.stretch(offset, size) if offset > 1 else table.data(fields.DATA)
        return self._buffers[index]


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
    if name == "new_shape":
        return table.integers(field) if table else []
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
    if tensor.flag(fields.IS_VARIABLE):
        yield "variable tensors"
    if tensor.has(fields.SPARSITY):
        yield "sparse tensors"
    if tensor.number(fields.EXTERNAL_BUFFER, "I"):
        yield "tensors whose data is in another file"
    if tensor.has(fields.QUANTIZATION):
        quantization = tensor.table(fields.QUANTIZATION)
        yield from quantization.fields_from(len(schema.Quantization), "QuantizationParameters")
        if quantization.number(schema.Quantization.DETAILS_TYPE, "B"):
            yield "blockwise, multi-axis or custom quantisation"
