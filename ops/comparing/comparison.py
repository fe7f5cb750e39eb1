"""Runs one request in every dialect, and reports how the results differ."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.comparing import candidates, departures, distance
from tensorops.ops.comparing.candidates import Candidate
from tensorops.ops.comparing.departures import TracedCall
from tensorops.ops.comparing.trace import trace_nodes
from tensorops.ops.engine import Engine, NamedTensor, Prepared
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.rules import all_same
from tensorops.schemas.comparing import CompareRequest, Tolerance
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, TensorOpsError, Unprocessable
from tensorops.schemas.messages import about, validate
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.tensors import Input, Scalar, Tensor, show
from tensorops.schemas.values import infer_dtype, scalar_to_array, to_array

Document: TypeAlias = dict[str, Any]

_SCRATCH = 40  # bytes for each element, while a departure's predicate works on whole arrays in float64


class _Result(NamedTuple):
    name: str
    candidate: Candidate
    outputs: Sequence[NamedTensor]
    error: TensorOpsError | None
    traced: Mapping[Name, TracedCall]


class Comparison:
    """One compare request. Call `prepare`, reserve the memory that it returns, and then call `run`."""

    def __init__(self, engine: Engine, request: CompareRequest, read: Reader, *, dry_run: bool = False) -> None:
        if (request.op is None) == (request.expr is None):
            raise InvalidRequest("give either op or expr")
        self._engine, self._request, self._is_dry = engine, request, dry_run
        self._prepared: dict[str, Prepared | TensorOpsError | None] = {}
        self._largest = 0

        def read_and_measure(document: Any) -> Input:
            given = read(document)
            if isinstance(given, Tensor):
                self._is_dry |= given.array is None
                self._largest = max(self._largest, 0 if given.array is None else given.array.size)
            return given

        self._asked, self._lacking = "numpy", dict[str, list[str]]()
        if request.op is None:
            self._candidates, self._lacking = candidates.for_expr(request, read_and_measure, engine.limits)
        else:
            self._candidates, self._asked = candidates.for_op(request, read_and_measure, engine.limits)
        if any(isinstance(call, Call) and call.graph.draws for call, _ in self._candidates.values()):
            raise InvalidRequest("no two systems draw the same random numbers; give them as an input")
        with about("tolerance", "tolerance"):
            self._tolerance = None if request.tolerance is None else validate(Tolerance, request.tolerance)
        with about("observed", "observed"):
            self._observed = None if request.observed is None else read_and_measure(request.observed)
        if self._observed is None and self._tolerance is not None:
            raise InvalidRequest(
                "a tolerance is for judging observed; dialects are compared bit for bit", ("tolerance",)
            )
        if self._observed is not None and self._is_dry:
            raise InvalidTensor("judging observed needs every tensor's data, and no dry run", ("observed",))

    def prepare(self) -> int:
        """Check and plan every dialect's call. Returns the peak memory of running them, in bytes."""
        limits, total, unplanned = self._engine.limits, 0, 0
        for name, (call, _) in () if self._is_dry else self._candidates.items():
            check_cancelled()
            try:
                prepared = self._prepared[name] = self._engine.prepare(call) if isinstance(call, Call) else None
            except Unprocessable as error:
                self._prepared[name] = error
                continue
            if prepared:
                total += prepared.plan.most_bytes
                self._largest = max(self._largest, *(result.value.size for result in prepared.results))
            elif isinstance(call, Call):
                unplanned = limits.max_result_bytes
        self._enforce(total)
        return min(total + unplanned + _SCRATCH * self._largest * (not self._is_dry), 2 * limits.max_result_bytes)

    def run(self) -> Document:
        """A `CompareReply`, whose tensors hold arrays."""
        results: list[_Result] = []
        for name, candidate in self._candidates.items():
            results.append(self._result(name, candidate))
            self._enforce(sum(out.tensor.nbytes for each in results for out in each.outputs if not self._is_dry))
        accepted = [result for result in results if result.error is None]
        baseline = next(
            (result for result in accepted if result.name == self._asked), accepted[0] if accepted else None
        )
        differences = [found for result in results if (found := self._difference(result, baseline))]
        reply = {
            "agree": not differences,
            "baseline": baseline and baseline.name,
            "results": {result.name: self._outcome(result) for result in results},
            "lacking": self._lacking,
            "differences": differences,
            "departures": [found for result in results for found in _departures(result)],
        }
        return reply if self._observed is None else {**reply, "observed": self._verdict(accepted, baseline)}

    def _enforce(self, nbytes: int) -> None:
        remedy = "send smaller tensors, or name fewer ops"
        self._engine.limits.enforce("max_result_bytes", nbytes, "the dialects' results would take {} bytes", remedy)

    def _result(self, name: str, candidate: Candidate) -> _Result:
        check_cancelled()
        call, prepared = candidate.call, self._prepared.get(name)
        if isinstance(call, TensorOpsError):
            return _Result(name, candidate, (), call, {})
        try:
            if isinstance(prepared, TensorOpsError):
                raise prepared
            outputs = self._engine.describe(call) if self._is_dry else self._engine.execute(call, prepared)
        except Unprocessable as error:
            return _Result(name, candidate, (), error, trace_nodes(self._engine, call, error))
        return _Result(name, candidate, outputs, None, trace_nodes(self._engine, call, outputs))

    def _outcome(self, result: _Result) -> Document:
        call = result.candidate.call
        outcome: Document = (
            {"error": result.error.to_problem()}
            if result.error
            else {"outputs": [tensor_document(name, out, self._request.encoding) for name, out, _ in result.outputs]}
        )
        if self._request.expr is not None and isinstance(call, Call):
            ran = [node for node in call.graph.nodes if node.op.dialect != "numpy" or result.name == "numpy"]
            outcome["ops"] = list(dict.fromkeys(node.op.name for node in ran))  # The rest is arithmetic on numbers.
        return outcome

    def _difference(self, result: _Result, baseline: _Result | None) -> Document | None:
        pair = {"op": result.name, "against": baseline and baseline.name}
        if result.error is not None:
            return {**pair, "kind": "refusal", "rule": result.error.detail}
        if baseline is None or result is baseline:
            return None
        rule = _differing_meanings(result, baseline)
        for (name, own, _), (_, other, _) in zip(result.outputs, baseline.outputs, strict=True):
            if found := _mismatch(own, other, None):
                text = (
                    _explain(found["kind"], result, baseline, own, other)
                    if found["kind"] == "dtype" or not rule
                    else rule
                )
                return {**pair, **found, "output": name, "rule": text}
        return {**pair, "kind": "meaning", "rule": rule} if rule and self._is_dry else None

    def _verdict(self, accepted: Sequence[_Result], baseline: _Result | None) -> Document:
        matches, differences = [], []
        for result in accepted:
            if len(result.outputs) != 1:
                raise InvalidRequest("observed can be judged only where there is one result", ("observed",))
            expected = result.outputs[0].tensor
            observed = self._observed_as(expected)
            if (found := _mismatch(observed, expected, self._tolerance)) is None:
                matches.append(result.name)
                continue
            rule = (
                f"Some elements are not {'within the tolerance of' if self._tolerance else 'bit for bit'} what "
                f"{result.name} gives."
                if found["kind"] == "values"
                else f"The observed result is {_show(observed)}, whereas {result.name} gives {_show(expected)}."
            )
            differences.append({"op": "observed", "against": result.name, **found, "rule": rule})
        return {"passes": bool(baseline and baseline.name in matches), "matches": matches, "differences": differences}

    def _observed_as(self, expected: Tensor) -> Tensor:
        """The observed tensor. Bare values have no dtype, so they take the expected one if they fit it."""
        given: Any = self._observed
        is_bare = type(self._request.observed) is list
        if isinstance(given, Scalar):
            given, is_bare = Tensor.of(scalar_to_array(given.value, infer_dtype([given.value]))), True
        try:
            return (
                Tensor.of(to_array(given.values.ravel().tolist(), expected.dtype).reshape(given.shape))
                if is_bare
                else given
            )
        except InvalidTensor:
            return given  # type: ignore[no-any-return]


def _mismatch(actual: Tensor, expected: Tensor, tolerance: Tolerance | None) -> Document | None:
    if actual.dtype is not expected.dtype:
        return {"kind": "dtype"}
    if actual.shape != expected.shape:
        return {"kind": "shape"}
    if actual.array is None or expected.array is None:
        return None
    figures = distance.measure(actual.array, expected.array, tolerance)
    return figures and {"kind": "values", **figures}


def _differing_meanings(result: _Result, baseline: _Result) -> str | None:
    """A sentence on the first node whose semantics differ between the two results, if any does."""
    for node in (node for node in result.traced if node in baseline.traced):
        if node in result.candidate.forms:
            (family, own), (_, other) = result.candidate.forms[node], baseline.candidate.forms[node]
            text = family.meaning(own, result.traced[node]), family.meaning(other, baseline.traced[node])
            if text[0] != text[1]:
                return f"{own.op.name} {text[0]}, whereas {other.op.name} {text[1]}."
    return None


def _explain(kind: str, result: _Result, baseline: _Result, own: Tensor, other: Tensor) -> str:
    if kind == "values":
        return f"{result.name} and {baseline.name} compute it in different steps, which round or treat NaN differently."
    if kind == "dtype" and (meanings := _differing_meanings(result, baseline)):
        return f"{meanings[:-1]}: {own.dtype} against {other.dtype}."
    rules = [_declared_rule(kind, each) for each in (result, baseline)]
    return f"{result.name} gives {_show(own)}{rules[0]}, whereas {baseline.name} gives {_show(other)}{rules[1]}."


def _declared_rule(kind: str, result: _Result) -> str:
    call = result.candidate.call
    if not isinstance(call, Call) or len(call.graph.nodes) != 1:
        return ""
    op = call.graph.nodes[0].op
    is_promotion = kind == "dtype" and op.dtype is not all_same
    text = " ".join(((inspect.getdoc(op.dtype) or "") if is_promotion else op.summary).split())
    return f" ({text[0].lower()}{text[1:].replace('. ', '; ').rstrip('.')})"


def _show(tensor: Tensor) -> str:
    return f"{tensor.dtype} {show(tensor.shape)}"


def _departures(result: _Result) -> list[Document]:
    call, found = result.candidate.call, {}
    for node in call.graph.nodes if isinstance(call, Call) else ():
        if traced := result.traced.get(node.name):
            for departure in departures.triggered_by(node.op.name, traced):
                certain = traced.has_values or not departure.depends_on_values
                found[node.op.name, departure.text] = {"op": node.op.name, "note": departure.text, "certain": certain}
    return list(found.values())
