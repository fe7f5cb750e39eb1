"""A supported block, with one node for each operator."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from tensorops.ops.importers.flatbuffer import File, Table
from tensorops.ops.importers.tosa import schema
from tensorops.ops.importers.tosa.contents import Declared, Operator, operators_of
from tensorops.ops.importers.tosa.support import AS_ATTRS, op_for
from tensorops.ops.op import Op, Role
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ArityMismatch, DTypeMismatch, InvalidGraph, InvalidTensor, ShapeMismatch
from tensorops.schemas.messages import about, quote
from tensorops.schemas.tensors import show

_ALIGNMENT = 8  # to which some writers pad data
_CONSTANTS = ("CONST", "CONST_SHAPE")


class Translator:
    def __init__(self, file: File, block: Table, declared: Mapping[str, Declared]) -> None:
        self._file, self._block, self._declared = file, block, declared

    def parts(self) -> tuple[list[Declared], list[dict[str, Any] | Operator], list[Declared]]:
        """Its inputs, its nodes, and its outputs. An operator that runs other graphs stays as it is."""
        inputs, outputs = (
            [*map(self._find, self._block.texts(side))] for side in (schema.Block.INPUTS, schema.Block.OUTPUTS)
        )
        return (
            inputs,
            [self._node(operator, place) for place, operator in enumerate(operators_of(self._block))],
            outputs,
        )

    def _find(self, name: str) -> Declared:
        if name not in self._declared:
            raise InvalidGraph(f"the model uses the tensor {quote(name)}, but does not declare it")
        return self._declared[name]

    def _node(self, operator: Operator, position: int) -> dict[str, Any] | Operator:
        if not (op := op_for(operator.kind)):
            for name in (*operator.inputs, *operator.outputs):
                self._find(name)
            return operator
        with about(f"operator {position} ({operator.kind})", "nodes", position):
            if len(operator.outputs) != 1:
                raise ArityMismatch(f"gives one result, but the model names {len(operator.outputs)}")
            result, operands = self._find(operator.outputs[0]), [*map(self._find, operator.inputs)]
            _require_operands(operator.kind, op, operands, result)
            node: dict[str, Any] = {"name": result.name, "op": op.name}
            if operator.kind in _CONSTANTS:
                values = {"dtype": result.dtype.value, "shape": list(result.shape), "data": _data_of(result)}
                return node | {"inputs": [values]}
            names = AS_ATTRS.get(operator.kind, ())
            count = len(operands) - len(names)
            attrs = _attrs(operator, op, result)
            for name, constant in zip(names, operands[count:], strict=True):
                attrs[name] = self._constant(name, constant, _dtype_of(name, operands, result, attrs), operator, attrs)
            return node | {"inputs": operator.inputs[:count]} | ({"attrs": attrs} if attrs else {})

    def _constant(
        self, name: str, constant: Declared, dtype: DType, operator: Operator, attrs: Mapping[str, Any]
    ) -> int | list[int]:
        is_list = operator.kind == "RESCALE" and name in ("multiplier", "shift")
        if constant.dtype is not dtype:
            raise DTypeMismatch(f"{name} must be {dtype}, got {constant.dtype}")
        if len(constant.shape) != 1 or not (is_list or constant.shape == (1,)):
            raise ShapeMismatch(
                f"{name} needs {'rank 1' if is_list else 'shape [1]'}, got shape {show(constant.shape)}"
            )
        self._file.spend(len(constant.data))
        values = np.frombuffer(_data_of(constant), dtype.numpy)
        if dtype.is_float:  # Only 0 will do, which the op checks.
            return int(values[0] != 0)
        is_unsigned = attrs.get(name.replace("_zp", "_unsigned")) is True
        numbers: list[int] = values.view(f"u{dtype.itemsize}" if is_unsigned else f"i{dtype.itemsize}").tolist()
        return numbers if is_list else numbers[0]


def _require_operands(kind: str, op: Op, operands: list[Declared], result: Declared) -> None:
    """A file leaves no operand out, and keeps shapes apart from tensors."""
    own = [] if kind in _CONSTANTS else list(op.operands) * (len(operands) if op.operands[0].variadic else 1)
    are_shapes = [operand.role is Role.CONSTANT for operand in own] + [False] * len(AS_ATTRS.get(kind, ()))
    if len(operands) != len(are_shapes):
        raise ArityMismatch(f"takes {len(are_shapes)} operands, but the model gives {len(operands)}")
    for each, is_shape in zip([*operands, result], [*are_shapes, kind == "CONST_SHAPE"], strict=True):
        if each.is_shape != is_shape:
            raise InvalidGraph(f"{quote(each.name)} must be declared as a {'shape' if is_shape else 'tensor'}")


def _attrs(operator: Operator, op: Op, result: Declared) -> dict[str, Any]:
    attrs = {name: value for name, value in operator.attributes.items() if name in op.attr_names}
    if attrs.get("nan_mode") == "UNKNOWN" and not result.dtype.is_float:
        del attrs["nan_mode"]
    if "acc_type" in attrs:
        attrs["acc_type"] = str(schema.DTYPES.get(attrs["acc_type"], attrs["acc_type"]))
    for name in schema.BYTES & attrs.keys():
        end = np.frombuffer(_data_of(result._replace(name=name, shape=(), data=attrs[name])), result.dtype.numpy)
        attrs[name] = float(end[0]) if result.dtype.is_float else int(end[0])
    return attrs | ({"out_dtype": result.dtype.value} if "out_dtype" in op.attr_names else {})


def _dtype_of(name: str, operands: list[Declared], result: Declared, attrs: Mapping[str, Any]) -> DType:
    """What TOSA requires of a constant operand."""
    if name == "multiplier":
        return DType.INT32 if attrs.get("scale32", True) else DType.INT16
    if name == "shift":
        return DType.INT8
    return result.dtype if name == "output_zp" else operands[name in ("weight_zp", "B_zp")].dtype


def _data_of(tensor: Declared) -> memoryview:
    size = prod(tensor.shape) * tensor.dtype.itemsize
    if not size <= len(tensor.data) <= max(-(-size // _ALIGNMENT), 1) * _ALIGNMENT:
        raise InvalidTensor(
            f"the data of {quote(tensor.name)} is damaged: {tensor.dtype} of shape {show(tensor.shape)} "
            f"does not take {len(tensor.data):,} bytes"
        )
    return tensor.data[:size]
