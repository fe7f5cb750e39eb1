"""For the passes that rewrite a model's own tensors, before it is flattened."""

from math import prod

import numpy as np
import onnx

from tensorops.ops.dialects.onnx.common import DTYPE_BY_CODE
from tensorops.ops.importers.onnx.parsing import external_entries
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote


def array_of(tensor: onnx.TensorProto) -> Array:
    if external_entries(tensor) or tensor.data_type not in DTYPE_BY_CODE:
        raise InvalidTensor(f"the model's tensor {quote(tensor.name)} must hold numbers, and in the model's own file")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError):
        raise InvalidTensor(f"the data of the model's tensor {quote(tensor.name)} is damaged") from None


class Allowance:
    """Bounds what a model's sparse tensors take together once they are dense."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._nbytes = limits, 0

    def full(self, shape: tuple[int, ...], fill: Array) -> Array:
        self._nbytes += prod(max(size, 1) for size in shape) * fill.itemsize
        self._limits.enforce("max_body_bytes", self._nbytes, "the model's sparse weights would take {} bytes")
        return np.full(shape, fill)


def densify_initializers(graph: onnx.GraphProto, allowance: Allowance) -> None:
    for sparse in graph.sparse_initializer:
        values, places, shape = array_of(sparse.values), array_of(sparse.indices), tuple(sparse.dims)
        try:
            dense = allowance.full(shape, np.zeros((), values.dtype))
            coordinates = np.unravel_index(places, shape) if places.ndim == 1 else tuple(places.T)
            dense.reshape(-1)[np.ravel_multi_index(coordinates, shape)] = values.reshape(len(places))
        except (ValueError, TypeError):
            raise InvalidTensor(f"the indices of the sparse tensor {quote(sparse.values.name)} do not fit it") from None
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    graph.ClearField("sparse_initializer")
