"""Runs a checked item. Its writes are idempotent, so they take effect once however often it is retried."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorops.ops.engine import NamedTensor
from tensorops.ops.planning.regions import whole
from tensorops.schemas.codecs import joined, msgpack
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import VersionMismatch
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import Placement, Tensor
from tensorops.service.jobs.failures import InputChanged
from tensorops.service.jobs.items import Item, ItemChecker, StreamedPlan, require_returnable
from tensorops.service.jobs.storage import StoragePath, own_storage, require_headroom
from tensorops.service.jobs.streaming.destinations import Destination
from tensorops.service.jobs.streaming.running import Executor, run_stages
from tensorops.service.jobs.streaming.sources import InMemory, RawFile, Source, raw_pieces_of, unchanged
from tensorops.service.residents import refs
from tensorops.service.store.changes import Answer, Change, IdempotencyKey, Transaction, commit, recorded
from tensorops.service.store.tensors import Resident, Tensors

_BEFORE_PUBLISHING = 0.95  # the share of a streamed item's progress that its stages stand for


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

    @property
    def key(self) -> IdempotencyKey:
        return IdempotencyKey(f"\n{self.owner}", b"")  # No caller's key has a line break, so this is never one.


class Computed(NamedTuple):
    """An item's outputs. One that goes to a `uri` is read from its source, and the others have their data."""

    outputs: list[NamedTensor]
    sources: list[Source]
    encoding: str | None
    versions_read: Mapping[str, int]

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


class Runner(NamedTuple):
    checker: ItemChecker
    executor: Executor
    tensors: Tensors

    def run(self, check: Callable[[], Item], attempt: Attempt) -> list[dict[str, Any]]:
        """The item's outputs, as a reply lists them."""
        computed = (attempt.token > 1 and _saved_results(attempt.work)) or self._compute(check(), attempt)
        outputs, sources, encoding, _ = computed
        returned = [_without_kept_data(output) for output in outputs]
        documents = [tensor_document(name, tensor, encoding) for name, tensor, _ in returned]
        # What can be known to fail does so before anything is written.
        attempt.require_room(sum(tensor.nbytes for _, tensor, _ in returned if tensor.array is not None))
        if computed.stored:
            attempt.require_folder()
            if not recorded(self.tensors, attempt.key):
                computed.require_current(self.tensors.describe)
                stored_bytes = sum(tensor.nbytes for _, tensor, spec in outputs if spec and spec.store)
                with own_storage():
                    require_headroom(self.tensors.database.folder, stored_bytes)
        for number, (_, _, spec) in enumerate(outputs):
            if spec and spec.uri is not None:
                self._publish(
                    Destination.of(spec.uri, spec.overwrite, self.checker.roots), sources[number], number, attempt
                )
                documents[number]["uri"] = spec.uri
        if computed.stored:
            attempt.require_lease()
            for document, kept in zip(documents, self._store(computed, attempt), strict=True):
                document.update(kept)
        return documents

    def _compute(self, item: Item, attempt: Attempt) -> Computed:
        if item.stores:
            attempt.require_folder()
        try:
            with unchanged(item.sources.values()):
                if isinstance(item.plan, StreamedPlan):
                    outputs, sources = self._stream(item.plan, attempt)
                else:
                    outputs = self.checker.in_memory(item)
                    sources = [InMemory(output.tensor.values) for output in outputs]
        except InputChanged:
            with own_storage():
                attempt.work.remove()  # Its chunks are of neither version.
            raise
        computed = Computed(outputs, sources, item.encoding, item.versions_read)
        if item.replaces_an_input:
            _save_results(computed, attempt.work)
        return computed

    def _stream(self, streamed: StreamedPlan, attempt: Attempt) -> tuple[list[NamedTensor], list[Source]]:
        results, inputs, stages = streamed
        values = [result.value for result in results]
        sources = run_stages(
            stages, inputs, values, attempt.work, self.executor, lambda done: attempt.report(_BEFORE_PUBLISHING * done)
        )
        outputs, returned = [], 0
        for result, source in zip(results, sources, strict=True):
            result.verify(source.shape)
            tensor = Tensor(source.dtype, source.shape, result.placement)
            if not (result.spec and result.spec.uri is not None):
                require_returnable(returned := returned + tensor.nbytes, self.checker.settings)
                tensor = tensor._replace(array=source.read(whole(source.shape)))
            outputs.append(NamedTensor(result.name, tensor, result.spec))
        return outputs, sources

    def _publish(self, destination: Destination, source: Source, number: int, attempt: Attempt) -> None:
        """Writes an output to its `uri`. A marker file tells a later attempt that it may be there already."""
        marker = attempt.work / f"publishing-{number}"
        with own_storage():
            destination = destination._replace(resumed=marker.fs.exists(marker.url))
        if destination.resumed and not destination.overwrite and destination.holds(source, self.checker.roots):
            return

        def claim() -> None:
            attempt.require_lease()
            with own_storage():
                marker.write([b"1"])

        destination.publish(source, f"{attempt.owner}-{number}", attempt.token, claim)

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


def _save_results(computed: Computed, work: StoragePath) -> None:
    """Saves the results of an item that overwrites its own input, and so could not be computed again."""
    entries = [(name, *tensor[:3], spec and spec.model_dump()) for name, tensor, spec in computed.outputs]
    with own_storage():
        for number, source in enumerate(computed.sources):
            (work / f"aside-{number}").write(raw_pieces_of(source), computed.outputs[number].tensor.nbytes)
        (work / "aside").write([msgpack.encode_to_keep([entries, computed.encoding, computed.versions_read])])


def _saved_results(work: StoragePath) -> Computed | None:
    """Loads what `_save_results` wrote in an earlier attempt, if anything."""
    with own_storage():
        if "aside" not in work.listing():
            return None
        entries, encoding, *versions = msgpack.decode((work / "aside").read(), TRUSTED)
    computed = Computed([], [], encoding, dict(*versions))  # Release 0.1.0 saved no versions.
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
