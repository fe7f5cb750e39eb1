"""Running a checked item, and making what it writes happen once however often it is tried."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorops.ops.engine import NamedTensor
from tensorops.ops.regions import whole
from tensorops.schemas.codecs import joined, msgpack
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.tensors import Tensor
from tensorops.service import residents
from tensorops.service.jobs.items import Checker, Item, Streamed, require_returnable
from tensorops.service.jobs.places import Place, own_storage
from tensorops.service.jobs.streaming.running import Executor, run_stages
from tensorops.service.jobs.streaming.sources import InMemory, Source
from tensorops.service.store.changes import Answer, Change, Draft, Once, commit
from tensorops.service.store.tensors import Tensors

_BEFORE_PUBLISHING = 0.95  # the share of a streamed item's progress that its stages stand for


class Attempt(NamedTuple):
    owner: str
    """Names the item."""
    token: int
    work: Place
    report: Callable[[float], None]
    require_lease: Callable[[], None]


class Runner(NamedTuple):
    checker: Checker
    executor: Executor
    tensors: Tensors

    def run(self, item: Item, attempt: Attempt) -> list[dict[str, Any]]:
        """The item's outputs, as a reply lists them."""
        if isinstance(item.how, Streamed):
            outputs, sources = self._stream(item.how, attempt)
        else:
            outputs = self.checker.in_memory(item)
            sources = [InMemory(output.tensor.values) for output in outputs] if item.destinations else []
        documents = [
            tensor_document(name, tensor, item.encoding) for name, tensor, _ in map(_without_kept_data, outputs)
        ]
        for number, (output, document) in enumerate(zip(outputs, documents, strict=True)):
            if output.spec and output.spec.uri is not None:
                self._publish(item, output.spec.uri, sources[number], number, attempt)
                document["uri"] = output.spec.uri
        if item.stores:
            attempt.require_lease()
            for document, kept in zip(documents, self._store(item, outputs, attempt), strict=True):
                document.update(kept)
        return documents

    def _stream(self, streamed: Streamed, attempt: Attempt) -> tuple[list[NamedTensor], list[Source]]:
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

    def _publish(self, item: Item, uri: str, source: Source, number: int, attempt: Attempt) -> None:
        """An attempt can die between publishing and reporting. The marker tells the next that what is there is ours."""
        destination, marker = item.destinations[uri], attempt.work / f"publishing-{number}"
        with own_storage():
            destination = destination._replace(overwrite=destination.overwrite or marker.fs.exists(marker.url))

        def claim() -> None:
            attempt.require_lease()
            with own_storage():
                marker.write([b"1"])

        destination.publish(source, f"{attempt.owner}-{number}", attempt.token, claim)

    def _store(self, item: Item, outputs: list[NamedTensor], attempt: Attempt) -> list[dict[str, Any]]:
        def apply(draft: Draft) -> Answer:
            kept = residents.store_outputs(outputs, draft.put)
            return Answer(
                200, {}, msgpack.encode([{"ref": each.name, "version": each.version} if each else {} for each in kept])
            )

        key = f"\n{attempt.owner}"  # No header can hold a line break, so no caller's key is ever this one.
        (outcome,) = commit(self.tensors, [Change(item.stores, apply, Once(key, b""))])
        if isinstance(outcome, Exception):
            raise outcome
        return list(msgpack.decode(joined(outcome.content), TRUSTED))


def _without_kept_data(output: NamedTensor) -> NamedTensor:
    is_kept = output.spec and (output.spec.store or output.spec.uri is not None)
    return output._replace(tensor=output.tensor._replace(array=None)) if is_kept else output
