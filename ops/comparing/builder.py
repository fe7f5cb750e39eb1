"""A graph builder that emits only one dialect's ops, including its casts, reshapes and broadcasts."""

from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.comparing import families
from tensorops.ops.dialects.tosa.conversions import CASTS
from tensorops.ops.op import Op
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import Untranslatable
from tensorops.schemas.tensors import Shape

_SIGNIFICAND_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}


class Term(NamedTuple):
    """A value in the graph. Its `reference`, which goes in a node's inputs, is a name or an inline tensor."""

    reference: Any
    dtype: DType
    shape: Shape


def constant(value: Any, dtype: DType, shape: Shape) -> Term:
    return Term({"dtype": dtype.value, "shape": list(shape), "data": value}, dtype, shape)


def is_lossless(wide: DType, narrow: DType) -> bool:
    """Whether `wide` can represent every value of `narrow`."""
    if narrow is DType.BOOL or wide is narrow:
        return True
    if wide.is_float:
        return wide.bits > narrow.bits if narrow.is_float else _SIGNIFICAND_BITS[wide] >= narrow.bits
    return wide.is_integer and narrow.is_integer and bool(np.can_cast(narrow.numpy, wide.numpy))


class Builder:
    def __init__(self, dialect: str) -> None:
        self.dialect = dialect
        self.nodes: list[dict[str, Any]] = []

    def node(
        self, op: Op | str, *operands: Any, dtype: DType, shape: Shape, attrs: dict[str, Any] | None = None
    ) -> Term:
        """Add a node. An operand is a term, or a bare number."""
        op_name = op if isinstance(op, str) else op.name
        name = f"{op_name.partition('.')[2].partition('@')[0].lower()}_{len(self.nodes)}"
        inputs = [operand.reference if isinstance(operand, Term) else operand for operand in operands]
        self.nodes.append({"name": name, "op": op_name, "inputs": inputs, **({"attrs": attrs} if attrs else {})})
        return Term(name, dtype, shape)

    def form(self, family: str) -> families.Form:
        """This dialect's equivalent of the NumPy op with that name."""
        forms = families.find(family, 0, {})[0].forms
        found = next((form for form in forms if form.op.dialect == self.dialect), None)
        if found is None:
            raise Untranslatable(f"that needs {family}, of which there is no {self.dialect} form")
        return found

    def reshape(self, x: Term, shape: Shape) -> Term:
        if shape == x.shape:
            return x
        attrs = {"allowzero": True} if self.dialect == "onnx" and 0 in shape else {}
        return self.node(self.form("reshape").op, x, dtype=x.dtype, shape=shape, attrs={"shape": list(shape), **attrs})

    def with_rank(self, x: Term, rank: int) -> Term:
        return self.reshape(x, (*[1] * (rank - len(x.shape)), *x.shape))

    def broadcast(self, x: Term, shape: Shape) -> Term:
        if shape == x.shape:
            return x
        return self.node(self.form("broadcast_to").op, x, dtype=x.dtype, shape=shape, attrs={"shape": list(shape)})

    def transpose(self, x: Term) -> Term:
        form = self.form("permute_dims")
        return self.node(form.op, x, dtype=x.dtype, shape=x.shape[::-1], attrs={form.names["axes"]: [1, 0]})

    def cast(self, x: Term, dtype: DType) -> Term:
        """NumPy's cast: to the nearest float, toward zero into an integer, and wrapping between integers."""
        if dtype is x.dtype:
            return x
        if x.dtype.is_float and dtype.is_integer and self.dialect in ("tosa", "tflite"):
            raise Untranslatable(f"that needs a cast from {x.dtype} to {dtype}, which {self.dialect} saturates")
        form = self.form("astype")
        for step in _tosa_cast_chain(x.dtype, dtype) if self.dialect == "tosa" else [dtype]:
            x = self.node(form.op, x, dtype=step, shape=x.shape, attrs={form.names["dtype"]: step.value})
        return x


def _tosa_cast_chain(source: DType, target: DType) -> list[DType]:
    """TOSA casts only between some pairs. An intermediate dtype must lose nothing that the target would keep."""
    if target in CASTS.get(source, ()):
        return [target]
    for via in DType:
        wraps_alike = source.is_integer and via.is_integer and target.is_integer and via.bits >= target.bits
        keeps_rounding = via.is_float == source.is_float or not target.is_integer
        is_joined = via in CASTS.get(source, ()) and target in CASTS[via]
        if is_joined and (wraps_alike or (is_lossless(via, source) and keeps_rounding)):
            return [via, target]
    raise Untranslatable(f"that needs a cast from {source} to {target}, which tosa does not have")
