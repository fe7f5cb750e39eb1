"""The ways to answer the checker when a shape or a branch depends on data."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np

from tensorops.ops.backends import Backend
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.ir.loops import loop_of
from tensorops.ops.ir.primitives import TRAITS, Category, Elementwise, Structural
from tensorops.ops.ir.symbolic import Symbols
from tensorops.ops.ir.value import Value, constant, from_sizes, in_dependency_order, instantiate
from tensorops.ops.planning.folding import LARGEST_SHAPE
from tensorops.ops.planning.plan import Plan, make_plan
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN, Tensor

_TRIVIAL_WORK = 2**14

FIRST_ANSWER = 2**40
"""What earlier stages gave has names from here on. No input of a graph has so large a number."""
_SIZES = FIRST_ANSWER - 1  # the number of an answer that holds sizes
_SLOW = (Category.CONTRACTION, Category.OPAQUE)


class Oracle(Protocol):
    """Answers the questions that descriptions cannot."""

    def values_of(self, value: Value) -> Array:
        """The contents of an operand that decides a shape."""

    def sized(self, value: Value) -> Value:
        """A stand-in of known shape for a value whose size depends on data."""

    def as_sizes(self, value: Value) -> Value:
        """For an operand that may hold symbolic sizes: those, if the plan can take it so, and else itself."""


class NotWithoutRunning(Exception):
    """The rest of the graph can be checked only after a part of it has run."""


class Unanswered(NotWithoutRunning):
    def __init__(self, question: int, wanted: Mapping[int, Value]) -> None:
        """`wanted` has the answer, and then what would be costly to compute again, by their names as inputs."""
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

    def as_sizes(self, value: Value) -> Value:
        return value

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
        self.kept: dict[Value, Value] = {}
        """Nodes' results that an earlier stage has given. They spare work, but answer no question."""

    def sized(self, value: Value) -> Value:
        if value not in self.computed:
            self.values_of(value)
        return self.computed[value]

    def remaining(self, values: Sequence[Value]) -> Sequence[Value]:
        rebuilt = self.kept | {value: known for value, known in self.computed.items() if UNKNOWN not in value.shape}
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
        return looped + last * self._has_room(last)

    def _has_room(self, values: Collection[Value]) -> bool:
        return 4 * sum(value.nbytes for value in values) <= self.limits.max_result_bytes - self.held_bytes


class StagingOracle(RunningOracle):
    """Takes its answers from the inputs that earlier stages of the call have given, and stops where it has none.

    The call's sizes may be symbolic. Unless it `may_run`, it computes only what is no larger than a shape.
    """

    def __init__(self, call: Call, backend: Backend, limits: Limits, *, may_run: bool) -> None:
        super().__init__(call.arrays, backend, limits)
        self._inputs, self._may_run, self._questions = call.inputs, may_run, 0
        self._graph, self._searches = call.graph, dict[Hashable, Value]()
        self._by_node: list[dict[int, Value]] = []

    def end_node(self, results: Sequence[Value]) -> None:
        """A result is named by its place in the graph, which is the same however a stage is planned."""
        named = dict(enumerate(results, answer_name(0, 2**32 + 2**12 * len(self._by_node))))
        self._by_node.append(named)
        for name in filter(self._inputs.__contains__, named):
            value = named[name]
            self.kept[value] = Value(Structural.INPUT, (), value.dtype, value.shape, {"name": name})

    def sized(self, value: Value) -> Value:
        if value not in self.computed:
            is_search = value.primitive is Structural.NONZERO  # Exporters write one for each use of a mask.
            first = self._searches.setdefault((value.operands, *value.params.values()), value) if is_search else value
            if first is value:
                self._ask(value)
            else:
                self.computed[value] = self.computed[first]
                self._questions += 1  # Another stage, whose sizes are symbols, may not see that the two are one.
        return self.computed[value]

    def as_sizes(self, value: Value) -> Value:
        """So a length that the data decides, as a voice's durations do, is one more symbol."""
        if value.dtype is DType.INT64 and self._must_ask(value) and value.size <= LARGEST_SHAPE:
            self._ask(value, _SIZES)
        return self.computed.get(value, value)

    def values_of(self, value: Value) -> Array:
        if self._must_ask(value):
            self._ask(value)
        (known,) = self.remaining([self.computed.get(value, value)])
        return StaticOracle.values_of(self, instantiate([known], int)[known])

    def _must_ask(self, value: Value) -> bool:
        return bool(value.operands) and value not in self.computed and not _is_like_a_shape(value)

    def _ask(self, value: Value, number: int = 0) -> None:
        question, others = self._questions, [each for each in self._costly(value) if each is not value]
        wanted = {answer_name(question, n): each for n, each in [(number, value), *enumerate(others, 1)]}
        self._questions += 1
        if answer_name(question, number) not in self._inputs:
            if not self._may_run:
                raise Unanswered(question, wanted | self._needed_later(value, {*wanted.values()}))
            self._computed(value)
        for name, each in wanted.items():
            if isinstance(given := self._inputs.get(name), Tensor):
                self.computed[each] = _standing_for(each, name, given)

    def _needed_later(self, value: Value, wanted: set[Value]) -> dict[int, Value]:
        """Of the nodes' results on the way to it, the slow ones that later nodes would have to compute again."""
        at_hand, slow = {*self.computed, *self.kept}, set[Value]()
        for each in in_dependency_order([value], at_hand):
            is_slow = TRAITS[each.primitive].category in _SLOW and each.primitive is not Structural.GUARD
            if each not in wanted and (is_slow or not slow.isdisjoint(each.operands)):
                slow.add(each)
        results = (pair for named in self._by_node for pair in named.items())
        names = {each: name for name, each in results if each in slow and UNKNOWN not in each.shape}
        nodes, done = self._graph.nodes, len(self._by_node)
        read = {edge.source for node in nodes[done:] for edge in node.edges}
        read |= {output.source for output in self._graph.outputs}
        live = [each for at in range(done) if nodes[at].name in read for each in self._by_node[at].values()]
        between = in_dependency_order(live, {*at_hand, *wanted, *names})
        reached = (*live, *(operand for each in between for operand in each.operands))
        needed = {names[each]: each for each in reached if each in names}
        return needed if self._has_room([*needed.values(), *wanted]) else {}


def as_input(name: int, array: Array) -> Tensor:
    """What a stage gave. Sizes become the shape of a tensor without data, so that they are symbols like any other."""
    return Tensor(DType.BOOL, tuple(array.ravel().tolist())) if name % FIRST_ANSWER == _SIZES else Tensor.of(array)


def _standing_for(value: Value, name: int, given: Tensor) -> Value:
    if name % FIRST_ANSWER == _SIZES:
        return from_sizes(np.array(given.shape, object).reshape(value.shape))
    shape = tuple(new if size == UNKNOWN else size for size, new in zip(value.shape, given.shape, strict=True))
    return Value(Structural.INPUT, (), value.dtype, shape, {"name": name})


def _require_guessable(value: Value) -> None:
    """Every size is unknown after a loop whose shapes change, so no guess would be right."""
    if (loop := loop_of(value)) and callable(loop.body):
        raise NotWithoutRunning


def answer_name(question: int, number: int) -> int:
    return (question + 1) * FIRST_ANSWER + number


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
