"""The in-process interface."""

from functools import cache
from typing import Any

import numpy as np

from tensorops.ops import catalogue
from tensorops.ops.calls import op_call, run_call
from tensorops.ops.engine import Engine
from tensorops.ops.graph import Call
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.inputs import read_input
from tensorops.schemas.python import as_attrs, as_operand
from tensorops.schemas.requests import OpRequest, RunRequest
from tensorops.schemas.tensors import Input, clean_bools


def call(op: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Run one op on operands given by position, with attrs as keywords.

    An operand is an array, nested lists, a number, or a tensor written as in a request. The result is a
    new array, or a tuple of them for an op with several. No operand is changed, not even by `add_`.
    """
    found = catalogue.find(op)
    request = OpRequest(inputs=[as_operand(given) for given in inputs], attrs=as_attrs(attrs) if attrs else None)
    return _run(op_call(found, request, _read, _engine().limits))


def evaluate(expr: str, /, **inputs: Any) -> Any:
    """Compute an expression over the named inputs. The result is a new array, or a tuple if there are several."""
    request = RunRequest(expr=expr, inputs={name: as_operand(given) for name, given in inputs.items()})
    return _run(run_call(request, _read, _engine().limits))


@cache
def _engine() -> Engine:
    return Engine(EngineSettings())


def _read(document: Any) -> Input:
    return read_input(document, _engine().limits)


def _run(call: Call) -> Any:
    outputs = _engine().run(call)
    arrays = [output.tensor.values for output in outputs]
    arrays = [clean_bools(array) if array.dtype == np.bool_ else array for array in arrays]
    return arrays[0] if len(arrays) == 1 and outputs[0].name == "output" else tuple(arrays)
