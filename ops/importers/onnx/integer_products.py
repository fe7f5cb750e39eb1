"""A Conv, MatMul or Gemm of two dequantised 8-bit tensors becomes their exact integer sum, scaled once.

That has other bits than the product of the floats, so it is decided here, by the file alone, and never by a planner.
The DequantizeLinear nodes stay, to be checked and to be asked for.
"""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE
from tensorops.schemas.dtypes import Array

Document: TypeAlias = dict[str, Any]

_FLOAT = onnx.TensorProto.FLOAT
_LARGEST_TERM = 255 * 255
_LONGEST_STEM = 1000
_PER_TENSOR: list[list[int]] = [[], [1]]
_CONV_ATTRS = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}
_PLAIN_ATTRS = {"alpha": (1,), "beta": (1,), "transA": (0,), "transB": (0, 1)}


class _Dequantized(NamedTuple):
    """The operands of a DequantizeLinear."""

    steps: str
    scale: str
    zero_point: str | None
    dtype: str | None


def with_integer_products(definition: Mapping[str, Any]) -> Document:
    return {**definition, "nodes": list(_Rewriter(definition["inputs"]).rewrite(definition["nodes"]))}


def _operands(node: Document) -> list[Any]:
    """The first three, with `None` for those left out."""
    return [*node["inputs"], None, None, None][:3]


class _Rewriter:
    def __init__(self, inputs: Mapping[str, Document]) -> None:
        # What holds at every call. A default may give way to another shape, and `value_info` may be stale.
        self._known = {name: port for name, port in inputs.items() if "data" not in port}
        self._dequantizers: dict[str, Document] = {}

    def rewrite(self, nodes: list[Document]) -> Iterator[Document]:
        index = -1
        for position, node in enumerate(nodes):
            check_cancelled()
            if not node.get("hidden"):
                index = node["stands_for"][0] if "stands_for" in node else index + 1
            self._note(node)
            if not (parts := self._parts(node, position)):
                yield node
                continue
            shared: Document = {field: node[field] for field in ("when", "hidden") if field in node}
            shared["label"] = node.get("label", node["name"])
            yield from (part | shared | {"hidden": True} for part in parts[:-1])
            yield parts[-1] | shared | {"name": node["name"], "stands_for": (index, node["op"])}

    def _note(self, node: Document) -> None:
        name, op, attrs = node["name"], node["op"], node.get("attrs", {})
        first, _, zero_point = _operands(node)
        if op == "onnx.Constant" and isinstance(tensor := attrs.get("value", first), dict):
            self._known[name] = tensor
        elif op == "onnx.Identity" and first in self._known:
            self._known[name] = self._known[first]
        elif op == "onnx.QuantizeLinear":
            code = attrs.get("output_dtype") or onnx.TensorProto.UINT8
            stated = next((dtype.value for each, dtype in DTYPE_BY_CODE.items() if each == code), None)
            dtype = self._get(zero_point, "dtype") if zero_point or "y_zero_point" in attrs else stated
            self._known[name] = {"dtype": dtype, "shape": self._get(first, "shape")}
        elif op == "onnx.DequantizeLinear":
            self._known[name], self._dequantizers[name] = {"shape": self._get(first, "shape")}, node

    def _get(self, name: str | None, field: str) -> Any:
        return self._known.get(name or "", {}).get(field)

    def _parts(self, node: Document, position: int) -> list[Document]:
        """The nodes that replace this one, if any do."""
        op, attrs, parts = node["op"], node.get("attrs", {}), list[Document]()
        is_conv = op == "onnx.Conv" and attrs.keys() <= _CONV_ATTRS
        is_gemm = op == "onnx.Gemm" and all(value in _PLAIN_ATTRS.get(name, ()) for name, value in attrs.items())
        if not (is_conv or is_gemm or (op == "onnx.MatMul" and not attrs)) or "outputs" in node:
            return []
        left, right, bias = _operands(node)
        shape = self._get(right, "shape") or []
        if len(node["inputs"]) > 3 or len(shape) < 2 or (len(shape) > 2 if is_gemm else bias and not is_conv):
            return []
        by_rows = is_conv or attrs.get("transB")
        axis, summed = (0, shape[1:]) if by_rows else (len(shape) - 1, shape[-2:-1])
        x, w = self._dequantized(left), self._dequantized(right, axis, axis - len(shape))
        if not (x and w and {x.dtype, w.dtype} <= {"int8", "uint8"}) or None in summed:
            return []
        room, channels = 2**31 - 1 - _LARGEST_TERM * prod(summed), shape[axis]
        biases = [[channels]] if is_conv else [*_PER_TENSOR, [channels], [1, channels]]
        if room < 0 or (bias and (channels is None or self._get(bias, "shape") not in biases)):
            return []

        def add(op: str, *inputs: Any, **attrs: Any) -> str:
            name = f"{node['name'][:_LONGEST_STEM]} (part {position}.{len(parts)})"
            parts.append({"name": name, "op": f"onnx.{op}", "inputs": list(inputs), "attrs": attrs})
            return name

        def by_channel(vector: str) -> str:
            sizes = {"dtype": "int64", "data": [-1, *[1] * (len(shape) - 2)]}
            return add("Reshape", vector, sizes) if is_conv else vector

        if is_conv:
            sums = add("ConvInteger", x.steps, w.steps, x.zero_point, w.zero_point, **attrs)
        else:
            weights = add("Transpose", w.steps) if by_rows else w.steps
            sums = add("MatMulInteger", x.steps, weights, x.zero_point, w.zero_point)
        if steps := self._integer_bias(bias, x, w, room):
            sums, bias = add("Add", sums, by_channel(steps)), None
        real = add("Mul", add("Cast", sums, to=_FLOAT), by_channel(add("Mul", x.scale, w.scale)))
        if bias:
            add("Add", real, by_channel(bias))
        return parts

    def _dequantized(self, name: str | None, *axes: int) -> _Dequantized | None:
        """If it is float32, and its scale and zero point vary along no axis but these."""
        if not (node := self._dequantizers.get(name or "")):
            return None
        attrs = dict(node.get("attrs", {}))
        axis, (steps, scale, zero_point) = attrs.pop("axis", 1), _operands(node)
        if attrs.pop("output_dtype", 0) not in (0, _FLOAT) or any(attrs.values()):
            return None
        shapes = [self._get(each, "shape") for each in (scale, zero_point) if each]
        is_constant = all(shape in _PER_TENSOR or (shape and len(shape) == 1 and axis in axes) for shape in shapes)
        if not (steps and is_constant and self._get(scale, "dtype") == "float32"):
            return None
        return _Dequantized(steps, scale, zero_point, self._get(zero_point or steps, "dtype"))

    def _integer_bias(self, name: str | None, x: _Dequantized, w: _Dequantized, room: int) -> str | None:
        """A bias joins the sum if it is an int32 with the sum's own scale, and small enough."""
        if not (bias := self._dequantized(name, 0, -1)) or len(self._get(name, "shape")) != 1:
            return None
        steps = self._values(bias.steps, "int32")
        zeros = self._values(bias.zero_point, "int32") if bias.zero_point else np.zeros(1)
        own, first, second = (self._values(each.scale, "float32") for each in (bias, x, w))
        if steps is None or zeros is None or own is None or first is None or second is None:
            return None
        with np.errstate(all="ignore"):
            is_alike = len({own.size, second.size} - {1}) < 2 and (own == first * second).all()
        return bias.steps if is_alike and not zeros.any() and (abs(steps.astype(np.int64)) <= room).all() else None

    def _values(self, name: str, dtype: str) -> Array | None:
        """Those of a sound constant of this dtype, which has 4 bytes."""
        data = self._get(name, "data")
        is_sound = data and self._get(name, "dtype") == dtype and len(data) == 4 * prod(self._get(name, "shape"))
        return np.frombuffer(data, dtype) if is_sound else None
