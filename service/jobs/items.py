"""Checks and plans one item of a job, at submission and again in the worker."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorops.ops import catalogue
from tensorops.ops.checking.checker import Result, check
from tensorops.ops.checking.dynamic_shapes import Ahead, NotWithoutRunning
from tensorops.ops.engine import Engine, NamedTensor, Prepared
from tensorops.ops.graphs.calls import op_call, run_call
from tensorops.ops.graphs.graph import Call
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import DTypeUnsupported, LimitExceeded
from tensorops.schemas.inputs import Location, ResidentRef, placement_of, read_input
from tensorops.schemas.limits import KIB, MIB
from tensorops.schemas.messages import quote, validate
from tensorops.schemas.requests import OpItem, OutputSpec, RunRequest
from tensorops.schemas.tensors import Input, Tensor
from tensorops.service.jobs.storage import Roots
from tensorops.service.jobs.streaming.destinations import Destination
from tensorops.service.jobs.streaming.sources import InMemory, Source, open_source, read_whole
from tensorops.service.jobs.streaming.stages import CannotStream, Stage, divide
from tensorops.service.residents import refs
from tensorops.service.settings import Settings
from tensorops.service.store.tensors import Resident

_READ_AT_ONCE = 64 * KIB  # so that a small tensor can decide a shape
_SMALL_WORK = 2**18


class StreamedPlan(NamedTuple):
    results: Sequence[Result]
    inputs: Mapping[Value, Source]
    stages: Sequence[Stage]


class Item(NamedTuple):
    """An item that has passed its checks."""

    call: Call
    encoding: str | None
    sources: Mapping[int, Source]
    """The source of each `ref` or `uri` input, keyed by the `id` of its `origin`."""
    plan: StreamedPlan | Prepared | None
    destinations: Sequence[Destination] = ()
    stores: bool = False
    replaces_an_input: bool = False
    versions_read: Mapping[str, int] = {}
    """The version of each resident tensor that it reads."""

    @property
    def is_small(self) -> bool:
        """Whether it is quick and has no side effects, so that it can be leased in a batch."""
        is_quick = isinstance(self.plan, Prepared) and self.plan.plan.work <= _SMALL_WORK
        return is_quick and not (self.sources or self.destinations or self.stores)


class ItemChecker:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings, self.engine = settings, engine
        self.roots = Roots(settings.allow_root)

    def check(self, document: Any, resident: Callable[[str], tuple[Resident, Source]]) -> Item:
        limits, sources, versions = self.settings, {}, {}

        def read(given: Any) -> Input:
            if type(given) is not dict or not given.keys() & {"ref", "uri"}:
                return read_input(given, limits)
            if "ref" in given:
                ref = validate(ResidentRef, given)
                found, source = resident(ref.ref)
                tensor = refs.as_stated(found, ref)
                versions[ref.ref] = found.version
            else:
                location = validate(Location, given)
                source = open_source(location.uri, self.roots, limits)
                tensor = Tensor(
                    source.dtype, source.shape, placement_of(location.device, location.tile_set), None, location
                )
                refs.require_as_described("it", tensor, location)
            sources[id(tensor.origin)] = source
            return tensor._replace(array=read_whole(source) if tensor.nbytes <= _READ_AT_ONCE else None)

        request: OpItem | RunRequest
        if type(document) is dict and "op" in document:
            request = validate(OpItem, document)
            call = op_call(catalogue.find(request.op), request, read, limits)
        else:
            request = validate(RunRequest, document)
            call = run_call(request, read, limits)
        if sources:
            refs.updated_by(call, may_update=False)
        specs = refs.specs_of(call)
        if not (sources or specs):
            return Item(call, request.encoding, sources, self.engine.prepare(call))

        plan = self._decide(call, sources, specs)
        for result in plan.results if plan else ():
            if result.spec and result.spec.uri is not None and result.value.dtype is DType.BFLOAT16:
                raise DTypeUnsupported(
                    f"neither .npy nor Zarr has bfloat16; cast what goes to {quote(result.spec.uri)}"
                )
        # An entry of `outputs` that names a node with several results speaks for each of them.
        specs = [result.spec for result in plan.results if result.spec] if plan else specs
        refs.require_distinct_stores(specs)
        destinations = [Destination.of(spec.uri, spec.overwrite, self.roots) for spec in specs if spec.uri is not None]
        paths = {
            self.roots.resolve(given.origin.uri)
            for given in call.inputs.values()
            if isinstance(given, Tensor) and isinstance(given.origin, Location)
        }
        replaces_an_input = any(destination.path in paths for destination in destinations)
        stores = any(spec.store for spec in specs)
        return Item(call, request.encoding, sources, plan, destinations, stores, replaces_an_input, versions)

    def in_memory(self, item: Item) -> list[NamedTensor]:
        """Run an item that does not stream."""
        assert not isinstance(item.plan, StreamedPlan)
        inputs = dict(item.call.inputs)
        for name, given in inputs.items():
            if isinstance(given, Tensor) and given.array is None:
                inputs[name] = given._replace(array=read_whole(item.sources[id(given.origin)]))
        return self.engine.execute(item.call._replace(inputs=inputs), item.plan)

    def _decide(
        self, call: Call, sources: Mapping[int, Source], specs: Sequence[OutputSpec]
    ) -> StreamedPlan | Prepared | None:
        """Stream what is large and can. Anything else must fit in memory."""
        unread = sum(
            given.nbytes for given in call.inputs.values() if isinstance(given, Tensor) and given.array is None
        )
        if not unread and all(spec.uri is None for spec in specs):
            return self.engine.prepare(call)
        try:
            streamed = self._streamed(call, sources)
            return streamed or self.engine.prepare(call)
        except CannotStream as error:
            reason = error.detail
        refusal = f"the item cannot stream, because {reason}"
        try:
            prepared = self.engine.prepare(call)
        except LimitExceeded as error:
            raise LimitExceeded(f"{refusal}; and in one piece, {error.detail.partition(';')[0]}") from None
        needed = unread + (prepared.plan.most_bytes if prepared else 0)
        self.settings.enforce("job_memory_bytes", needed, f"{refusal}; and in one piece it takes {{}} bytes")
        return prepared

    def _streamed(self, call: Call, sources: Mapping[int, Source]) -> StreamedPlan | None:
        """Returns `None` if the item is too small to be worth streaming."""
        engine, memory = self.engine, self.settings.job_memory_bytes
        arrays = {
            name: given.array
            for name, given in call.inputs.items()
            if isinstance(given, Tensor) and given.array is not None
        }
        try:
            results = check(call, engine.devices, engine.limits, Ahead(arrays, engine.devices, engine.limits))
        except NotWithoutRunning:
            raise CannotStream("a later step's shape depends on data") from None
        values = in_dependency_order(result.value for result in results)
        if max((value.nbytes for value in values), default=0) <= min(
            memory // 64, 16 * MIB, engine.limits.max_result_bytes // 64
        ):
            return None
        inputs: dict[Value, Source] = {}
        for leaf in (value for value in values if value.primitive is Structural.INPUT):
            given = call.inputs[name := leaf.params["name"]]
            inputs[leaf] = InMemory(arrays[name]) if name in arrays else sources[id(getattr(given, "origin", None))]
        stages = divide(
            [result.value for result in results], {leaf: source.block_shape for leaf, source in inputs.items()}, memory
        )
        returned = sum(result.value.nbytes for result in results if not (result.spec and result.spec.uri is not None))
        require_returnable(returned, self.settings)
        return StreamedPlan(results, inputs, stages)


def require_returnable(nbytes: int, settings: Settings) -> None:
    settings.enforce("max_result_bytes", nbytes, "the outputs that have no uri take {} bytes", "give them one")
