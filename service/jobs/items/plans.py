"""Decides how an item runs: in one piece, or streamed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from tensorops.ops.checking.checker import Result, check
from tensorops.ops.checking.oracles import NeedsData, NotWithoutRunning, StaticOracle
from tensorops.ops.engine import Engine, Prepared
from tensorops.ops.graphs.graph import Call
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import LimitExceeded
from tensorops.schemas.limits import MIB
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import Tensor
from tensorops.service.jobs.files.library_arrays import as_one_block_if_over
from tensorops.service.jobs.files.sources import InMemory, Source, is_one_block
from tensorops.service.jobs.streaming.division import CannotStream, divide, with_sums_by_axis
from tensorops.service.jobs.streaming.stages import Stage
from tensorops.service.settings import Settings


class StreamedPlan(NamedTuple):
    results: Sequence[Result]
    inputs: Mapping[Value, Source]
    stages: Sequence[Stage]
    values: Sequence[Value]
    """What stands for each result in the stages."""


class Deferred(Exception):
    """A shape depends on a large input, as the length of a `bincount` does, so the worker plans the item."""


ItemPlan: TypeAlias = StreamedPlan | Prepared | Deferred | None
"""`None` is in one piece, with shapes that depend on data."""
Compute: TypeAlias = Callable[[StreamedPlan], Array]


class Planner:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._settings, self._engine = settings, engine
        self._not_worth_streaming = min(settings.job_memory_bytes // 64, 16 * MIB, engine.limits.max_result_bytes // 64)

    def plan(
        self, call: Call, sources: Mapping[int, Source], specs: Sequence[OutputSpec], compute: Compute | None
    ) -> ItemPlan:
        """Stream what is large and can. Anything else must fit in memory."""
        engine = self._engine
        tensors = [given for given in call.inputs.values() if isinstance(given, Tensor) and given.array is None]
        unread = sum(given.nbytes for given in tensors)
        if not unread and all(spec.uri is None for spec in specs):
            return engine.prepare(call)
        # What is decoded in one piece gains nothing by streaming, unless what is made from it needs the room.
        undivided = sum(given.nbytes for given in tensors if is_one_block(sources[id(given.origin)]))
        if unread - undivided <= self._not_worth_streaming:
            room = self._settings.job_memory_bytes // 2 - unread if undivided else 4 * self._not_worth_streaming
            with suppress(LimitExceeded, NeedsData):
                if (prepared := engine.prepare(call)) and prepared.plan.most_bytes <= room:
                    return prepared
        try:
            return self._streamed(call, sources, compute) or self._in_one_piece(call)
        except Deferred:
            return Deferred()
        except CannotStream as error:
            refusal = f"the item cannot stream, because {error.detail}"
        try:
            prepared = self._in_one_piece(call)
        except LimitExceeded as error:
            raise LimitExceeded(f"{refusal}; and in one piece, {error.detail.partition(';')[0]}") from None
        needed = unread + (prepared.plan.most_bytes if prepared else 0)
        self._settings.enforce("job_memory_bytes", needed, f"{refusal}; and in one piece it takes {{}} bytes")
        return prepared

    def _in_one_piece(self, call: Call) -> Prepared | None:
        try:
            return self._engine.prepare(call)
        except NeedsData:
            return None

    def _streamed(self, call: Call, sources: Mapping[int, Source], compute: Compute | None) -> StreamedPlan | None:
        """Returns `None` if the item is too small to be worth streaming."""
        call = call.with_weights_as_inputs()  # Tiles read them a box at a time.
        oracle = _Streaming(call, sources, self._engine, self._settings.job_memory_bytes, compute)
        try:
            results = check(call, self._engine.devices, self._engine.limits, oracle)
        except NotWithoutRunning:
            raise CannotStream("a later step's shape depends on data") from None
        values = [result.value for result in results]
        if max((value.nbytes for value in in_dependency_order(values)), default=0) <= self._not_worth_streaming:
            return None
        plan = oracle.plan_for(values)._replace(results=results)
        returned = sum(result.value.nbytes for result in results if not (result.spec and result.spec.uri is not None))
        require_returnable(returned, self._settings)
        return plan


class _Streaming(StaticOracle):
    """Answers a question about an input that has not been read with a pass over it."""

    def __init__(
        self, call: Call, sources: Mapping[int, Source], engine: Engine, memory: int, compute: Compute | None
    ) -> None:
        tensors = {name: given for name, given in call.inputs.items() if isinstance(given, Tensor)}
        arrays = {name: given.array for name, given in tensors.items() if given.array is not None}
        super().__init__(arrays, engine.devices, engine.limits)
        self._sources = {
            name: sources.get(id(given.origin)) or InMemory(given.values) for name, given in tensors.items()
        }
        self._memory, self._compute = memory, compute

    def values_of(self, value: Value) -> Array:
        if all(leaf.params["name"] in self.arrays for leaf in _inputs_of([value])):
            return super().values_of(value)
        if value.nbytes > self._memory // 4:
            raise CannotStream(f"a shape depends on {value.nbytes:,} bytes of data")
        plan = self.plan_for([value])
        if self._compute is None:
            raise Deferred
        return self._compute(plan)

    def plan_for(self, values: Sequence[Value]) -> StreamedPlan:
        inputs = {leaf: self._source(leaf) for leaf in _inputs_of(values)}
        blocks = {leaf: None if is_one_block(source) else source.block_shape for leaf, source in inputs.items()}
        values = with_sums_by_axis(values)
        return StreamedPlan((), inputs, divide(values, blocks, self._memory), values)

    def _source(self, leaf: Value) -> Source:
        source = as_one_block_if_over(self._sources[name := leaf.params["name"]], self._memory // 8)
        return InMemory(self.arrays[name], source.fingerprint) if name in self.arrays else source


def _inputs_of(values: Sequence[Value]) -> list[Value]:
    return [value for value in in_dependency_order(values) if value.primitive is Structural.INPUT]


def require_returnable(nbytes: int, settings: Settings) -> None:
    settings.enforce("max_result_bytes", nbytes, "the outputs that have no uri take {} bytes", "give them one")
