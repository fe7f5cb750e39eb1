"""Checks one item of a job, at submission and again in the worker."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, Self

from tensorops.ops.engine import Engine, NamedTensor, Prepared
from tensorops.ops.graphs.calls import Reader, op_call, run_call
from tensorops.ops.graphs.graph import Call
from tensorops.ops.graphs.program_ops import ProgramReader, find_op
from tensorops.ops.programs import Program
from tensorops.schemas.inputs import Location, ResidentRef, placement_of, read_input
from tensorops.schemas.limits import KIB, MIB
from tensorops.schemas.messages import about, quote, validate
from tensorops.schemas.requests import OpItem, OutputSpec, ProgramItem, RunItem
from tensorops.schemas.tensors import Input, Tensor
from tensorops.service.jobs.files.destinations import Destination
from tensorops.service.jobs.files.opening import Opened, open_source
from tensorops.service.jobs.files.roots import Roots
from tensorops.service.jobs.files.sources import Source, read_whole
from tensorops.service.jobs.files.stacks import open_stack
from tensorops.service.jobs.items.labelling import Labelled, Labeller, require_no_time_units
from tensorops.service.jobs.items.plans import Compute, ItemPlan, Planner, StreamedPlan
from tensorops.service.residents import refs
from tensorops.service.settings import Settings
from tensorops.service.store.tensors.residents import Resident

_READ_AT_ONCE = 64 * KIB  # so that a small tensor can decide a shape
_SMALL_WORK = 2**26
_SMALL_RESULT = 2 * MIB
_FEW_FILES = 256
_SMALL_INPUT = 16 * MIB


class Saved(Protocol):
    """What the service keeps, as it was at submission."""

    def resident(self, name: str) -> tuple[Resident, Source]: ...

    def program(self, name: str) -> Program: ...


class Item(NamedTuple):
    """An item that has passed its checks."""

    call: Call
    encoding: str | None
    sources: Mapping[int, Source]
    """The source of each `ref` or `uri` input, keyed by the `id` of its `origin`."""
    opened: Mapping[int, Opened]
    """Likewise, each `uri` input."""
    versions_read: Mapping[str, int]
    """The version of each resident tensor that it reads."""
    uris: Mapping[str, str]
    """Each output's `uri`, by what stands for it in the call."""
    is_old: bool
    """Whether an earlier release accepted it. Then its times are plain numbers, and its outputs stand as accepted."""
    plan: ItemPlan = None
    labelled: Sequence[Labelled] = ()
    """Its results, if any input has labels."""
    destinations: Sequence[Destination] = ()
    stores: bool = False

    @property
    def files(self) -> list[Opened]:
        """All that it reads, with those of its stacks."""
        return [file for given in self.opened.values() for file in given.stacked or [given]]

    @property
    def replaces_an_input(self) -> bool:
        return any(output.path == file.path for output in self.destinations for file in self.files)

    @property
    def has_names(self) -> bool:
        return any(any(file.dimensions) for file in self.opened.values())

    @property
    def has_labels(self) -> bool:
        return self.has_names or any(file.clock or file.nominal_clock for file in self.opened.values())

    @property
    def is_small(self) -> bool:
        """Whether it is quick and takes little memory, so that it can go in a batch, and beside a large item."""
        if not isinstance(self.plan, Prepared) or self.plan.plan.work > _SMALL_WORK or len(self.files) > _FEW_FILES:
            return False
        read = sum(given.nbytes for given in self.call.inputs.values() if isinstance(given, Tensor) and given.origin)
        returned = sum(each.value.nbytes for each in self.plan.results if not (each.spec and each.spec.uri))
        return max(read, self.plan.plan.most_bytes) <= _SMALL_INPUT and returned <= _SMALL_RESULT

    @property
    def peak_bytes(self) -> int | None:
        """Roughly its memory, if it runs in one piece on the CPU. Decoding an input may take a second copy."""
        if not isinstance(self.plan, Prepared) or self.plan.plan.uses_a_gpu:
            return None
        unread = (given for given in self.call.inputs.values() if isinstance(given, Tensor) and given.array is None)
        return 2 * sum(given.nbytes for given in unread) + self.plan.plan.most_bytes

    def restored(self, spec: OutputSpec) -> OutputSpec:
        """An entry of the call's `outputs`, with its real `uri`."""
        return spec.model_copy(update={"uri": self.uris[str(spec.uri)]}) if spec.uri in self.uris else spec


class ItemChecker:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings, self.engine, self._planner = settings, engine, Planner(settings, engine)
        self._roots = cache(partial(Roots, own=settings.own_paths))  # Each has threads.
        self.roots = self._roots(tuple(settings.allow_root), start=None)

    def within(self, roots: Sequence[str] | None, start: str | None = None) -> Self:
        """With a namespace's own roots, if it has any."""
        view, allowed = copy.copy(self), self.settings.allow_root if roots is None else roots
        view.roots = self._roots(tuple(allowed), start=start)
        return view

    def check(self, document: Any, saved: Saved, *, is_old: bool = False, is_isolated: bool = False) -> Item:
        """`is_isolated` has files decoded in another process, for a caller that serves others too."""
        limits, sources, opened, versions = self.settings, {}, {}, {}
        open_file = partial(
            open_source, roots=self.roots, limits=limits, reads_times=not is_old, is_isolated=is_isolated
        )

        def read(given: Any) -> Input:
            if type(given) is not dict or not given.keys() & {"ref", "uri"}:
                return read_input(given, limits)
            if "ref" in given:
                ref = validate(ResidentRef, given)
                found, source = saved.resident(ref.ref)
                tensor = refs.as_stated(found, ref)
                versions[ref.ref] = found.version
            else:
                location = validate(Location, given)
                opened[id(location)] = (
                    open_stack(location, self.roots, limits, open_file) if location.stack else open_file(location)
                )
                source, placement = opened[id(location)].source, placement_of(location.device, location.tile_set)
                tensor = Tensor(source.dtype, source.shape, placement, None, location)
                refs.require_as_described("it", tensor, location)
            sources[id(tensor.origin)] = source
            return tensor._replace(array=read_whole(source) if tensor.nbytes <= _READ_AT_ONCE else None)

        document, uris = _with_stand_ins(document)
        call, encoding = self._call(document, ProgramReader(read, cache(saved.program)), saved)
        if is_old and (later := call.graph.selections[1:]):  # Its `outputs` took the place of its program's.
            call = call._replace(graph=call.graph._replace(key=(call.graph.key, "old"), selections=later))
        if sources:
            refs.updated_by(call, may_update=False)
        return self.planned(Item(call, encoding, sources, opened, versions, uris, is_old))

    def planned(self, item: Item, compute: Compute | None = None) -> Item:
        """The item with its plan and destinations. Without `compute`, the plan may be `Deferred`."""
        specs = item.call.graph.specs
        item = item._replace(plan=(plan := self._planner.plan(item.call, item.sources, specs, compute)))
        if item.has_labels:
            item = self._labelled(item, may_read=compute is not None)
        if not specs:
            return item
        is_planned = isinstance(plan, Prepared | StreamedPlan)
        results = plan.results if isinstance(plan, Prepared | StreamedPlan) else [each.result for each in item.labelled]
        # An entry of `outputs` that names a node with several results speaks for each of them.
        entries = [result.spec for result in results] or [*specs]
        refs.require_distinct_stores([spec for spec in entries if spec])
        destinations = []
        for number, spec in enumerate(entries):
            if spec and spec.uri is not None:
                if item.is_old:
                    destinations.append(Destination.of(item.restored(spec), self.roots, is_old=True))
                else:
                    labelled = item.labelled[number] if item.labelled else None
                    is_scalar = is_planned and not results[number].value.shape
                    destination = self._destination(item, spec, labelled, is_scalar=is_scalar)
                    name = results[number].name if results else spec.label or "output"
                    dims = labelled.dims if labelled and (is_planned or compute) else ()
                    metadata = destination.writer.describe(name, dims, item.opened.values())
                    destinations.append(destination._replace(metadata=metadata))
                if is_planned:
                    destinations[-1].require_suits(results[number].value.dtype, results[number].value.shape)
                if item.labelled and (is_planned or compute):
                    item.labelled[number].require_own_coordinates(destinations[-1], self.settings)
        return item._replace(destinations=destinations, stores=any(spec and spec.store for spec in entries))

    def in_memory(self, item: Item) -> list[NamedTensor]:
        """Run an item that does not stream."""
        assert item.plan is None or isinstance(item.plan, Prepared)
        return self.engine.execute(_with_inputs_read(item).call, item.plan)

    def _labelled(self, item: Item, *, may_read: bool) -> Item:
        item = _with_inputs_read(item) if may_read and item.plan is None else item
        labeller = Labeller(item.call, item.opened, self.engine)
        if isinstance(item.plan, Prepared) and item.plan.is_from_a_template:  # Its results are only descriptions.
            return item._replace(labelled=labeller.follow_by_guessing() or ())
        if isinstance(item.plan, Prepared | StreamedPlan):
            return item._replace(labelled=labeller.follow(item.plan.results))
        return item._replace(labelled=labeller.follow_by_running() if may_read else labeller.follow_by_guessing() or ())

    def _destination(self, item: Item, spec: OutputSpec, labelled: Labelled | None, *, is_scalar: bool) -> Destination:
        destination = Destination.of(item.restored(spec), self.roots)
        if labelled and destination.takes_dims:
            destination = destination._replace(spec=labelled.described(destination.spec))
        if is_scalar and destination.member and destination.spec.dims is None:
            destination = destination._replace(spec=destination.spec.model_copy(update={"dims": []}))
        if labelled or not item.has_names:
            destination.require_dims()
        if not item.has_labels:
            with about(f"the output {quote(destination.uri)}", "outputs"):
                require_no_time_units(spec.attrs or {})
        return destination

    def _call(self, document: Any, read: Reader, saved: Saved) -> tuple[Call, str | None]:
        if type(document) is dict and "program" in document:
            request = validate(ProgramItem, document)
            program = saved.program(request.program)
            return program.call(request, read, self.settings), request.encoding or program.encoding
        if type(document) is dict and "op" in document:
            op = validate(OpItem, document)
            return op_call(find_op(op.op), op, read, self.settings), op.encoding
        run = validate(RunItem, document)
        return run_call(run, read, self.settings), run.encoding


def _with_inputs_read(item: Item) -> Item:
    inputs = dict(item.call.inputs)
    for name, given in inputs.items():
        if isinstance(given, Tensor) and given.array is None:
            inputs[name] = given._replace(array=read_whole(item.sources[id(given.origin)]))
    return item._replace(call=item.call._replace(inputs=inputs))


def may_skip(document: Any) -> bool:
    return any(type(entry) is dict and entry.get("skip_existing") for entry in _outputs_of(document))


def _outputs_of(document: Any) -> list[Any]:
    entries = document.get("outputs") if type(document) is dict else None
    return entries if type(entries) is list else []


def _with_stand_ins(document: Any) -> tuple[Any, dict[str, str]]:
    """Replaces each output's `uri` with its position, so that items which differ only in their files share a plan."""
    entries, uris = list(_outputs_of(document)), {}
    for position, entry in enumerate(entries):
        if type(entry) is dict and type(entry.get("uri")) is str:
            uris[stand_in := f"\0{position}"] = entry["uri"]
            entries[position] = {**entry, "uri": stand_in}
    return {**document, "outputs": entries} if uris else document, uris
