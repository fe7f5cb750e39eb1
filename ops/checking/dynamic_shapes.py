"""Three ways to answer the checker when a shape depends on data: ahead of running, by a guess, or by running."""

from collections.abc import Mapping

from tensorops.ops.backends import Backend
from tensorops.ops.graphs.graph import Name
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.planning.plan import Plan, make_plan
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN

_TRIVIAL_WORK = 2**14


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
            return self._input(value)
        plan = make_plan([value], self.limits)
        for leaf in plan.leaves:
            if leaf.primitive is Structural.INPUT:
                self._input(leaf)
        return self._run(plan)

    def sized(self, value: Value) -> Value:
        raise NotWithoutRunning

    def _input(self, leaf: Value) -> Array:
        if "name" not in leaf.params:
            raise NotWithoutRunning
        if leaf.params["name"] not in self.arrays:
            raise NeedsData("its values decide the result's shape, so even a dry run needs its data")
        self.inputs_read[leaf.params["name"]] = None
        return self.arrays[leaf.params["name"]]

    def _run(self, plan: Plan) -> Array:
        if plan.work > _TRIVIAL_WORK:
            raise NotWithoutRunning
        return self.backend.compile(plan)(self.arrays)[0]


class Guessing(Ahead):
    """Supposes one size for every axis that depends on data."""

    def __init__(self, arrays: Mapping[Name, Array], backend: Backend, limits: Limits, guess: int) -> None:
        super().__init__(arrays, backend, limits)
        self.guess = guess

    def sized(self, value: Value) -> Value:
        shape = tuple(self.guess if size == UNKNOWN else size for size in value.shape)
        return Value(Structural.INPUT, (), value.dtype, shape)


class Running(Ahead):
    """Computes whatever is asked, there and then."""

    def __init__(self, arrays: Mapping[Name, Array], backend: Backend, limits: Limits) -> None:
        super().__init__(arrays, backend, limits)
        self.held_bytes = 0
        self.computed: dict[Value, Value] = {}

    def sized(self, value: Value) -> Value:
        if value not in self.computed:
            self.computed[value] = constant(self.values_of(value), value.dtype)
        return self.computed[value]

    def _run(self, plan: Plan) -> Array:
        (array,) = self.backend.compile(plan)(self.arrays)
        self.held_bytes += array.nbytes
        self.limits.enforce("max_result_bytes", self.held_bytes, "intermediates would take {} bytes")
        return array
