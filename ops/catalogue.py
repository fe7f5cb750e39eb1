"""Finding an op by name, and an example of its use."""

from typing import Any

from tensorops.ops.dialects import DIALECTS
from tensorops.ops.op import Op, Operand, Role
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import UnknownOp
from tensorops.schemas.messages import listing, quote, suggestion

OPS: dict[str, Op] = {op.name: op for dialect in DIALECTS for op in dialect.ops}

_BY_SPELLING = {
    spelling: op for name, op in OPS.items() for spelling in (name, name.lower(), name.removeprefix("numpy."))
}

# NumPy's older names, for which the array API standard or `numpy.random.Generator` has others.
_STANDARD_NAMES = {
    "absolute": "abs",
    "concatenate": "concat",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "dot": "matmul",
    "invert": "bitwise_invert",
    "mod": "remainder",
    "power": "pow",
    "randint": "integers",
    "randn": "normal",
    "random": "uniform",
    "rint": "round",
    "transpose": "permute_dims",
}


def find(name: str) -> Op:
    """An op by its name in any letter case. A name without a dialect is NumPy's."""
    op = _BY_SPELLING.get(name) or _BY_SPELLING.get(name.lower())
    if op is not None:
        return op
    if "@" in name and (base := _BY_SPELLING.get(name.partition("@")[0].lower())):
        raise UnknownOp(f"there is no op {quote(name)}; its versions are {listing(op.name for op in versions(base))}")
    elsewhere = [_STANDARD_NAMES[name]] if name in _STANDARD_NAMES else []
    elsewhere += [known for known in OPS if known.lower().endswith(f".{name.lower()}")]
    nearest = f"; did you mean {listing(elsewhere, 'or')}?" if elsewhere else ""
    plain = (known.removeprefix("numpy.") if "." not in name else known for known in OPS)
    raise UnknownOp(f"there is no op {quote(name)}{nearest or suggestion(name, plain) or '; GET /v1/ops lists them'}")


def versions(op: Op) -> list[Op]:
    """The op, and those that hold the rules of its system's other versions."""
    return [other for other in OPS.values() if other.unversioned_name == op.unversioned_name]


def example(op: Op) -> dict[str, Any]:
    """A request for an op. Its inputs are small square tensors, unless the op brings its own."""
    wanted = [operand for operand in op.operands if op.all_or_none or not operand.optional]
    wanted += wanted[-1:] if wanted and wanted[-1].variadic else []
    return {"inputs": [_example_tensor(operand, position) for position, operand in enumerate(wanted)], **op.example}


def _example_tensor(operand: Operand, position: int) -> dict[str, Any]:
    preferred = [DType.BOOL] * (operand.role is Role.CONTROL) + [DType.FLOAT32, DType.INT32]
    dtype = next(dtype for dtype in [*preferred, *DType] if dtype in operand.dtypes)
    if dtype is DType.BOOL:
        return {"dtype": "bool", "data": [[True, False], [position > 0, True]]}
    return {"dtype": dtype.value, "data": [[1 + position, 2], [3, 4 * (1 + position)]]}
