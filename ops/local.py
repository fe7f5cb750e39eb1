"""The in-process interface."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import count
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from tensorops.ops import importers
from tensorops.ops.backends.cpu.tiers import waiting_for_kernels
from tensorops.ops.engine import Engine, key_bytes
from tensorops.ops.graphs.calls import op_call, run_call
from tensorops.ops.graphs.graph import SEED, Call, Name, seed_array
from tensorops.ops.graphs.program_ops import find_op
from tensorops.ops.planning.plan_cache import PlanCache
from tensorops.ops.profiling import Profile
from tensorops.ops.programs import Program
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.inputs import read_input
from tensorops.schemas.messages import validate
from tensorops.schemas.python import Results, as_attrs, as_operands, as_results, as_seed, take_seed
from tensorops.schemas.requests import OpRequest, ProgramRequest, RunRequest
from tensorops.schemas.seeds import Seeded
from tensorops.schemas.tensors import Input, clean_bools

_Repeat: TypeAlias = Callable[[Iterable[Array], int | None], Any]

_PLAIN = (int, bool, float, str, type(None))  # attrs whose repr says all about them

_form = attrgetter("__class__", "dtype", "shape")


def call(op: str, /, *inputs: Any, seed: int | None = None, **attrs: Any) -> Any:
    """Run one op on operands given by position, with attrs as keywords.

    An operand is an array, nested lists, a number, or a tensor written as in a request. The result is a
    new array, or a tuple of them for an op with several. No operand is changed, not even by `add_`.
    `seed` fixes a random op's numbers.
    """
    seed = None if seed is None else _checked(seed)
    is_plain = not attrs or all(type(value) in _PLAIN for value in attrs.values())
    key, repeat = (
        _recall(_engine().plans, (op, None, repr(attrs)) if attrs else op, inputs) if is_plain else (None, None)
    )
    return repeat(inputs, seed) if repeat else _run_and_remember(_op_call(op, inputs, attrs, seed), key, inputs)


def evaluate(expr: str, /, **inputs: Any) -> Any:
    """Compute an expression over the named inputs. The result is a new array, or a tuple if there are several.

    `seed` fixes its random numbers, unless it reads an input of that name.
    """
    seed = _checked(take_seed(expr, inputs)) if "seed" in inputs else None
    key, repeat = _recall(_engine().plans, (expr, *inputs), given := inputs.values())
    return repeat(given, seed) if repeat else _run_and_remember(_expr_call(expr, inputs, seed), key, given)


def load(path: str | os.PathLike[str], *, signature: str | None = None) -> "LoadedProgram":
    """Read a program: a .tflite, .tosa or ONNX model, with any external data beside it, or a definition in JSON.

    `signature` is the key of one of a TFLite model's signatures. Without it, it is `serving_default` or the only one.
    """
    return LoadedProgram(importers.definition_at(path, _engine().limits, signature))


class LoadedProgram:
    """What `load` gives. `inputs` and `outputs` describe it, as the service would."""

    def __init__(self, definition: Any) -> None:
        self._program = program = Program(definition, _engine().limits)
        self._plans = PlanCache()
        self.inputs = [port.model_dump(mode="json") for port in program.inputs()]
        self.outputs = [port.model_dump(mode="json") for port in program.outputs(_engine())]

    def run(
        self,
        inputs: Sequence[Any] | Mapping[str, Any],
        outputs: Sequence[Any] | None = None,
        *,
        all_tensors: bool = False,
        seed: int | None = None,
        profile: bool = False,
    ) -> Results[Array]:
        """Arrays by name: the program's outputs, or the tensors that `outputs` names, inner ones too.

        `seed` fixes its random numbers. Without one, the result's `seed` has the one that was drawn. With
        `profile`, the result's attribute of that name has the seconds of each step, and the call waits for its kernels.
        """
        if profile:
            steps, run = Profile(), partial(self.run, inputs, outputs, all_tensors=all_tensors, seed=seed)
            with waiting_for_kernels():
                results = steps.record(run)
            results.profile = [{**each, "nodes": [*each["nodes"]]} for each in steps.entries]  # not the plan's own
            return results
        seed = None if seed is None else _checked(seed)
        is_named, plans = isinstance(inputs, dict), self._plans
        given: Collection[Any] = inputs.values() if isinstance(inputs, dict) else inputs
        is_plain = not (outputs or all_tensors) and (is_named or type(inputs) in (list, tuple))
        key, repeat = _recall(plans, tuple(inputs) if is_named else None, given) if is_plain else (None, None)
        if repeat:
            return repeat(given, seed)  # type: ignore[no-any-return]
        entries = [outputs] if isinstance(outputs, str) else list(outputs or ())
        request = ProgramRequest(inputs=as_operands(inputs), outputs=entries, seed=seed)
        call = self._program.call(request, _read, _engine().limits, all_tensors=all_tensors)
        if entries and any(spec.store or spec.uri for spec in call.graph.specs):
            raise InvalidRequest("only a service can store an output, and only a job can write one", ("outputs",))
        results = _run(call)
        if key:
            places = dict(zip(inputs, count(), strict=False)) if is_named else range(len(inputs))
            _remember(plans, key, call, given, list(self._program.by_name(places)), is_named=True)
        return results


def run_op(
    op: str, inputs: Sequence[Any] | Mapping[str, Any], attrs: Mapping[str, Any], seed: int | None
) -> Results[Array]:
    return _run(_op_call(op, inputs, attrs, _checked(seed)))


def run_expr(expr: str, inputs: Mapping[str, Any], seed: int | None) -> Results[Array]:
    return _run(_expr_call(expr, inputs, _checked(seed)))


def run_nodes(nodes: list[Any], inputs: Mapping[str, Any], outputs: list[Any]) -> dict[str, Array]:
    request = RunRequest(nodes=nodes, inputs=as_operands(inputs), outputs=outputs)
    return _run(run_call(request, _read, _engine().limits))


@cache
def _engine() -> Engine:
    return Engine(EngineSettings())


def _read(document: Any) -> Input:
    return read_input(document, _engine().limits)


def _checked(seed: Any) -> int | None:
    return validate(Seeded, {"seed": as_seed(seed)}).seed


def _op_call(op: str, inputs: Sequence[Any] | Mapping[str, Any], attrs: Mapping[str, Any], seed: int | None) -> Call:
    request = OpRequest(inputs=as_operands(inputs), attrs=as_attrs(attrs) if attrs else None, seed=seed)
    return op_call(find_op(op), request, _read, _engine().limits)


def _expr_call(expr: str, inputs: Mapping[str, Any], seed: int | None) -> Call:
    return run_call(RunRequest(expr=expr, inputs=as_operands(inputs), seed=seed), _read, _engine().limits)


def _recall(plans: PlanCache, what: Hashable, given: Iterable[Any]) -> tuple[Hashable, _Repeat | None]:
    """A call on arrays alone is decided by what it computes and their forms, so its plan is found without a graph."""
    try:
        key = (what, *map(_form, given))
        return key, plans.get(key)
    except (AttributeError, TypeError):  # Not all are arrays.
        return None, None


def _run(call: Call) -> Results[Array]:
    results = Results({output.name: clean_bools(output.tensor.values) for output in _engine().run(call)})
    return results.with_seed(call.seed) if call.graph.draws else results


def _run_and_remember(call: Call, key: Hashable, given: Collection[Any]) -> Any:
    results = as_results(_run(call))
    if key:
        _remember(_engine().plans, key, call, given, list(call.inputs)[: len(given)], is_named=False)
    return results


def _remember(
    plans: PlanCache,
    key: Hashable,
    call: Call,
    given: Collection[Any],
    names: Sequence[Name],
    *,
    is_named: bool,
) -> None:
    """Keep the call as a function of the given inputs, which have these names. Any others are the graph's own.

    It gives `Results` if it `is_named`, and else bare arrays.
    """
    is_plain = all(type(array) is np.ndarray and array.dtype.isnative for array in given)
    if not (is_plain and (prepared := _engine().cached(call)) and not prepared.deciding):
        return
    own, executable = {name: array for name, array in call.arrays.items() if name not in names}, prepared.executable
    result_names = [result.name for result in prepared.results]
    has_bools = any(result.value.dtype is DType.BOOL for result in prepared.results)
    is_bare, draws = result_names == ["output"] and not (is_named or has_bools), call.graph.draws

    def repeat(given: Iterable[Array], seed: int | None) -> Any:
        inputs = own.copy()
        inputs.update(zip(names, given))  # noqa: B905 (the key has settled the count)
        if draws:
            inputs[SEED] = seed_array(seed)
        arrays = executable(inputs)
        if is_bare:
            return arrays[0]
        results = Results(zip(result_names, map(clean_bools, arrays) if has_bools else arrays, strict=True))
        if draws:
            results.seed = int(inputs[SEED])
        return results if is_named else as_results(results)

    plans.put(key, repeat, key_bytes(call) + prepared.plan.own_bytes)
