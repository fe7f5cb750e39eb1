"""Lowering an operator by way of the function body that the `onnx` package has for it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import onnx
from onnx import helper

from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE, OPSET
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Checker
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidValue
from tensorops.schemas.messages import about
from tensorops.schemas.onnx_files import attributes_of

_CODE_BY_DTYPE = {dtype: code for code, dtype in DTYPE_BY_CODE.items()}


class _Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]


class _Body(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    nodes: list[_Node]


def expand(
    checker: Checker, name: str, operands: Sequence[Value | None], attrs: Mapping[str, Any], count: int
) -> list[Value]:
    """The operator's first `count` results."""
    forms = tuple(operand and (operand.dtype, operand.rank) for operand in operands)
    stated = tuple((key, _as_onnx(value)) for key, value in attrs.items() if value not in (None, []))
    body = _body(name, forms, stated, count)
    values = dict(zip(body.inputs, operands, strict=True))
    for node in body.nodes:
        with about(f"in its definition, {node.op}"):
            results = checker.call(f"onnx.{node.op}", [*map(values.get, node.inputs)], node.attrs)
        values.update(zip(node.outputs, results, strict=False))
    return [value for output in body.outputs[:count] if (value := values[output])]


def _as_onnx(value: Any) -> Any:
    if isinstance(value, DType):
        return _CODE_BY_DTYPE[value]
    return tuple(value) if isinstance(value, list) else int(value) if isinstance(value, bool) else value


@lru_cache(256)
def _body(
    name: str, forms: tuple[tuple[DType, int] | None, ...], attrs: tuple[tuple[str, Any], ...], count: int
) -> _Body:
    """A body may depend on the attrs, on which operands there are, and on their dtypes and ranks."""
    schema: Any = onnx.defs.get_schema(name, OPSET)
    inputs = [formal.name if form else "" for formal, form in zip(schema.inputs, forms, strict=True)]
    while not inputs[-1]:
        inputs.pop()
    call = helper.make_node(name, inputs, [formal.name for formal in schema.outputs[:count]], **dict(attrs))
    if schema.has_context_dependent_function:
        types = [
            helper.make_tensor_type_proto(_CODE_BY_DTYPE[form[0]], [None] * form[1]) if form else onnx.TypeProto()
            for form in forms[: len(inputs)]
        ]
        serialized = schema.get_context_dependent_function_with_opset_version(
            max(schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
        function = onnx.FunctionProto.FromString(serialized)
    else:
        function = schema.function_body
    if not function.output:
        raise InvalidValue("the standard does not define it for these attrs and operands")
    given = {attribute.name: attribute for attribute in call.attribute}
    nodes = [
        _Node(
            node.op_type,
            list(node.input),
            list(node.output),
            {name: _value(attribute) for name, attribute in attributes_of(node, given).items()},
        )
        for node in function.node
    ]
    return _Body(list(function.input), list(function.output), nodes)


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return constant(onnx.numpy_helper.to_array(value), DTYPE_BY_CODE[value.data_type])
    return value.decode() if isinstance(value, bytes) else value
