"""The in-process interface."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorops.ops import catalogue
from tensorops.ops.calls import op_call, run_call
from tensorops.ops.engine import Engine, Prepared
from tensorops.ops.graph import Call, Name
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.dtypes import Array
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import KIB
from tensorops.schemas.python import as_attrs, as_operands, as_results
from tensorops.schemas.requests import OpRequest, RunRequest
from tensorops.schemas.tensors import Input, Tensor, clean_bools

_LARGEST_KEPT = 128 * KIB
_MOST_KEPT = 256

_built: dict[Hashable, tuple[list[Name], dict[Name, Array], Prepared]] = {}


def call(op: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Run one op on operands given by position, with attrs as keywords.

    An operand is an array, nested lists, a number, or a tensor written as in a request. The result is a
    new array, or a tuple of them for an op with several. No operand is changed, not even by `add_`.
    """
    return as_results(run_op(op, inputs, attrs))


def evaluate(expr: str, /, **inputs: Any) -> Any:
    """Compute an expression over the named inputs. The result is a new array, or a tuple if there are several."""
    return as_results(run_expr(expr, inputs))


def run_op(op: str, inputs: Sequence[Any] | Mapping[str, Any], attrs: Mapping[str, Any]) -> dict[str, Array]:
    def build() -> Call:
        request = OpRequest(inputs=as_operands(inputs), attrs=as_attrs(attrs) if attrs else None)
        return op_call(catalogue.find(op), request, _read, _engine().limits)

    return _run(build) if attrs or isinstance(inputs, Mapping) else _run(build, ("op", op), inputs)


def run_expr(expr: str, inputs: Mapping[str, Any]) -> dict[str, Array]:
    def build() -> Call:
        return run_call(RunRequest(expr=expr, inputs=as_operands(inputs)), _read, _engine().limits)

    return _run(build, ("expr", expr, *inputs), list(inputs.values()))


@cache
def _engine() -> Engine:
    return Engine(EngineSettings())


def _read(document: Any) -> Input:
    return read_input(document, _engine().limits)


def _run(build: Callable[[], Call], what: Hashable = None, given: Sequence[Any] = ()) -> dict[str, Array]:
    """A call on arrays alone is decided by `what` it computes and their dtypes and shapes, so it is built only once."""
    is_plain = what and all(type(array) is np.ndarray and array.dtype.isnative for array in given)
    key = (what, *[(array.dtype, array.shape) for array in given]) if is_plain else None
    if known := _built.get(key):
        names, literals, prepared = known
        arrays = prepared.executable({**literals, **dict(zip(names, given, strict=True))})
        return {result.name: clean_bools(array) for result, array in zip(prepared.results, arrays, strict=True)}
    engine, call = _engine(), build()
    outputs = engine.run(call)
    if key and (cached := engine.cached(call)) and cached.plan.own_bytes <= _LARGEST_KEPT:
        if len(_built) >= _MOST_KEPT:
            _built.clear()
        inputs = list(call.inputs.items())  # the given ones, and then an expression's own
        literals = {name: each.values for name, each in inputs[len(given) :] if isinstance(each, Tensor)}
        _built[key] = ([name for name, _ in inputs[: len(given)]], literals, cached)
    return {output.name: clean_bools(output.tensor.values) for output in outputs}
