"""One job's turn on a worker: runs the items of a lease, and turns what happens to each into its outcome."""

import logging
import threading
import time
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from cachetools import LRUCache

from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.cancellation import Abandoned, check_cancelled
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import Buffer, msgpack
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.errors import LimitExceeded, NotFound, StorageFull, TensorOpsError, Unavailable
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.messages import quote
from tensorops.schemas.replies import seed_field, version_field
from tensorops.schemas.tensors import raw_bytes
from tensorops.service.jobs import failures
from tensorops.service.jobs.files import publishing
from tensorops.service.jobs.files.sources import InMemory, RawFile, Source
from tensorops.service.jobs.items import each
from tensorops.service.jobs.items.gathering import Table
from tensorops.service.jobs.manager import JobManager
from tensorops.service.jobs.queue.leases import Lease, Outcome
from tensorops.service.jobs.queue.space import ResultQuota
from tensorops.service.jobs.workers.admission import Admission, RunsAlone
from tensorops.service.jobs.workers.gathering import write_table
from tensorops.service.jobs.workers.heartbeat import Heartbeat
from tensorops.service.jobs.workers.runner import Attempt, ItemResult, Runner, is_needed_for_a_retry
from tensorops.service.store.blobs.checksums import Damaged
from tensorops.service.store.database.base import Row
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.paths import StoragePath
from tensorops.service.store.tensors.residents import Resident

log = logging.getLogger("tensorops.jobs")

Loaded = TypeVar("Loaded")

_LONGEST = 1.0  # seconds, after which no further item of a batch is begun, and a streaming item may give way
_OF_STARTING = 4  # A streaming item's turn lasts at least so many times as long as it took to finish its first chunk.


class Loads:
    """The latest of what jobs' items share, so that a program is parsed and planned once for all of them."""

    def __init__(self) -> None:
        self._kept, self._lock = LRUCache[tuple[str, ...], Any](8), threading.Lock()

    def get(self, key: tuple[str, ...], load: Callable[[], Loaded]) -> Loaded:
        with self._lock:
            found: Loaded | None = self._kept.get(key)
        if found is None:
            found = load()
            with self._lock:
                self._kept[key] = found
        return found


class Turn:
    def __init__(self, manager: JobManager, runner: Runner, loads: Loads, lease: Lease, heartbeat: Heartbeat) -> None:
        self._manager, self._runner, self._loads, self._lease, self._heartbeat = (
            manager,
            runner,
            loads,
            lease,
            heartbeat,
        )
        self._settings, self._blobs, self._pins = manager.settings, manager.queue.blobs, manager.pins(lease.job)
        self._space, self._quota = manager.space, ResultQuota(manager.space)
        self._leased = {item["position"]: item for item in lease.items}
        self._staged: dict[int, Sequence[publishing.Staged]] = {}
        self._without_work: set[int] = set()
        self._residents: dict[str, tuple[Resident, Source]] = {}
        self._versions: dict[str, int] = {}
        self._admission = Admission(lease, self._settings.job_memory_bytes)
        self._began, self._ends = time.monotonic(), 0.0
        self.new_blobs = ExitStack()
        """Closes the blobs of the results, once those have been recorded."""

    def run(self, threads: Threads) -> list[Outcome]:
        """The outcomes of as many items as there was time for. Their local files are synced together, at the end."""

        def in_time(item: Row) -> Outcome | None:
            is_late = time.monotonic() > self._began + _LONGEST or not self._admission.is_open
            with suppress(RunsAlone):
                return self._outcome(item) if item is self._lease.items[0] or not is_late else None
            return None

        try:
            outcomes = list(filter(None, threads.map(in_time, self._lease.items)))
        except BaseException:
            for staged in self._staged.values():
                publishing.discard(staged)
            raise
        errors = publishing.commit(self._staged, self._heartbeat.require_lease)
        failed = {position: self._failed(position, error) for position, error in errors.items()}
        return [failed.get(outcome.position, outcome) for outcome in outcomes]

    def pace(self, count: int) -> int:
        """How many large items the job's next lease should have, now that so many have ended in this one."""
        return int(count * _LONGEST / 2 / (time.monotonic() - self._began)) if self._admission.is_open else 0

    def tidy(self, outcomes: Sequence[Outcome], counted: Container[int]) -> None:
        """Removes the work of the items that have ended."""
        with storage_errors():
            for position, _, result, _, retry_at in outcomes:
                has_work = position in counted and not retry_at and position not in self._without_work
                if has_work and (result or not is_needed_for_a_retry(self._work(position))):
                    self._work(position).remove()

    def resident(self, name: str) -> tuple[Resident, Source]:
        if name not in self._residents:
            self._residents[name] = self._pinned(self._source, name)
        return self._residents[name]

    def program(self, name: str) -> Program:
        definition = self._pins.programs.definition
        return self._loads.get((self._lease.job, name), lambda: Program(self._pinned(definition, name), TRUSTED))

    def _pinned(self, load: Callable[[str], Loaded], name: str) -> Loaded:
        if self._manager.are_pins_local:
            self._require_folder()
        try:
            return load(name)
        except NotFound:
            raise NotFound(f"{quote(name)} was not kept when the job was submitted; submit it again") from None
        except Unavailable as error:
            if isinstance(error.__cause__, Damaged):
                raise error.__cause__ from None
            raise

    def _source(self, name: str) -> tuple[Resident, Source]:
        """A large tensor is read from its blob, a box at a time, where that has all of it and Dask could too."""
        resident, blobs, on_dask = (
            self._pins.tensors.get(name),
            self._pins.tensors.storage.blobs,
            self._settings.dask_scheduler,
        )
        _, version, tensor, _, stored = resident
        assert stored
        is_reachable = not on_dask or blobs.is_remote or not self._settings.object_store
        path = (
            blobs.location(stored.blob)
            if stored.takes_patches and version == stored.file_version and is_reachable
            else None
        )
        if stored.takes_patches and on_dask and not path:
            with storage_errors():
                if not (path := self._manager.work / f"{self._lease.job}/{stored.blob}").exists():
                    self._space.require_scratch(tensor.nbytes)
                    path.write([raw_bytes(tensor.values)], tensor.nbytes)
        if not path:
            return resident, InMemory(tensor.values)
        return resident._replace(tensor=tensor._replace(array=None)), RawFile(
            path, Layout(tensor.dtype.numpy, tensor.shape, 0)
        )

    def _outcome(self, leased: Row) -> Outcome:
        position, quota = leased["position"], self._quota
        try:
            if quota.is_used_up():
                return Outcome(position, 0, error=failures.NO_ROOM)
            if position < 0:
                return self._gather(leased)
            ran = self._run(leased)
            self._staged[position] = ran.staged
            encoded = msgpack.encode({"outputs": ran.outputs, **seed_field(ran.seed), **version_field(ran.version)})
            parts: list[Buffer] = [encoded] if isinstance(encoded, bytes) else encoded
            result = self._keep(parts)
            quota.add(size := sum(map(len, parts)))
            if not ran.has_work:
                self._without_work.add(position)
            # A result that only says where the outputs went need never be fetched, so it is not retained for that.
            has_data = any(output.keys() & {"data", "b64"} for output in ran.outputs)
            return Outcome(position, size if has_data else 0, result)
        except (Abandoned, RunsAlone):
            raise
        except TensorOpsError as raised:
            error = raised
        except Damaged as sign:
            error = failures.damaged(sign)
        except MemoryError:
            error = LimitExceeded("the worker ran out of memory; lower TENSOROPS_JOB_MEMORY_BYTES")
        except Exception:
            log.exception("internal error", extra={"job": self._lease.job, "item": position})
            error = TensorOpsError("this is a bug in tensorops; the worker's log has it under the job's id")
        publishing.discard(self._staged.pop(position, ()))
        return self._failed(position, error)

    def _failed(self, position: int, error: TensorOpsError) -> Outcome:
        leased, settings, about = self._leased[position], self._settings, {"job": self._lease.job, "item": position}
        if failures.is_transient(error):
            attempts = leased["attempts"]
            if self._heartbeat.fraction > leased["fraction"]:
                self._heartbeat.require_lease()  # This records the progress, which starts the count again.
                attempts = 1
            if attempts < settings.job_attempts:
                pause = failures.pause_after(attempts, settings.job_lease)
                log.warning("an item is tried again in %g s: %s", pause, error.detail, extra=about)
                return failure(position, error)._replace(result_bytes=0, retry_at=time.time() + pause)
            error = failures.given_up(error, attempts)
        if isinstance(error, Unavailable | StorageFull):  # These are for the operator to mend.
            log.warning("an item failed: %s", error.detail, extra=about)
        outcome = failure(position, error)
        self._quota.add(outcome.result_bytes)
        return outcome

    def _keep(self, parts: Sequence[Buffer]) -> dict[str, Any]:
        result = self._blobs.new_body(parts, self.new_blobs)
        self._blobs.persist([result["blob"]])
        return result

    def _gather(self, leased: Row) -> Outcome:
        """A table's result is its own description again, since a retry of the job needs that."""
        attempt, table = self._attempt(leased), Table.decode(self._blobs.body(leased))
        self._staged[leased["position"]] = write_table(table, self._lease.job, self._manager, attempt)
        return Outcome(leased["position"], 0, self._keep([table.encode()]))

    def _run(self, leased: Row) -> ItemResult:
        attempt = self._attempt(leased)
        ran = self._runner.run(document := self._document(leased), self, attempt)
        if (name := document.get("program")) and name not in self._versions:
            self._versions[name] = self._pinned(lambda name: self._pins.programs.row(name, "version")[0], name)
        return ran._replace(version=self._versions.get(name))

    def _attempt(self, leased: Row) -> Attempt:
        check_cancelled()
        position, heartbeat = leased["position"], self._heartbeat
        self._settings.enforce(
            "job_attempts", leased["attempts"], "the item's worker stopped each time, and this would be try {}"
        )
        return Attempt(
            f"{self._lease.job}-{position}",
            leased["token"],
            self._work(position),
            heartbeat.report,
            heartbeat.require_lease,
            self._require_folder,
            self._quota.require,
            self._space.require_scratch,
            self._between_chunks,
            self._admission.admit,
        )

    def _document(self, leased: Row) -> Any:
        def load() -> Any:
            return msgpack.decode(self._blobs.body(leased), TRUSTED)

        if leased["stem"] is None:
            return load()
        return each.Template(self._loads.get((leased["blob"],), load)).item(leased["file"], leased["stem"])

    def _between_chunks(self) -> None:
        self._ends = self._ends or self._began + max(_LONGEST, _OF_STARTING * (time.monotonic() - self._began))
        if time.monotonic() > self._ends:
            self._ends = time.monotonic() + _LONGEST / 4
            if self._heartbeat.is_awaited():
                raise Abandoned  # The item goes on from its chunks.

    def _work(self, position: int) -> StoragePath:
        return self._manager.work / f"{self._lease.job}/work/{position}"

    def _require_folder(self) -> None:
        if self._lease.is_foreign:
            raise Unavailable(
                "the item needs the tensors or programs of the data folder that accepted the job, "
                "and no server or worker is running on that folder"
            )


def failure(position: int, error: TensorOpsError) -> Outcome:
    return Outcome(position, len(encoded := failures.encode(error)), error=encoded)
