"""A file's blocks, operators and tensors, as plain records."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorops.ops.importers.flatbuffer import File, Table
from tensorops.ops.importers.tosa import schema
from tensorops.schemas import mapped
from tensorops.schemas.dtypes import DType


class Operator(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    unread: list[str]
    """What the file says of it in fields that we do not know."""


class Declared(NamedTuple):
    """A tensor, or a shape as a vector of int64."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    data: memoryview
    is_shape: bool = False


def blocks_of(file: File) -> Iterator[tuple[str, Table]]:
    """Each with the name of its region."""
    for region in file.root().tables(schema.Graph.REGIONS):
        name = region.text(schema.Region.NAME)
        for block in region.tables(schema.Region.BLOCKS):
            block.text(schema.Block.NAME)  # It is last in the file, so only this shows a short cut.
            yield name, block


def operators_of(block: Table) -> Iterator[Operator]:
    fields = schema.Operator
    for table in block.tables(schema.Block.OPERATORS):
        kind = schema.OPS[table.number(fields.OP, "I")]
        attributes, stated = {}, schema.OPS[table.number(fields.ATTRIBUTE_TYPE, "B")]
        if stated not in (kind, "UNKNOWN") and kind in schema.ATTRIBUTES:
            raise ValueError("an operator has the attributes of another")
        names, unread = schema.ATTRIBUTES.get(kind, []), table.fields_from(len(fields), "TosaOperator")
        if stated != "UNKNOWN" and (names or table.has(fields.ATTRIBUTE)):
            held = table.table(fields.ATTRIBUTE)
            unread += held.fields_from(len(names), "its attributes")
            attributes = {name: _attribute(held, field, name) for field, name in enumerate(names)}
        yield Operator(kind, [*table.texts(fields.INPUTS)], [*table.texts(fields.OUTPUTS)], attributes, unread)


def _attribute(table: Table, field: int, name: str) -> Any:
    if name in schema.ENUMS:
        return schema.ENUMS[name][table.number(field, "I")]
    if name in schema.VECTORS:
        return table.integers(field)
    if name in schema.BYTES:
        return table.data(field)
    if name in schema.TEXTS:
        return table.text(field)
    return table.number(field, "i") if name == "axis" else table.flag(field)


def declarations_of(file: File, block: Table) -> Iterator[Declared]:
    fields = schema.Tensor
    for table in block.tables(schema.Block.TENSORS):
        offset = table.number(fields.OFFSET, "Q")  # A large file keeps its data after the flatbuffer.
        data = file.stretch(offset, table.number(fields.SIZE, "Q")) if offset > 1 else table.data(fields.DATA)
        dtype = schema.DTYPES[schema.TYPES[table.number(fields.TYPE, "I")]]
        yield Declared(table.text(fields.NAME), dtype, tuple(table.integers(fields.SHAPE)), mapped.copy_if_small(data))
    for table in block.tables(schema.Block.SHAPES):
        shape = (table.number(schema.Shape.RANK, "I"),)
        yield Declared(table.text(schema.Shape.NAME), DType.INT64, shape, table.data(schema.Shape.DATA), is_shape=True)
