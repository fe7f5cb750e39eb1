"""Which op stands for each operator, and what a file needs that there is none for."""

from collections.abc import Iterator

from tensorops.ops import catalogue
from tensorops.ops.importers.flatbuffer import File, Table
from tensorops.ops.importers.refusals import counted
from tensorops.ops.importers.tosa import schema
from tensorops.ops.importers.tosa.contents import Operator, blocks_of, operators_of
from tensorops.ops.op import Op
from tensorops.schemas.messages import quote

VERSIONS = [(1, 0), (1, 1)]
CONTROL_FLOW = ("COND_IF", "WHILE_LOOP")

AS_ATTRS = {
    **dict.fromkeys(["CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D"], ("input_zp", "weight_zp")),
    "AVG_POOL2D": ("input_zp", "output_zp"),
    "MATMUL": ("A_zp", "B_zp"),
    "MUL": ("shift",),
    "NEGATE": ("input1_zp", "output_zp"),
    "RESCALE": ("multiplier", "shift", "input_zp", "output_zp"),
}
"""An operator's last operands, which are attrs of its op. Outside the dynamic extension, TOSA makes them constants."""


def op_for(kind: str) -> Op | None:
    return catalogue.OPS.get("tosa.select@1.1" if kind == "SELECT" else f"tosa.{kind.lower()}")


def runs(kind: str) -> bool:
    return kind in CONTROL_FLOW or bool(op_for(kind))


def missing_for(file: File) -> set[str]:
    version = (root := file.root()).table(schema.Graph.VERSION)
    major, minor = (version.number(field, "i", -1) for field in schema.Version)
    if (major, minor) not in VERSIONS:  # Its operators have other numbers, so nothing more can be said.
        return {f"TOSA {major}.{minor}, where 1.0 and 1.1 are read"}
    missing, by_node = set[str](), list[tuple[str, Iterator[str]]]()
    if root.has(schema.Graph.COMPATIBILITY):
        features = root.table(schema.Graph.COMPATIBILITY).number(schema.Compatibility.FEATURES, "Q")
        missing.update(["features of a later schema"] * (features > schema.KNOWN_FEATURES))
    for _, block in blocks_of(file):
        constants = {name for each in operators_of(block) if each.kind == "CONST" for name in each.outputs}
        by_node += [(next(iter(each.outputs), ""), _of_operator(each, constants)) for each in operators_of(block)]
        missing.update(need for tensor in block.tables(schema.Block.TENSORS) for need in _of_tensor(tensor))
    return missing | counted(by_node)


def _of_operator(operator: Operator, constants: set[str]) -> Iterator[str]:
    kind, inputs, _, attributes, unread = operator
    if kind == "CUSTOM":
        yield f"the custom operator {quote('.'.join(filter(None, reversed(attributes.values()))))}"
    elif kind in CONTROL_FLOW:
        yield from (f"{kind} with {field}" for field in unread)
    elif not (op := op_for(kind)):
        yield f"the operator {kind}"
    else:
        yield from (f"{kind} with {field}" for field in unread)
        for name, value in attributes.items():
            if value and name not in op.attr_names and name != "local_bound":  # It only picks a bound on the error.
                yield f"{kind} with {name}"
        for attr, name in zip(AS_ATTRS.get(kind, ()), inputs[len(op.operands) :], strict=False):
            if name not in constants:
                yield f"{kind} whose {attr} is not a constant"
    if attributes.get("rounding_mode") == "INEXACT_ROUND":
        yield "RESCALE with INEXACT_ROUND"


def _of_tensor(tensor: Table) -> Iterator[str]:
    fields = schema.Tensor
    yield from tensor.fields_from(len(fields), "TosaTensor")
    if (kind := schema.TYPES[tensor.number(fields.TYPE, "I")]) not in schema.DTYPES:
        yield f"tensors of type {kind}"
    if tensor.number(fields.SCALE_TYPE, "I"):
        yield "block-scaled tensors"
    if tensor.flag(fields.VARIABLE):
        yield "variable tensors"
    if tensor.flag(fields.IS_UNRANKED) or min(tensor.integers(fields.SHAPE), default=0) < 0:
        yield "tensors whose shape is left open"
