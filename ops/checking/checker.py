"""The checker: holds each node of a graph to its op's rules, and lowers it to primitives."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.checking import loops
from tensorops.ops.checking.operands import Application, apply
from tensorops.ops.checking.oracles import Oracle
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.graph import FIRST_DRAW, SEED, Body, Call, Graph, Inner, Name, Node, Output
from tensorops.ops.graphs.outputs import resolve_outputs
from tensorops.ops.graphs.program_ops import position_of
from tensorops.ops.ir.draws import Draw
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Value, as_sizes, constant, in_dependency_order, mark
from tensorops.ops.op import Argument, LoopSpec, Op, Operand, Role
from tensorops.ops.planning.folding import KNOWN, LARGEST_SHAPE
from tensorops.ops.planning.simplifier import folded
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidGraph, InvalidTensor, LimitExceeded, OutputMismatch
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, clip, listing, quote
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import (
    ANYWHERE,
    UNKNOWN,
    Input,
    Placement,
    Scalar,
    Shape,
    Tensor,
    require_addressable,
    show,
)
from tensorops.schemas.values import infer_dtype, scalar_to_array

_PRIMITIVES_PER_NODE = 32  # on average, at the limit of nodes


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


def check(
    call: Call,
    devices: Devices,
    limits: Limits,
    oracle: Oracle,
    before_node: Callable[[], None] = check_cancelled,
    after_node: Callable[[Sequence[Value]], None] | None = None,
) -> list[Result]:
    checker = _Checker(devices, limits, oracle, call.graph)
    checker.slots.update({name: {"output": _Slot(value)} for name, value in call.graph.constants.items()})
    for name, given in call.inputs.items():
        checker.add_input(name, given)
    for node in call.graph.nodes:
        before_node()
        with node.context:
            checker.add_node(node)
        if after_node:
            after_node([slot.value for slot in checker.slots[node.name].values() if isinstance(slot.value, Value)])
    for given in call.inputs.values():  # Those that no node used have not been looked at.
        devices.require(None if isinstance(given, Scalar) else given.placement.device)

    results = [checker.result(output) for output in resolve_outputs(call.graph, checker.result_names)]
    for result in results:
        result.verify(result.value.shape)
    return results


class _Checker:
    def __init__(self, devices: Devices, limits: Limits, oracle: Oracle, graph: Graph) -> None:
        self.devices, self.limits, self.oracle, self.program = devices, limits, oracle, graph.program
        self.most_primitives = _PRIMITIVES_PER_NODE * max(limits.max_nodes, 1000, len(graph.nodes))
        self.slots: dict[Name, dict[str, _Slot]] = {}
        self.skipped: set[Name] = set()
        self.optional: dict[Name, Sequence[str]] = {}
        self.conditions: dict[tuple[Name, str | None], bool] = {}
        self.contexts: dict[Name, about] = {}
        self.lowered: set[Value] = set()
        self.node_draw: int | None = None
        self.node_body: Body | None = None
        self.inlined: dict[Name, tuple[Inner, dict[str, _Slot]]] = {}
        # A model's layers repeat the same checks, and the same arithmetic on shapes.
        self.applications: dict[Hashable, Application] = {}
        self.foldings: dict[Hashable, list[Value]] = {}

    def add_input(self, name: Name, given: Input) -> None:
        if isinstance(given, Scalar):
            slot = _Slot(given)
        else:
            slot = _Slot(Value(Structural.INPUT, (), given.dtype, given.shape, {"name": name}), given.placement)
        self.slots[name] = {"output": slot}

    def add_node(self, node: Node) -> None:
        self.contexts[node.name], self.node_draw, self.node_body = node.context, node.draw, node.body
        if node.when and not self._holds(*node.when):
            self.slots[node.name] = {}
            self.skipped.add(node.name)
            return
        passed_on = self._gathered(node.name, node.inner) if node.inner else self._picked(node)
        if passed_on is not None:
            self.slots[node.name] = passed_on
            return
        op, edges = node.op, node.edges
        if self.skipped:
            edges = tuple(edge for edge in edges if not (edge.operand.optional and edge.source in self.skipped))
        slots = [self._argument_slot(edge.source, edge.result) for edge in edges]
        if (scalar := _fold(node, slots)) is not None:
            self.slots[node.name] = {"output": _Slot(scalar)}
            return
        key = _constants_key(node, slots) if edges is node.edges else None
        if (values := self.foldings.get(key)) is not None:
            placement = ANYWHERE
        else:
            values, placement = self._lower(op, [edge[:2] for edge in edges], slots, node.attrs)
            self._adopt(values, node, placement.gpu)
            if key and (constants := folded(values)):
                values = self.foldings[key] = constants
        names = op.results or [f"output_{index}" for index in range(len(values))]
        self.slots[node.name] = {name: _Slot(value, placement) for name, value in zip(names, values, strict=True)}
        self.optional[node.name] = op.optional_outputs

    def _gathered(self, name: Name, inner: Inner) -> dict[str, _Slot]:
        """An inlined program's outputs, as a direct call gives them."""
        slots = {}
        for output in resolve_outputs(inner.graph, lambda source: self.result_names(inner.names[source])):
            value, placement = self._settled(inner.names[output.source], output.result)
            stated = (output.spec and output.spec.shape) or ()
            if any(size is not None and own == UNKNOWN for size, own in zip(stated, value.shape, strict=False)):
                value = self.oracle.sized(value)
            Result(str(output.name), value, placement, output.spec, about("")).verify(value.shape)
            slots[str(output.name)] = _Slot(value, placement)
        self.inlined[name] = inner, slots
        return {"output": next(iter(slots.values()))} if len(slots) == 1 else slots

    def _picked(self, node: Node) -> dict[str, _Slot] | None:
        """Of several results, `[0]` is the first. Of one, it is that tensor's first row."""
        if node.op.name != "numpy.getitem" or node.edges[0].result or [*map(type, node.attrs["key"])] != [int]:
            return None
        slots, (position,) = [*self._usual_slots(node.edges[0].source).values()], node.attrs["key"]
        return {"output": slots[position]} if len(slots) > 1 and -len(slots) <= position < len(slots) else None

    def values_of(self, value: Value) -> Array:
        return self.oracle.values_of(value)

    def loop(self, spec: LoopSpec, count: Value | None, inputs: Sequence[Value]) -> Sequence[Value]:
        def check_body(call: Call, oracle: Oracle) -> list[Value]:
            return [result.value for result in check(call, self.devices, self.limits, oracle)]

        context = next(reversed(self.contexts.values()))
        outer = loops.Surroundings(
            check_body, self.oracle, self.devices, self.limits, self.program, context, self.node_body
        )
        return loops.lower(spec, count, inputs, outer, None if self.node_draw is None else self.draw())

    def draw(self) -> Draw:
        assert self.node_draw is not None, "the op must declare that it draws"
        if SEED not in self.slots:  # The call is only described.
            self.add_input(SEED, Tensor(DType.UINT64, ()))
        number = constant(self.node_draw, DType.UINT64)
        return Draw(self._hidden(SEED), number + self._hidden(FIRST_DRAW) if FIRST_DRAW in self.slots else number)

    def _hidden(self, name: Name) -> Value:
        return cast(Value, self._slot(name, None).value)

    def _lower(
        self, op: Op, operands: Sequence[tuple[str, Operand]], slots: Sequence[_Slot], attrs: Mapping[str, Any]
    ) -> tuple[list[Value], Placement]:
        forms = [repr(value) if isinstance(value, Scalar) else (value.dtype, value.shape, at) for value, at in slots]
        key = (op, *[name for name, _ in operands], *forms)
        if (application := self.applications.get(key)) is None:
            application = self.applications[key] = apply(op, [*map(_argument, operands, slots)], self.devices)
        placement = op.place(application.placement, **attrs) if op.place else application.placement
        self.devices.require(placement.device)
        lowered = op.lower(*[self] * op.takes_checker, *self._operands(application, slots), **attrs)
        return [lowered] if isinstance(lowered, Value) else list(lowered), placement

    def _holds(self, source: Name, result: str | None) -> bool:
        if source not in self.skipped and (source, result) not in self.conditions:
            given = self._argument_slot(source, result).value
            value = _as_value(given, infer_dtype([given.value])) if isinstance(given, Scalar) else given
            if value.dtype is not DType.BOOL or value.size != 1:
                raise InvalidGraph(f"when needs a single bool, got {value.dtype} {show(value.shape)}", ("when",))
            self.conditions[source, result] = bool(self.oracle.values_of(value).item())
        return self.conditions.get((source, result), False)

    def result_names(self, source: Name) -> list[str]:
        return ["output"] if source in self.skipped else list(self._usual_slots(source))

    def result(self, output: Output) -> Result:
        context = self.contexts.get(output.source, about(""))
        with context:
            return Result(str(output.name), *self._settled(output.source, output.result), output.spec, context)

    def _settled(self, source: Name, result: str | None) -> tuple[Value, Placement]:
        value, placement = self._slot(source, result)
        return _as_value(value, infer_dtype([value.value])) if isinstance(value, Scalar) else value, placement

    def _usual_slots(self, source: Name) -> dict[str, _Slot]:
        slots, optional = self.slots[source], self.optional.get(source)
        return {name: slot for name, slot in slots.items() if name not in optional} if optional else slots

    def _slot(self, source: Name, result: str | None) -> _Slot:
        slots = self.slots[source] if result else self._usual_slots(source)
        if result in slots or (result is None and len(slots) == 1):
            return slots[result or next(iter(slots))]
        if result and source in self.inlined:
            return self._inner_slot(*self.inlined[source], result)
        subject = quote(source) if isinstance(source, str) else "the call"
        if source in self.skipped:
            raise InvalidGraph(f"{subject} has no result, since it was skipped for its `when`")
        asked = "several results" if result is None else f"no result {quote(result)}"
        raise InvalidGraph(f"{subject} has {asked}; pick one by adding {listing((f'.{name}' for name in slots), 'or')}")

    def _inner_slot(self, inner: Inner, outputs: Mapping[str, _Slot], asked: str) -> _Slot:
        """An inlined program's output by its position, or any of its tensors by name."""
        name, slots = inner.resolve_alias(asked), [*outputs.values()]
        if name in outputs:
            return outputs[name]
        source, result = inner.graph.tensors[name][:2] if name in inner.graph.tensors else (name, None)
        if inner.names.get(source) in self.slots:
            return _Slot(*self._settled(inner.names[source], result))
        if (position := position_of(name.replace("output_", "#", 1))) is not None and position < len(slots):
            return slots[position]
        wanted = f"tensor {quote(asked)}" if position is None else f"output at position {position}"
        raise InvalidGraph(f"the program has no {wanted}; it gives {listing(map(quote, outputs))}")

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
            if isinstance(source, Value) and argument.operand.role is not Role.CONSTANT:
                given[argument.operand.name].append(source.to(dtype))
                continue
            with about(argument.name):
                if isinstance(source, Scalar) and op.bools_are_numbers and isinstance(source.value, bool):
                    source = Scalar(int(source.value))
                value = _as_value(source, dtype) if isinstance(source, Scalar) else source.to(dtype)
                if argument.operand.takes_symbolic_sizes and (sizes := _sizes_in(self.oracle.as_sizes(value))):
                    given[argument.operand.name].append(as_sizes(sizes))
                else:
                    is_constant = argument.operand.role is Role.CONSTANT
                    given[argument.operand.name].append(self.oracle.values_of(value) if is_constant else value)
        return [operand for operands in given.values() for operand in operands or [None]]

    def _adopt(self, values: Sequence[Value], node: Node, gpu: str | None) -> None:
        """Mark and bound what a lowering made, and have its value checks name the node."""
        mark(made := in_dependency_order(values, self.lowered), gpu, node.title)
        for value in made:
            self.lowered.add(value)
            require_addressable(value.shape)
            if value.primitive is Structural.GUARD:
                value.params["error"] = node.context.applied_to(value.params["error"])
        for value in values:
            self.limits.enforce("max_rank", value.rank, "the result would have {} axes")
        if len(self.lowered) > self.most_primitives:
            raise LimitExceeded("the graph comes to more steps than TENSOROPS_MAX_NODES allows; split it up")


def _argument(operand: tuple[str, Operand], slot: _Slot) -> Argument:
    if isinstance(slot.value, Scalar):
        return Argument(*operand, infer_dtype([slot.value.value]), (), slot.placement, slot.value.value)
    return Argument(*operand, slot.value.dtype, slot.value.shape, slot.placement)


def _constants_key(node: Node, slots: Sequence[_Slot]) -> Hashable:
    """All that decides a node's results, if its operands are constants no larger than a shape."""
    contents = []
    for value, _ in slots:
        if isinstance(value, Scalar) or value.primitive not in KNOWN or value.size > LARGEST_SHAPE:
            return None
        contents.append((value.dtype, value.shape, value.params.get("sizes") or value.params["array"].tobytes()))
    if node.op.place or not contents or any(placement != ANYWHERE for _, placement in slots):
        return None
    return node.op, repr(node.attrs), *[edge.argument for edge in node.edges], *contents


def _sizes_in(value: Value) -> Value | None:
    """The symbolic sizes that a value is, or that it holds exactly as floats."""
    is_cast = value.primitive is Elementwise.CAST and value.dtype in (DType.FLOAT32, DType.FLOAT64)
    sizes = value.operands[0] if is_cast else value
    if sizes.primitive is not Structural.SIZES or sizes.dtype not in (DType.INT64, DType.INT32):
        return None
    return None if is_cast and any(abs(size) > 2**24 for size in sizes.params["sizes"]) else sizes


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
