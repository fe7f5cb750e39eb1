"""Three ways to answer the checker when a shape depends on data: ahead of running, by a guess, or by running."""

from collections.abc import Mapping, Sequence

from tensorops.ops.backends import Backend
from tensorops.ops.graphs.graph import Name
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, constant, in_dependency_order
from tensorops.ops.planning.plan import Plan, make_plan
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN

_TRIVIAL_WORK = 2**14
_PRODUCTS = (Structural.MATMUL, Structural.CORRELATE)


class NotWithoutRunning(Exception):
    """The rest of the graph can be checked only after a part of it has run."""


class NeedsData(InvalidTensor):
    """A dry run cannot tell a shape from the descriptions that it has."""


class Ahead:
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


class Guessing(Ahead):
    """Supposes one size for every axis that depends on data."""

    def __init__(self, arrays: Mapping[Name, Array], backend: Backend, limits: Limits, guess: int) -> None:
        super().__init__(arrays, backend, limits)
        self.guess = guess

    def sized(self, value: Value) -> Value:
        shape = tuple(self.guess if size == UNKNOWN else size for size in value.shape)
        return Value(Structural.INPUT, (), value.dtype, shape)


class Running(Ahead):
    """Computes whatever is asked, there and then. It keeps the last products on the way, for later nodes."""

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
        return [rebuilt[value] for value in values]

    def _computed(self, value: Value) -> Array:
        if value not in self.computed:
            wanted = list(dict.fromkeys([value, *self._last_products(value)]))
            for each, array in zip(wanted, self.backend.compile(self._plan(wanted))(self.arrays), strict=True):
                self.computed[each] = constant(array, each.dtype)
                self.held_bytes += array.nbytes
            self.limits.enforce("max_result_bytes", self.held_bytes, "intermediates would take {} bytes")
        return self.computed[value].params["array"]  # type: ignore[no-any-return]

    def _last_products(self, value: Value) -> list[Value]:
        products = [each for each in in_dependency_order([value], self.computed) if each.primitive in _PRODUCTS]
        earlier = set(in_dependency_order([each for product in products for each in product.operands], self.computed))
        last = [product for product in products if product not in earlier]
        return (
            last
            if 4 * sum(product.nbytes for product in last) <= self.limits.max_result_bytes - self.held_bytes
            else []
        )
