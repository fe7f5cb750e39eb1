"""The checker: holds each node of a graph to its op's rules, and lowers it to primitives."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.checking.operands import Application, apply
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.graph import Call, Name, Node, Output
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, constant, in_dependency_order, place
from tensorops.ops.op import Argument, Role
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidGraph, InvalidTensor, LimitExceeded, OutputMismatch
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, clip, listing, quote
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import ANYWHERE, UNKNOWN, Input, Placement, Scalar, Shape, require_addressable, show
from tensorops.schemas.values import infer_dtype, scalar_to_array

_PRIMITIVES_PER_NODE = 32  # on average, at the limit of nodes


class Oracle(Protocol):
    """Answers the two questions that descriptions cannot."""

    def values_of(self, value: Value) -> Array:
        """The contents of an operand that decides a shape."""

    def sized(self, value: Value) -> Value:
        """A stand-in of known shape for a value whose size depends on data."""


class Result(NamedTuple):
    name: str
    value: Value
    placement: Placement
    spec: OutputSpec | None
    context: about

    def verify(self, shape: Shape) -> None:
        """Hold the result, of this shape, to what the caller declared."""
        if self.spec is None:
            return
        with self.context:
            if self.spec.dtype not in (None, self.value.dtype):
                raise OutputMismatch(
                    f"{clip(self.name)} is declared as {self.spec.dtype}, but is {self.value.dtype}; correct outputs"
                )
            declared = shape if self.spec.shape is None else tuple(UNKNOWN if n is None else n for n in self.spec.shape)
            if len(declared) != len(shape) or any(
                UNKNOWN not in pair and pair[0] != pair[1] for pair in zip(declared, shape, strict=True)
            ):
                raise OutputMismatch(
                    f"{clip(self.name)} is declared with shape {show(declared)}, but has {show(shape)}; correct outputs"
                )


class _Slot(NamedTuple):
    value: Value | Scalar
    placement: Placement = ANYWHERE


def check(call: Call, devices: Devices, limits: Limits, oracle: Oracle) -> list[Result]:
    checker = _Checker(devices, limits, oracle)
    for name, given in call.inputs.items():
        checker.add_input(name, given)
    for node in call.graph.nodes:
        checkpoint()
        with node.context:
            checker.add_node(node)
    for given in call.inputs.values():  # Those that no node used have not been looked at.
        devices.require(None if isinstance(given, Scalar) else given.placement.device)

    results = [result for output in call.graph.outputs for result in checker.results(output)]
    results = _declared_by_position(results, call.graph.by_position)
    names = [result.name for result in results]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InvalidGraph(f"the output {quote(repeated)} is asked for twice", ("outputs",))
    for result in results:
        result.verify(result.value.shape)
    return results


class _Checker:
    def __init__(self, devices: Devices, limits: Limits, oracle: Oracle) -> None:
        self.devices, self.limits, self.oracle = devices, limits, oracle
        self.slots: dict[Name, dict[str, _Slot]] = {}
        self.contexts: dict[Name, about] = {}
        self.lowered: set[Value] = set()

    def add_input(self, name: Name, given: Input) -> None:
        if isinstance(given, Scalar):
            slot = _Slot(given)
        else:
            slot = _Slot(Value(Structural.INPUT, (), given.dtype, given.shape, {"name": name}), given.placement)
        self.slots[name] = {"output": slot}

    def add_node(self, node: Node) -> None:
        op = node.op
        slots = [self._argument_slot(edge.source, edge.result) for edge in node.edges]
        self.contexts[node.name] = node.context
        if (scalar := _fold(node, slots)) is not None:
            self.slots[node.name] = {"output": _Slot(scalar)}
            return
        arguments = [
            Argument(edge.argument, edge.operand, infer_dtype([value.value]), (), placement, value.value)
            if isinstance(value, Scalar)
            else Argument(edge.argument, edge.operand, value.dtype, value.shape, placement)
            for edge, (value, placement) in zip(node.edges, slots, strict=True)
        ]
        application = apply(op, arguments, self.devices)
        placement = op.place(application.placement, **node.attrs) if op.place else application.placement
        self.devices.require(placement.device)

        lowered = op.lower(*self._operands(application, slots), **node.attrs)
        values = [lowered] if isinstance(lowered, Value) else list(lowered)
        place(values, placement.gpu, self.lowered)
        self._adopt(values, node.context)
        names = op.outputs or [f"output_{index}" for index in range(len(values))]
        self.slots[node.name] = {name: _Slot(value, placement) for name, value in zip(names, values, strict=True)}

    def results(self, output: Output) -> Iterator[Result]:
        slots = self.slots[output.source]
        context = self.contexts.get(output.source, about(""))
        if output.result is not None or list(slots) == ["output"]:
            with context:
                picked = {output.name or "output": self._slot(output.source, output.result)}
        else:
            picked = {f"{output.name}.{name}" if output.name else name: slot for name, slot in slots.items()}
        for name, (value, placement) in picked.items():
            with context:
                settled = _as_value(value, infer_dtype([value.value])) if isinstance(value, Scalar) else value
            yield Result(name, settled, placement, output.spec, context)

    def _slot(self, source: Name, result: str | None) -> _Slot:
        slots = self.slots[source]
        if result in slots or (result is None and len(slots) == 1):
            return slots[result or next(iter(slots))]
        subject = quote(source) if isinstance(source, str) else "the call"
        asked = "several results" if result is None else f"no result {quote(result)}"
        raise InvalidGraph(f"{subject} has {asked}; pick one by adding {listing((f'.{name}' for name in slots), 'or')}")

    def _argument_slot(self, source: Name, result: str | None) -> _Slot:
        slot = self._slot(source, result)
        if isinstance(slot.value, Value) and UNKNOWN in slot.value.shape:
            return slot._replace(value=self.oracle.sized(slot.value))
        return slot

    def _operands(self, application: Application, slots: Sequence[_Slot]) -> list[Any]:
        """What the lowering is called with: values cast as the rule says, arrays for constants, `None` for gaps."""
        op = application.op
        given: dict[str, list[Any]] = {name: [] for name in op.by_name}
        for argument, dtype, (source, _) in zip(application.arguments, application.dtypes, slots, strict=True):
            with about(argument.name):
                if isinstance(source, Scalar) and op.bools_are_numbers and isinstance(source.value, bool):
                    source = Scalar(int(source.value))
                value = _as_value(source, dtype) if isinstance(source, Scalar) else source.to(dtype)
                is_constant = argument.operand.role is Role.CONSTANT
                given[argument.operand.name].append(self.oracle.values_of(value) if is_constant else value)
        return [operand for operands in given.values() for operand in operands or [None]]

    def _adopt(self, values: Sequence[Value], context: about) -> None:
        """Bound what a lowering made, and have its value checks name the node."""
        for value in in_dependency_order(values, self.lowered):
            self.lowered.add(value)
            require_addressable(value.shape)
            if value.primitive is Structural.GUARD:
                value.params["error"] = context.applied_to(value.params["error"])
        for value in values:
            self.limits.enforce("max_rank", value.rank, "the result would have {} axes")
        if len(self.lowered) > _PRIMITIVES_PER_NODE * max(self.limits.max_nodes, 1000):
            raise LimitExceeded("the graph comes to more steps than TENSOROPS_MAX_NODES allows; split it up")


def _as_value(scalar: Scalar, dtype: DType) -> Value:
    return constant(scalar_to_array(scalar.value, dtype), dtype)


def _fold(node: Node, slots: Sequence[_Slot]) -> Scalar | None:
    numbers = [slot.value.value for slot in slots if isinstance(slot.value, Scalar)]
    if node.on_scalars is None or len(numbers) < len(slots):
        return None
    try:
        number = node.on_scalars(*numbers)
        float(number)  # An integer past every dtype's range must not go on growing.
    except (ArithmeticError, TypeError, ValueError) as error:
        if isinstance(error, OverflowError) and float not in map(type, numbers):
            raise InvalidTensor("the result is an integer too large for any dtype") from None
        return None  # The op then gives NumPy's answer, such as an infinity, or its own error.
    return Scalar(number)


def _declared_by_position(results: list[Result], specs: Sequence[OutputSpec]) -> list[Result]:
    if len(specs) > len(results):
        error = OutputMismatch(f"outputs has {len(specs)} entries, but there are {len(results)}", ("outputs",))
        raise results[0].context.applied_to(error) if results else error
    names = [result.name for result in results]
    for position, spec in enumerate(specs):
        if spec.name in names and spec.name != names[position]:
            error = OutputMismatch(f"outputs go by position, in the order {listing(names)}", ("outputs", position))
            raise results[position].context.applied_to(error)
        results[position] = results[position]._replace(name=spec.name or names[position], spec=spec)
    return results
