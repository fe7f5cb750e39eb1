"""The in-process interface."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tensorops.ops import catalogue
from tensorops.ops.calls import op_call, run_call
from tensorops.ops.engine import Engine
from tensorops.ops.graph import Call
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.dtypes import Array
from tensorops.schemas.inputs import read_input
from tensorops.schemas.python import as_attrs, as_operands, as_results
from tensorops.schemas.requests import OpRequest, RunRequest
from tensorops.schemas.tensors import Input, clean_bools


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
    request = OpRequest(inputs=as_operands(inputs), attrs=as_attrs(attrs) if attrs else None)
    return _run(op_call(catalogue.find(op), request, _read, _engine().limits))


def run_expr(expr: str, inputs: Mapping[str, Any]) -> dict[str, Array]:
    return _run(run_call(RunRequest(expr=expr, inputs=as_operands(inputs)), _read, _engine().limits))


@cache
def _engine() -> Engine:
    return Engine(EngineSettings())


def _read(document: Any) -> Input:
    return read_input(document, _engine().limits)


def _run(call: Call) -> dict[str, Array]:
    return {output.name: clean_bools(output.tensor.values) for output in _engine().run(call)}
