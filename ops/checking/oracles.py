"""The ways to answer the checker when a shape or a branch depends on data."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tensorops.ops.backends import Backend
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.ir.loops import loop_of
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.symbolic import Symbols
from tensorops.ops.ir.value import Value, constant, in_dependency_order, instantiate
from tensorops.ops.planning.folding import LARGEST_SHAPE
from tensorops.ops.planning.plan import Plan, make_plan
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN, Tensor

_TRIVIAL_WORK = 2**14


class Oracle(Protocol):
    """Answers the two questions that descriptions cannot."""

    def values_of(self, value: Value) -> Array:
        """The contents of an operand that decides a shape."""

    def sized(self, value: Value) -> Value:
        """A stand-in of known shape for a value whose size depends on data."""


class NotWithoutRunning(Exception):
    """The rest of the graph can be checked only after a part of it has run."""


class Unanswered(NotWithoutRunning):
    def __init__(self, question: int, wanted: Sequence[Value]) -> None:
        """The first of the `wanted` values is the answer. The others would be costly to compute again."""
        self.question, self.wanted = question, wanted


class NeedsData(InvalidTensor):
    """A dry run cannot tell a shape from the descriptions that it has."""


class StaticOracle:
    """Reads inputs, and does trivial arithmetic such as assembling a shape, but runs nothing more."""

    def __init__(self, arrays: Mapping[Name, Array], backend: Backend, limits: Limits) -> None:
        self.arrays, self.backend, self.limits = arrays, backend, limits
        self.inputs_read: dict[Name, None] = {}

    def values_of(self, value: Value) -> Array:
        if value.primitive is Structural.CONSTANT:
            return value.params["array"]  # type: ignore[no-any-return]
        if value.primitive is Structural.INPUT:
            return self._input(value).copy()  # A lowering may put it into a plan, which outlives the call.
        return self._computed(value)

    def remaining(self, values: Sequence[Value]) -> Sequence[Value]:
        """The same values, in terms of what has been computed already."""
        return values

    def sized(self, value: Value) -> Value:
        raise NotWithoutRunning

    def _input(self, leaf: Value) -> Array:
        if "name" not in leaf.params:
            raise NotWithoutRunning
        if leaf.params["name"] not in self.arrays:
            raise NeedsData("its values decide the result's shape, so even a dry run needs its data")
        self.inputs_read[leaf.params["name"]] = None
        return self.arrays[leaf.params["name"]]

    def _computed(self, value: Value) -> Array:
        plan = self._plan([value])
        if plan.work > _TRIVIAL_WORK:
            raise NotWithoutRunning
        return self.backend.compile(plan)(self.arrays)[0]

    def _plan(self, values: Sequence[Value]) -> Plan:
        plan = make_plan(self.remaining(values), self.limits)
        for leaf in plan.leaves:
            if leaf.primitive is Structural.INPUT:
                self._input(leaf)
        return plan


class GuessingOracle(StaticOracle):
    """Supposes one size for every axis that depends on data."""

    def __init__(self, arrays: Mapping[Name, Array], backend: Backend, limits: Limits, guess: int) -> None:
        super().__init__(arrays, backend, limits)
        self.guess = guess

    def sized(self, value: Value) -> Value:
        _require_guessable(value)
        shape = tuple(self.guess if size == UNKNOWN else size for size in value.shape)
        return Value(Structural.INPUT, (), value.dtype, shape)


class SupposingOracle(StaticOracle):
    """Supposes a symbol of its own for each unknown size, with these hints in turn."""

    def __init__(self, arrays: Mapping[Name, Array], backend: Backend, limits: Limits, hints: Sequence[int]) -> None:
        super().__init__(arrays, backend, limits)
        self.symbols, self.nodes_begun = Symbols(hints, (), least=1), 0
        self._unused, self._sized = iter(range(len(hints))), dict[Value, Value]()

    def begin_node(self) -> None:
        """The symbols' comparisons are then the latest node's alone."""
        check_cancelled()
        self.symbols.comparisons.clear()
        self.nodes_begun += 1

    def values_of(self, value: Value) -> Array:
        return super().values_of(instantiate([value], int)[value])

    def sized(self, value: Value) -> Value:
        if value not in self._sized:
            _require_guessable(value)
            shape = tuple(self._suppose() if size == UNKNOWN else size for size in value.shape)
            self._sized[value] = Value(Structural.INPUT, (), value.dtype, shape)
        return self._sized[value]

    def _suppose(self) -> int:
        if (number := next(self._unused, None)) is None:
            raise NotWithoutRunning
        return self.symbols.variable(number)


class RunningOracle(StaticOracle):
    """Computes whatever is asked, there and then. It keeps what was costly on the way, for later nodes."""

    def __init__(self, arrays: Mapping[Name, Array], backend: Backend, limits: Limits) -> None:
        super().__init__(arrays, backend, limits)
        self.held_bytes = 0
        self.computed: dict[Value, Value] = {}

    def sized(self, value: Value) -> Value:
        if value not in self.computed:
            self.values_of(value)
        return self.computed[value]

    def remaining(self, values: Sequence[Value]) -> Sequence[Value]:
        rebuilt = {value: known for value, known in self.computed.items() if UNKNOWN not in value.shape}
        for value in in_dependency_order(values, rebuilt):
            rebuilt[value] = value.of(tuple(rebuilt[operand] for operand in value.operands))
        return [self.computed.get(value) or rebuilt[value] for value in values]

    def _computed(self, value: Value) -> Array:
        if value not in self.computed:
            wanted = list(dict.fromkeys([value, *self._costly(value)]))
            for each, array in zip(wanted, self.backend.compile(self._plan(wanted))(self.arrays), strict=True):
                self.computed[each] = constant(array, each.dtype)
                self.held_bytes += array.nbytes
            self.limits.enforce("max_result_bytes", self.held_bytes, "intermediates would take {} bytes")
        return self.computed[value].params["array"]  # type: ignore[no-any-return]

    def _costly(self, value: Value) -> list[Value]:
        """Of what it needs, what should not be computed again: the results of loops, and the last products."""
        needed = in_dependency_order([value], self.computed)
        looped = [result for loop in dict.fromkeys(map(loop_of, needed)) if loop for result in loop.results]
        products = [each for each in needed if each.primitive is Structural.MATMUL]
        earlier = set(in_dependency_order([each for product in products for each in product.operands], self.computed))
        last = [product for product in products if product not in earlier]
        has_room = 4 * sum(product.nbytes for product in last) <= self.limits.max_result_bytes - self.held_bytes
        return looped + last * has_room


class StagingOracle(RunningOracle):
    """Takes its answers from the inputs that earlier stages of the call have given, and stops where it has none.

    The call's sizes may be symbolic. Unless it `may_run`, it computes only what is no larger than a shape.
    """

    def __init__(self, call: Call, backend: Backend, limits: Limits, *, may_run: bool) -> None:
        super().__init__(call.arrays, backend, limits)
        self._inputs, self._may_run, self._questions = call.inputs, may_run, 0

    def sized(self, value: Value) -> Value:
        if value not in self.computed:
            self._ask(value)
        return self.computed[value]

    def values_of(self, value: Value) -> Array:
        if value.operands and value not in self.computed and not _is_like_a_shape(value):
            self._ask(value)
        (known,) = self.remaining([self.computed.get(value, value)])
        return StaticOracle.values_of(self, instantiate([known], int)[known])

    def _ask(self, value: Value) -> None:
        question, wanted = self._questions, list(dict.fromkeys([value, *self._costly(value)]))
        self._questions += 1
        if answer_name(question, 0) not in self._inputs:
            if not self._may_run:
                raise Unanswered(question, wanted)
            self._computed(value)
        for number, each in enumerate(wanted):
            if isinstance(given := self._inputs.get(name := answer_name(question, number)), Tensor):
                shape = tuple(
                    new if size == UNKNOWN else size for size, new in zip(each.shape, given.shape, strict=True)
                )
                self.computed[each] = Value(Structural.INPUT, (), each.dtype, shape, {"name": name})


def _require_guessable(value: Value) -> None:
    """Every size is unknown after a loop whose shapes change, so no guess would be right."""
    if (loop := loop_of(value)) and callable(loop.body):
        raise NotWithoutRunning


def answer_name(question: int, number: int) -> Name:
    """No input of a graph has so large a number."""
    return (question + 1) * 2**40 + number


def _is_like_a_shape(value: Value) -> bool:
    """Whether it comes from a few numbers, which then decide the plan. A condition has far fewer values than they."""
    values = in_dependency_order([value])
    inputs = [each for each in values if each.primitive is Structural.INPUT]
    if value.dtype is DType.BOOL and any(each.dtype is not DType.BOOL for each in inputs):
        return False
    unforeseen = (Structural.LOOP, Elementwise.THREEFRY)  # A seed must not decide the plan.
    is_known = all(UNKNOWN not in each.shape and each.primitive not in unforeseen for each in values)
    return (
        is_known
        and all(each.size <= LARGEST_SHAPE for each in inputs)
        and all(each.size <= _TRIVIAL_WORK for each in values)
    )
