"""The real values that a tensor stands for, and where a graph says so."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.diffing.kinds import Kind, kind_of
from tensorops.ops.graphs.graph import Call, Origin, origin_of
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.requests import Quantization
from tensorops.schemas.tensors import Scalar

_RESULTS = ("output", "y", "c", "z")  # as in output_scale, and the y_scale of ONNX
_LARGEST_SCALE = 1e28  # with which float32 still holds every value


class Values(NamedTuple):
    array: Array
    quantization: Quantization | None = None

    @classmethod
    def of(cls, array: Array, quantization: Quantization | None) -> "Values":
        """A quantisation counts only for integers, and only if it fits their shape."""
        axis, fits = quantization.axis if quantization else None, array.dtype.kind in "iu"
        if quantization and axis is not None:
            fits = fits and -array.ndim <= axis < array.ndim and array.shape[axis] == np.size(quantization.scale)
        return cls(array, quantization if fits else None)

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
            return self.real().astype(other.array.dtype, copy=False)
        scale, zero_point = other._parameters()
        steps = np.nan_to_num(np.asarray(np.rint(self.real() / scale)), copy=False) + zero_point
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
        shape = () if axis is None else (-1, *[1] * (self.array.ndim - 1 - axis % self.array.ndim))
        scale, zero_point = (np.array(each, dtype) for each in (self.quantization.scale, self.quantization.zero_point))
        return scale.reshape(shape), zero_point.reshape(shape)


def reals(a: Values, b: Values) -> tuple[Array, Array]:
    if a.is_stored_as(b):
        a, b = (each._replace(quantization=a.quantization or b.quantization) for each in (a, b))
    return a.real(), b.real()


def find_quantization(call: Call, stated: Mapping[str, Quantization]) -> dict[Origin, Quantization]:
    """Of the inputs and the nodes' results. `stated` is what a program says of its inputs and outputs, by name.

    An op that reads or gives a quantised tensor has its scale and zero point, as attrs or as constant operands.
    """
    constants = {name: each.params["array"] for name, each in call.graph.constants.items()}
    constants |= {name: each.value for name, each in call.inputs.items() if isinstance(each, Scalar)} | call.arrays
    given, read, dequantized = (dict[Origin, Quantization]() for _ in range(3))
    passing: list[tuple[Origin, Origin]] = []
    for node in call.graph.nodes:
        kind, result = kind_of(node.op.name), (node.name, None)
        sources = {edge.operand.name.lower(): origin_of(edge[2:]) for edge in node.edges}
        facts = {name: each for name, each in node.attrs.items() if each is not None}
        facts |= {role: constants.get(source, np.nan) for role, (source, _) in sources.items()}
        axis = facts.get("axis", facts.get("quantized_dimension")) if kind is Kind.CONVERSION else None
        for role in () if facts.get("block_size") else (*sources, *(each for each in _RESULTS if each not in sources)):
            if found := _normalized(facts.get(f"{role}_scale", 0), facts.get(f"{role}_zero_point", 0), axis):
                readers = dequantized if kind is Kind.CONVERSION else read
                (readers if role in sources else given).setdefault(sources.get(role, result), found)
        if kind in (Kind.COPY, Kind.SELECTION) and node.edges:
            passing.append((source := origin_of(node.edges[0][2:]), result))
            if kind is Kind.COPY and source[0] in constants:
                constants[node.name] = constants[source[0]]
    known = read | given | dequantized
    for name, each in stated.items():
        if name in call.graph.tensors and (found := _normalized(each.scale, each.zero_point, each.axis)):
            known[origin_of(call.graph.tensors[name][:2])] = found
    for one, other in (*passing, *(pair[::-1] for pair in reversed(passing))):
        if one in known:
            known.setdefault(other, known[one])
    return known


@np.errstate(all="ignore")
def _normalized(scale: Any, zero_point: Any, axis: int | None) -> Quantization | None:
    """In one form for one meaning. There is none that is computed at each call, or that makes no sense."""
    scales, zero_points = np.ravel(scale).astype(np.float32), np.ravel(zero_point).astype(float)
    if not (scales.size and zero_points.size in (1, scales.size)):
        return None
    if not (((scales > 0) & (scales < _LARGEST_SCALE)).all() and (abs(zero_points) < 2**32).all()):
        return None
    if scales.size == 1:
        return Quantization(scale=scales.item(), zero_point=int(zero_points.item()))
    whole = np.broadcast_to(zero_points, scales.shape).astype(int)
    return None if axis is None else Quantization(scale=scales.tolist(), zero_point=whole.tolist(), axis=axis)
