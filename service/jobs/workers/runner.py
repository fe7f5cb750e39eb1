"""Runs a checked item. Its writes are idempotent, so they take effect once however often it is retried."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from tensorops.ops.engine import NamedTensor, Prepared
from tensorops.ops.graphs.calls import output_specs
from tensorops.ops.planning.regions import whole
from tensorops.schemas.codecs import joined, msgpack
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor, VersionMismatch
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.messages import about, quote
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import Placement, Tensor
from tensorops.service.jobs.failures import InputChanged
from tensorops.service.jobs.files import cf, publishing
from tensorops.service.jobs.files.destinations import Destination
from tensorops.service.jobs.files.opening import unchanged
from tensorops.service.jobs.files.publishing import Staged
from tensorops.service.jobs.files.sources import InMemory, RawFile, Source, raw_pieces_of, read_whole
from tensorops.service.jobs.files.writers import Metadata
from tensorops.service.jobs.items.checking import Item, ItemChecker, Saved, may_skip
from tensorops.service.jobs.items.gathering import IN_TABLE
from tensorops.service.jobs.items.plans import Deferred, StreamedPlan, require_returnable
from tensorops.service.jobs.streaming.running import Executor, run_stages
from tensorops.service.residents import refs
from tensorops.service.store.files.disk import require_headroom
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath
from tensorops.service.store.migrations.documents import is_stamped, upgrade_item
from tensorops.service.store.replies import Answer, IdempotencyKey, recorded
from tensorops.service.store.tensors.changes import Change, commit
from tensorops.service.store.tensors.residents import Resident, Tensors
from tensorops.service.store.tensors.transactions import Transaction

_BEFORE_PUBLISHING = 0.95  # the share of a streamed item's progress that its stages stand for
_Files: TypeAlias = Sequence[tuple[int, Destination]]  # each with the number of its output


class Attempt(NamedTuple):
    owner: str
    """The job's id and the item's index."""
    token: int
    work: StoragePath
    report: Callable[[float], None]
    require_lease: Callable[[], None]
    require_folder: Callable[[], None]
    """Raises unless this worker is on the data folder that accepted the job."""
    require_room: Callable[[int], None]
    """Raises unless a result of so many bytes can be kept."""
    require_scratch: Callable[[int], None]
    """Likewise for a streaming item's chunks."""
    between_chunks: Callable[[], None]
    """Raises if it is another item's turn."""
    admit: Callable[[int | None], AbstractContextManager[None]]
    """Takes an item's `peak_bytes`, and waits until it may run beside the others of its lease."""

    @property
    def key(self) -> IdempotencyKey:
        return IdempotencyKey(f"\n{self.owner}", b"")  # No caller's key has a line break, so this is never one.


class Computed(NamedTuple):
    """An item's outputs. One that goes to a `uri` is read from its source, and the others have their data."""

    outputs: list[NamedTensor]
    sources: list[Source]
    encoding: str | None
    versions_read: Mapping[str, int]
    metadata: Mapping[str, Metadata]
    """Of each file, by its `uri`."""

    @property
    def stored(self) -> frozenset[str]:
        return frozenset(spec.store for _, _, spec in self.outputs if spec and spec.store)

    def require_current(self, describe: Callable[[str], Resident | None]) -> None:
        """Raises `VersionMismatch` if a tensor that the item both reads and stores has changed since it was read."""
        for name in self.stored & self.versions_read.keys():
            current, read = describe(name), self.versions_read[name]
            if current is None or current.version != read:
                now = f"is at version {current.version}" if current else "has been deleted"
                raise VersionMismatch(
                    f"the item read {quote(name)} at version {read}, but it {now}; nothing was stored"
                )


class ItemResult(NamedTuple):
    outputs: list[dict[str, Any]]
    """As a reply lists them."""
    staged: Sequence[Staged] = ()
    """Files that are written, but that the caller has yet to put in place."""
    has_work: bool = True
    """Whether there may be something in its work folder."""
    seed: int | None = None
    version: int | None = None
    """Of its program."""


class Runner(NamedTuple):
    checker: ItemChecker
    executor: Executor
    tensors: Tensors

    def run(self, document: Any, saved: Saved, attempt: Attempt) -> ItemResult:
        is_resumed, is_old = attempt.token > 1, not is_stamped(document)
        document = upgrade_item(document, saved.program)
        if (existing := self._skipped(document, document.pop(IN_TABLE, None), is_resumed, is_old)) is not None:
            return ItemResult(existing, has_work=is_resumed)
        if is_resumed and (computed := _saved_results(attempt.work)):
            ran = self._write(computed, self._destinations(computed, is_old), attempt)
            return ran._replace(seed=document.get("seed"))
        item = self.checker.check(document, saved, is_old=is_old)
        has_work = is_resumed or item.replaces_an_input or not isinstance(item.plan, Prepared)
        with attempt.admit(item.peak_bytes):
            item, computed = self._compute(item, attempt)
            destinations = item.destinations if item.plan else self._destinations(computed, is_old)
            ran = self._write(computed, destinations, attempt)
        for output, labelled in zip(ran.outputs, item.labelled, strict=False):
            if labelled.measure and labelled.measure.units:
                output["units"] = labelled.measure.units
        return ran._replace(has_work=has_work or ran.has_work, seed=item.call.seed)

    def _destinations(self, computed: Computed, is_old: bool) -> list[Destination]:
        specs = (spec for _, _, spec in computed.outputs if spec and spec.uri is not None)
        found = (Destination.of(spec, self.checker.roots, may_get_dims=False, is_old=is_old) for spec in specs)
        return [each._replace(metadata=computed.metadata.get(each.uri, {})) for each in found]

    def _skipped(
        self, document: Any, in_table: list[dict[str, Any]] | None, is_resumed: bool, is_old: bool
    ) -> list[dict[str, Any]] | None:
        """The outputs that have `skip_existing`, if all of them are there, and no table needs the item's row."""
        if not (may_skip(document) if in_table is None else in_table):
            return None
        specs, outputs = output_specs(document["outputs"], self.checker.settings), [*(in_table or ())]
        for number, spec in enumerate(specs):
            if spec.skip_existing:
                destination = Destination.of(spec, self.checker.roots, is_old=is_old)
                if not destination.require_usable():
                    return None
                if is_resumed:
                    destination.register()
                try:
                    found = destination.open()
                except InvalidTensor as error:
                    raise InvalidTensor(
                        f"the output {quote(spec.uri)} exists, but is not one sound array, so it is not skipped; "
                        f"move it away, or overwrite it. As an input it would be refused with: {error.detail}"
                    ) from None
                name = spec.label or (f"output_{number}" if specs[1:] else "output")
                described = tensor_document(name, Tensor(found.dtype, found.shape))
                outputs.append({**described, "uri": spec.uri, "skipped": True})
        return outputs

    def _write(self, computed: Computed, destinations: Sequence[Destination], attempt: Attempt) -> ItemResult:
        outputs, sources, encoding, *_ = computed
        returned = [_without_kept_data(output) for output in outputs]
        documents = [tensor_document(name, tensor, encoding) for name, tensor, _ in returned]
        # What can be known to fail does so before anything is written.
        attempt.require_room(sum(tensor.nbytes for _, tensor, _ in returned if tensor.array is not None))
        if computed.stored:
            attempt.require_folder()
            if not recorded(self.tensors.storage, attempt.key):
                computed.require_current(self.tensors.describe)
                stored_bytes = sum(tensor.nbytes for _, tensor, spec in outputs if spec and spec.store)
                with storage_errors():
                    require_headroom(self.checker.settings.data_dir, stored_bytes)
        numbers = [number for number, (_, _, spec) in enumerate(outputs) if spec and spec.uri is not None]
        files = list(zip(numbers, destinations, strict=True))
        for number, destination in files:
            destination.require_suits(sources[number].dtype, sources[number].shape)
            documents[number]["uri"] = destination.uri
        if not computed.stored and all(destination.path.is_local for destination in destinations):
            return ItemResult(documents, self._stage(files, sources, attempt), has_work=False)
        # An output with `skip_existing` tells a later attempt that all is done, so it goes last.
        self._publish([file for file in files if not file[1].spec.skip_existing], sources, attempt)
        if computed.stored:
            attempt.require_lease()
            for document, kept in zip(documents, self._store(computed, attempt), strict=True):
                document.update(kept)
        self._publish([file for file in files if file[1].spec.skip_existing], sources, attempt)
        return ItemResult(documents, has_work=any(destination.is_zarr for destination in destinations))

    def _compute(self, item: Item, attempt: Attempt) -> tuple[Item, Computed]:
        if item.stores:
            attempt.require_folder()
        passes = count()

        def values_of(plan: StreamedPlan) -> Array:
            work = attempt.work / f"shape-{next(passes)}"
            return read_whole(
                run_stages(
                    plan.stages, plan.inputs, plan.values, work, self.executor, lambda _: None, attempt.between_chunks
                )[0]
            )

        try:
            with unchanged(item.files, self.checker.roots.threads):
                if isinstance(item.plan, Deferred) or (item.plan is None and item.has_labels):
                    item = self.checker.planned(item, values_of)
                if isinstance(item.plan, StreamedPlan):
                    outputs, sources = self._stream(item.plan, attempt)
                else:
                    outputs = self.checker.in_memory(item)
                    sources = [InMemory(output.tensor.values) for output in outputs]
        except InputChanged:
            with storage_errors():
                attempt.work.remove()  # Its chunks are of neither version.
            raise
        described = {destination.uri: destination.spec for destination in item.destinations}
        for number, (name, tensor, spec) in enumerate(outputs):
            if spec and spec.uri is not None:
                outputs[number] = NamedTensor(name, tensor, spec := described[str(item.restored(spec).uri)])
                if spec.attrs and not item.is_old:
                    with about(f"the output {quote(spec.uri)}", "outputs"):
                        cf.require_none_masked(sources[number], spec.attrs)
        metadata = {destination.uri: destination.metadata for destination in item.destinations}
        computed = Computed(outputs, sources, item.encoding, item.versions_read, metadata)
        if item.replaces_an_input:
            _save_results(computed, attempt.work)
        return item, computed

    def _stream(self, streamed: StreamedPlan, attempt: Attempt) -> tuple[list[NamedTensor], list[Source]]:
        results, inputs, stages, values = streamed
        attempt.require_scratch(sum(max(result.nbytes, 0) for stage in stages for result in stage.results))

        def report(done: float) -> None:
            attempt.report(_BEFORE_PUBLISHING * done)

        sources = run_stages(stages, inputs, values, attempt.work, self.executor, report, attempt.between_chunks)
        outputs, returned = [], 0
        for result, source in zip(results, sources, strict=True):
            result.verify(source.shape)
            tensor = Tensor(source.dtype, source.shape, result.placement)
            if not (result.spec and result.spec.uri is not None):
                require_returnable(returned := returned + tensor.nbytes, self.checker.settings)
                tensor = tensor._replace(array=source.read(whole(source.shape)))
            outputs.append(NamedTensor(result.name, tensor, result.spec))
        return outputs, sources

    def _stage(self, files: _Files, sources: Sequence[Source], attempt: Attempt) -> list[Staged]:
        staged = []
        try:
            for number, destination in sorted(files, key=lambda file: file[1].spec.skip_existing):
                owner = f"{attempt.owner}-{number}"
                publishing.remove_leftovers(destination, owner, attempt.token)
                if not self._is_there(destination, sources[number], attempt):
                    staged.append(publishing.stage(destination, sources[number], owner, attempt.token))
        except BaseException:
            publishing.discard(staged)
            raise
        return staged

    def _publish(self, files: _Files, sources: Sequence[Source], attempt: Attempt) -> None:
        for number, destination in files:
            if destination.path.is_local:
                staged = self._stage([(number, destination)], sources, attempt)
                for error in publishing.commit({number: staged}, attempt.require_lease).values():
                    raise error
            elif not self._is_there(destination, sources[number], attempt):
                marker, scratch = attempt.work / f"publishing-{number}", self.checker.settings.data_dir
                publishing.upload(destination, sources[number], marker, scratch, attempt.require_lease)

    def _is_there(self, destination: Destination, source: Source, attempt: Attempt) -> bool:
        """Whether an output needs no writing: it may be skipped, or an earlier attempt has published it."""
        spec, is_resumed, scratch = destination.spec, attempt.token > 1, self.checker.settings.data_dir
        if spec.skip_existing:
            is_there = destination.require_usable()
        else:
            is_there = is_resumed and not spec.overwrite and publishing.holds(destination, source, scratch)
        if is_there and is_resumed:
            destination.register()
        return is_there

    def _store(self, computed: Computed, attempt: Attempt) -> list[dict[str, Any]]:
        def apply(transaction: Transaction) -> Answer:
            computed.require_current(transaction.describe)
            stored = refs.apply_outputs(computed.outputs, None, transaction)
            entries = [{"ref": each.name, "version": each.version} if each else {} for _, each in stored]
            return Answer(200, {}, msgpack.encode(entries))

        (outcome,) = commit(self.tensors, [Change(computed.stored, apply, attempt.key)])
        if isinstance(outcome, Exception):
            raise outcome
        return list(msgpack.decode(joined(outcome.content), TRUSTED))


def is_needed_for_a_retry(work: StoragePath) -> bool:
    """Whether a failed item's work folder tells what it has already done to its outputs."""
    return any(name.startswith(("aside", "publishing")) for name in work.listing())


def _save_results(computed: Computed, work: StoragePath) -> None:
    """Saves the results of an item that overwrites its own input, and so could not be computed again."""
    entries = [(name, *tensor[:3], spec and spec.model_dump()) for name, tensor, spec in computed.outputs]
    with storage_errors():
        for number, source in enumerate(computed.sources):
            (work / f"aside-{number}").write(raw_pieces_of(source), computed.outputs[number].tensor.nbytes)
        (work / "aside").write([msgpack.encode_to_keep([entries, *computed[2:]])])


def _saved_results(work: StoragePath) -> Computed | None:
    """Loads what `_save_results` wrote in an earlier attempt, if anything."""
    with storage_errors():
        if "aside" not in work.listing():
            return None
        entries, encoding, *rest = msgpack.decode((work / "aside").read(), TRUSTED)
    computed = Computed([], [], encoding, *[*rest, {}, {}][:2])  # Earlier releases saved less.
    for number, (name, dtype, shape, placement, spec) in enumerate(entries):
        source = RawFile(work / f"aside-{number}", Layout(DType(dtype).numpy, tuple(shape), 0))
        array = None if spec and spec["uri"] is not None else source.read(whole(source.shape))
        tensor = Tensor(source.dtype, source.shape, Placement(*placement), array)
        computed.outputs.append(NamedTensor(name, tensor, spec and OutputSpec(**spec)))
        computed.sources.append(source)
    return computed


def _without_kept_data(output: NamedTensor) -> NamedTensor:
    is_kept = output.spec and (output.spec.store or output.spec.uri is not None)
    return output._replace(tensor=output.tensor._replace(array=None)) if is_kept else output
