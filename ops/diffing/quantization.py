"""The real values that a tensor stands for, and where a graph says so."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.diffing.kinds import Kind, kind_of
from tensorops.ops.graphs.graph import Call, Name
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.requests import Quantization
from tensorops.schemas.tensors import Scalar

_RESULT_ROLES = ("output", "y", "c", "z")  # as in output_scale, and the y_scale of ONNX


class Values(NamedTuple):
    array: Array
    quantization: Quantization | None = None

    @classmethod
    def of(cls, array: Array, quantization: Quantization | None) -> "Values":
        return cls(array, quantization if array.dtype.kind in "iu" else None)

    @property
    def is_real(self) -> bool:
        return bool(self.quantization) or DType.of(self.array.dtype).is_float

    def is_stored_as(self, other: "Values") -> bool:
        """Integers with no scale, such as TOSA's, are taken to have the other's."""
        scales = self.quantization, other.quantization
        return self.array.dtype == other.array.dtype and (None in scales or scales[0] == scales[1])

    def is_comparable(self, other: "Values") -> bool:
        return self.is_stored_as(other) or (self.is_real and other.is_real)

    def real(self) -> Array:
        if not self.quantization:
            return self.array
        scale, zero_point = self._parameters()
        return np.asarray((self.array - zero_point) * scale)

    @np.errstate(all="ignore")
    def stored_as(self, other: "Values") -> Array:
        """Rounded and clipped to what the other can hold."""
        if self.is_stored_as(other):
            return self.array
        if not other.quantization:
            return self.real().astype(other.array.dtype)
        scale, zero_point = other._parameters()
        steps = np.nan_to_num(np.rint(self.real() / scale), copy=False) + zero_point
        return np.asarray(steps.clip(*DType.of(other.array.dtype).bounds)).astype(other.array.dtype)

    def grid(self) -> tuple[Array, Array, Array]:
        """The least and the greatest value of a quantised tensor, and its step."""
        (least, greatest), (scale, zero_point) = DType.of(self.array.dtype).bounds, self._parameters()
        return (least - zero_point) * scale, (greatest - zero_point) * scale, scale

    def arranged(self, axes: tuple[int, ...], shape: tuple[int, ...]) -> "Values":
        """Transposed, and then reshaped. Scales along an axis would not follow, so those are applied first."""
        if shape == self.array.shape and list(axes) == sorted(axes):
            return self
        values = Values(self.real()) if self.quantization and self.quantization.axis is not None else self
        return values._replace(array=values.array.transpose(axes).reshape(shape))

    def _parameters(self) -> tuple[Array, Array]:
        assert self.quantization
        axis, dtype = self.quantization.axis, np.result_type(self.array.dtype, np.float32)
        shape = () if axis is None else (-1, *[1] * (self.array.ndim - 1 - axis % max(self.array.ndim, 1)))
        scale, zero_point = (np.array(each, dtype) for each in (self.quantization.scale, self.quantization.zero_point))
        return scale.reshape(shape), zero_point.reshape(shape)


def reals(a: Values, b: Values) -> tuple[Array, Array]:
    if a.is_stored_as(b):
        a, b = (each._replace(quantization=a.quantization or b.quantization) for each in (a, b))
    return a.real(), b.real()


def find_quantization(call: Call, stated: Mapping[str, Quantization]) -> dict[Name, Quantization]:
    """Of the inputs and of each node's first result. `stated` is what a program says of its inputs and outputs.

    An op that reads or gives a quantised tensor has its scale and zero point, as attrs or as constant operands.
    """
    constants = {name: each.params["array"] for name, each in call.graph.constants.items()}
    constants |= {name: each.value for name, each in call.inputs.items() if isinstance(each, Scalar)} | call.arrays
    given: dict[Name, Quantization] = {}
    read: dict[Name, Quantization] = {}
    dequantized: dict[Name, Quantization] = {}
    passing: list[tuple[Name, Name]] = []
    for node in call.graph.nodes:
        kind, sources = kind_of(node.op.name), {edge.operand.name.lower(): edge.source for edge in node.edges}
        facts = {name: each for name, each in node.attrs.items() if each is not None}
        facts |= {role: constants.get(source, np.nan) for role, source in sources.items()}
        for role in (*sources, *(role for role in _RESULT_ROLES if role not in sources)):
            if found := _quantization_of(role, facts, kind):
                readers = dequantized if kind is Kind.CONVERSION else read
                (readers if role in sources else given).setdefault(sources.get(role, node.name), found)
        if kind in (Kind.COPY, Kind.SELECTION) and node.edges:
            passing.append((source := node.edges[0].source, node.name))
            if kind is Kind.COPY and source in constants:
                constants[node.name] = constants[source]
    known = read | given | dequantized
    known |= {
        call.graph.tensors[name].source: _normalized(**dict(stated[name]))
        for name in stated.keys() & call.graph.tensors
    }
    for one, other in (*passing, *(pair[::-1] for pair in reversed(passing))):
        if one in known:
            known.setdefault(other, known[one])
    return known


def _quantization_of(role: str, facts: Mapping[str, Any], kind: Kind) -> Quantization | None:
    """There is none that is computed at each call, that goes by blocks, or that the op is going to refuse."""
    scale, zero_point = (np.ravel(facts.get(f"{role}_{part}", 0)).astype(float) for part in ("scale", "zero_point"))
    is_usable = (
        scale.size and (scale > 0).all() and zero_point.size in (1, scale.size) and np.isfinite(zero_point).all()
    )
    if not is_usable or facts.get("block_size") or (scale.size > 1 and kind is not Kind.CONVERSION):
        return None
    return _normalized(scale, zero_point, facts.get("axis", facts.get("quantized_dimension")))


def _normalized(scale: Any, zero_point: Any, axis: int | None) -> Quantization:
    """In one form for one meaning."""
    scales, zero_points = np.broadcast_arrays(np.ravel(scale).astype(np.float32), np.ravel(zero_point).astype(int))
    if scales.size == 1:
        return Quantization(scale=scales.item(), zero_point=zero_points.item())
    return Quantization(scale=scales.tolist(), zero_point=zero_points.tolist(), axis=axis or 0)
