"""Checking the op `loop`. A body with fixed shapes is lowered once, and any other becomes a program of its own."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from tensorops.ops.backends.weights import Preparation, Weights
from tensorops.ops.checking.oracles import NeedsData, NotWithoutRunning, Oracle, StaticOracle
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.calls import body_of
from tensorops.ops.graphs.graph import FIRST_DRAW, SEED, Body, Call, Name, ProgramState, body_results
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir import loops
from tensorops.ops.ir.draws import PER_ITERATION, Draw
from tensorops.ops.ir.symbolic import hint, substituted
from tensorops.ops.ir.value import Value, constant, in_dependency_order
from tensorops.ops.op import LoopSpec
from tensorops.ops.planning.simplifier import folded
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import ArityMismatch, DTypeMismatch, InvalidGraph, RankMismatch, ShapeMismatch
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, listing, quote, suggestion
from tensorops.schemas.tensors import UNKNOWN, Tensor, show

Described = TypeVar("Described", Value, Tensor)


class Surroundings(NamedTuple):
    """Those of a loop's node."""

    check: Callable[[Call, Oracle], list[Value]]
    oracle: Oracle
    devices: Devices
    limits: Limits
    program: ProgramState | None
    context: about
    body: Body | None


def lower(
    spec: LoopSpec, count: Value | None, given: Sequence[Value], outer: Surroundings, draw: Draw | None
) -> Sequence[Value]:
    """A loop with a `draw` also carries the number of its body's first one, after the tensors that it was given."""
    body = _Body(spec, outer, draws=bool(draw))
    if len(given) != len(body.declared):
        named = [name for name in body.declared if isinstance(name, str)]  # The others are its programs' refs.
        got = len(given) - len(body.declared) + len(named)
        raise ArityMismatch(f"the body takes {listing(map(quote, named))}, but there are {got} inputs")
    by_name: dict[Name, Value] = {FIRST_DRAW: draw.first_inside(), SEED: draw.seed} if draw else {}
    by_name.update(zip(body.declared, given, strict=True))
    results = _apply(spec, body, count, [by_name[name] for name in body.names], outer)
    return [*results[: len(spec.carry)], *results[body.scanned.start :]]


def _apply(
    spec: LoopSpec, body: "_Body", count: Value | None, operands: Sequence[Value], outer: Surroundings
) -> Sequence[Value]:
    carried, scanned, captured = operands[: body.scanned.start], operands[body.scanned], operands[body.scanned.stop :]
    if not all(each.rank for each in scanned):
        raise RankMismatch("a scanned tensor needs a first axis")
    count = count and _folded(count)
    make = partial(loops.Loop, len(carried), len(scanned), has_condition=bool(spec.condition), context=outer.context)

    outputs: Sequence[Value] = ()
    with contextlib.suppress(NotWithoutRunning, NeedsData):
        inputs = loops.body_inputs(carried, scanned, captured)
        outputs = body.lower(inputs, StaticOracle({}, outer.devices, outer.limits))
        if all(UNKNOWN not in each.shape for each in outputs) and all(
            before.shape == after.shape for before, after in zip(inputs, outputs[: len(carried)], strict=False)
        ):
            loop = make(body.rows(outputs), body=outputs)
            if spec.condition and np.any(_folded(outputs[-1]).params.get("array")):  # as exporters write `for`
                loop = replace(loop, body=outputs[:-1], has_condition=False)
            return loop.apply(count, loops.fixed(operands, len(carried), len(scanned)))
    if spec.stack and not outputs:  # Only its first iteration can tell the stacked dtypes.
        outputs = body.lower([*carried, *map(_first_row, scanned), *captured], outer.oracle)
    weights = {
        name: operand
        for name, operand in zip(body.names[body.scanned.stop :], captured, strict=True)
        if loops.is_constant(operand) and not any(each.is_symbolic for each in in_dependency_order([operand]))
    }
    operands = [loops.UNUSED if name in weights else each for name, each in zip(body.names, operands, strict=True)]
    return make(body.rows(outputs), body=body.as_program(weights)).apply(count, operands)


def _folded(x: Value) -> Value:
    return ((loops.is_constant(x) and folded([x])) or [x])[0]


def _first_row(x: Value) -> Value:
    return prim.slice_axis(x, 0, 0) if x.shape[0] else prim.broadcast_to(constant(0, x.dtype), x.shape[1:])


class _Body:
    def __init__(self, spec: LoopSpec, outer: Surroundings, *, draws: bool) -> None:
        self._spec, self._outer, self._draws = spec, outer, draws
        self._results = [*spec.carry.values(), *spec.stack, *filter(None, [spec.condition])]
        limits = outer.limits
        if outer.program:
            limits = limits.model_copy(update={"max_nodes": max(limits.max_nodes, limits.max_program_nodes)})
        self._distinct = body_results(spec._asdict())
        with about("body", "attrs", "body"):
            body = outer.body or body_of(spec.body, self._distinct, limits)
        self.declared, self._graph, inline, self._plans, self._free_axes = body
        varying = [*spec.carry, *spec.scan]
        for name in (name for name in varying if name not in self.declared):
            raise InvalidGraph(
                f"the body has no input {quote(name)}{suggestion(name, map(str, self.declared))}", ("attrs",)
            )
        if len({*varying}) < len(varying) or len({*self.declared}) < len(self.declared):
            raise InvalidGraph("an input of the body is named twice", ("attrs",))
        carried = [*spec.carry, *[FIRST_DRAW] * draws]
        captured = [*(name for name in self.declared if name not in varying), *[SEED] * draws]
        self.names = [*carried, *spec.scan, *captured]
        """Its inputs, in the order in which a loop has them."""
        self.scanned = slice(len(carried), len(carried) + len(spec.scan))
        self._constants = dict(self._graph.constants) | {
            key: constant(each.values, each.dtype) for key, each in inline.items() if type(each) is Tensor
        }
        self._scalars = {key: each for key, each in inline.items() if key not in self._constants}

    def lower(self, inputs: Sequence[Value], oracle: Oracle) -> list[Value]:
        graph = self._graph._replace(constants=self._constants | dict(zip(self.names, inputs, strict=True)))
        outputs = self._outer.check(Call(graph._replace(program=self._outer.program), self._scalars), oracle)
        outputs, place = self._checked(inputs, outputs), len(self._spec.carry)
        if self._draws:
            outputs.insert(place, inputs[place] + PER_ITERATION)
        return outputs

    def rows(self, outputs: Sequence[Value]) -> list[tuple[DType, tuple[int, ...]]]:
        stacked = outputs[self.scanned.start :][: len(self._spec.stack)]
        return [(each.dtype, tuple(max(size, 0) for size in substituted(each.shape, hint))) for each in stacked]

    def as_program(self, weights: Mapping[Name, Value]) -> loops.Body:
        """Like any program, it is planned once for sizes that change, and runs in stages where they depend on data."""
        prepared = self._outer.program.weights if self._outer.program else Weights()
        state = ProgramState(prepared, self._plans, self._free_axes, None)
        constants: dict[Name, Value] = {**self._constants, **weights}
        # So a body that calls programs keeps its plans when the graph around it is planned again.
        captured = tuple((name, Preparation(each).owners, Preparation(each).key()) for name, each in weights.items())
        graph = self._graph._replace(key=(self._plans, captured), constants=constants, program=state)
        outer = self._outer

        def run(given: Mapping[str | int, Array]) -> list[Array]:
            inputs = {name: Tensor.of(given[position]) for position, name in enumerate(self.names)}
            varying = {name: tensor for name, tensor in inputs.items() if name not in weights}
            with outer.context:
                assert outer.devices.run
                outputs = [each.tensor for each in outer.devices.run(Call(graph, {**self._scalars, **varying}))]
                arrays = [each.values for each in self._checked([*inputs.values()], outputs)]
            if self._draws:
                arrays.insert(len(self._spec.carry), np.asarray(np.add(inputs[FIRST_DRAW].values, PER_ITERATION)))
            return arrays

        return run

    def _checked(self, inputs: Sequence[Value | Tensor], distinct: Sequence[Described]) -> list[Described]:
        if len(distinct) != len(self._distinct):
            raise InvalidGraph("each name in carry, stack and condition must stand for one tensor", ("attrs",))
        outputs = [distinct[self._distinct.index(name)] for name in self._results]
        for (name, result), before, after in zip(self._spec.carry.items(), inputs, outputs, strict=False):
            if before.dtype is not after.dtype or len(before.shape) != len(after.shape):
                raise (RankMismatch if before.dtype is after.dtype else DTypeMismatch)(
                    f"{quote(result)} is carried into {quote(name)}, so it needs that one's dtype and rank; "
                    f"got {after.dtype} {show(after.shape)} for {before.dtype} {show(before.shape)}"
                )
        last: Value | Tensor = outputs[-1]
        if self._spec.condition and (last.dtype is not DType.BOOL or {*last.shape} - {1, UNKNOWN}):
            raise ShapeMismatch(f"the condition needs to be a single bool, got {last.dtype} {show(last.shape)}")
        return outputs
