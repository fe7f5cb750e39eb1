"""Running a checked item, and making what it writes happen once however often it is tried."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorops.ops.engine import NamedTensor
from tensorops.ops.planning.regions import whole
from tensorops.schemas.codecs import joined, msgpack
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.replies import tensor_document
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import Placement, Tensor
from tensorops.service.jobs.items import Checker, Item, Streamed, require_returnable
from tensorops.service.jobs.storage import Place, own_storage
from tensorops.service.jobs.streaming.destinations import Destination
from tensorops.service.jobs.streaming.running import Executor, run_stages
from tensorops.service.jobs.streaming.sources import InMemory, Raw, Source, raw_pieces_of
from tensorops.service.residents import refs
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


class Computed(NamedTuple):
    """An item's outputs. One that goes to a `uri` is read from its source, and the others have their data."""

    outputs: list[NamedTensor]
    sources: list[Source]
    encoding: str | None


class Runner(NamedTuple):
    checker: Checker
    executor: Executor
    tensors: Tensors

    def run(self, check: Callable[[], Item], attempt: Attempt) -> list[dict[str, Any]]:
        """The item's outputs, as a reply lists them."""
        outputs, sources, encoding = (attempt.token > 1 and _set_aside(attempt.work)) or self._compute(check(), attempt)
        documents = [tensor_document(name, tensor, encoding) for name, tensor, _ in map(_without_kept_data, outputs)]
        for number, (_, _, spec) in enumerate(outputs):
            if spec and spec.uri is not None:
                self._publish(
                    Destination.of(spec.uri, spec.overwrite, self.checker.roots), sources[number], number, attempt
                )
                documents[number]["uri"] = spec.uri
        if any(spec and spec.store for _, _, spec in outputs):
            attempt.require_lease()
            for document, kept in zip(documents, self._store(outputs, attempt), strict=True):
                document.update(kept)
        return documents

    def _compute(self, item: Item, attempt: Attempt) -> Computed:
        if isinstance(item.how, Streamed):
            computed = Computed(*self._stream(item.how, attempt), item.encoding)
        else:
            outputs = self.checker.in_memory(item)
            computed = Computed(outputs, [InMemory(output.tensor.values) for output in outputs], item.encoding)
        if item.replaces_an_input:
            _put_aside(computed, attempt.work)
        return computed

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

    def _publish(self, destination: Destination, source: Source, number: int, attempt: Attempt) -> None:
        """An attempt can die between publishing and reporting. The marker tells the next that what is there is ours."""
        marker = attempt.work / f"publishing-{number}"
        with own_storage():
            destination = destination._replace(overwrite=destination.overwrite or marker.fs.exists(marker.url))

        def claim() -> None:
            attempt.require_lease()
            with own_storage():
                marker.write([b"1"])

        destination.publish(source, f"{attempt.owner}-{number}", attempt.token, claim)

    def _store(self, outputs: list[NamedTensor], attempt: Attempt) -> list[dict[str, Any]]:
        def apply(draft: Draft) -> Answer:
            kept = refs.store_outputs(outputs, draft.put)
            return Answer(
                200, {}, msgpack.encode([{"ref": each.name, "version": each.version} if each else {} for each in kept])
            )

        names = frozenset(spec.store for _, _, spec in outputs if spec and spec.store)
        key = f"\n{attempt.owner}"  # No header can hold a line break, so no caller's key is ever this one.
        (outcome,) = commit(self.tensors, [Change(names, apply, Once(key, b""))])
        if isinstance(outcome, Exception):
            raise outcome
        return list(msgpack.decode(joined(outcome.content), TRUSTED))


def _put_aside(computed: Computed, work: Place) -> None:
    """Once an input has been replaced, the item cannot be computed again. So first, all its results are saved."""
    entries = [(name, *tensor[:3], spec and spec.model_dump()) for name, tensor, spec in computed.outputs]
    with own_storage():
        for number, source in enumerate(computed.sources):
            (work / f"aside-{number}").write(raw_pieces_of(source))
        (work / "aside").write([msgpack.encode_to_keep([entries, computed.encoding])])


def _set_aside(work: Place) -> Computed | None:
    """What an earlier attempt saved, if any did."""
    with own_storage():
        if "aside" not in work.listing():
            return None
        entries, encoding = msgpack.decode((work / "aside").read(), TRUSTED)
    computed = Computed([], [], encoding)
    for number, (name, dtype, shape, placement, spec) in enumerate(entries):
        source = Raw(work / f"aside-{number}", Layout(DType(dtype).numpy, tuple(shape), 0))
        array = None if spec and spec["uri"] is not None else source.read(whole(source.shape))
        tensor = Tensor(source.dtype, source.shape, Placement(*placement), array)
        computed.outputs.append(NamedTensor(name, tensor, spec and OutputSpec(**spec)))
        computed.sources.append(source)
    return computed


def _without_kept_data(output: NamedTensor) -> NamedTensor:
    is_kept = output.spec and (output.spec.store or output.spec.uri is not None)
    return output._replace(tensor=output.tensor._replace(array=None)) if is_kept else output
