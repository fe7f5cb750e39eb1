"""What one worker process holds for as long as it serves."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from itertools import count
from weakref import WeakKeyDictionary

from tensorops.ops import cancellation
from tensorops.ops.engine import Engine
from tensorops.schemas.errors import InvalidRequest, TensorOpsError, Unavailable
from tensorops.service.admission import Admission
from tensorops.service.committer import Committer
from tensorops.service.extras import require_extras
from tensorops.service.jobs.workers.supervisor import Supervisor
from tensorops.service.keys import Caller, Keys
from tensorops.service.pacing import Pacer
from tensorops.service.replay.request_cache import RequestCache
from tensorops.service.settings import Settings
from tensorops.service.store import replies
from tensorops.service.store.files.locks import locked
from tensorops.service.store.folder import backup
from tensorops.service.store.folder.opening import SERVING, DataFolder
from tensorops.service.store.programs.stored import Programs
from tensorops.service.store.storage import Storage
from tensorops.service.store.tensors.checkpoints import checkpoint_all
from tensorops.service.store.tensors.residents import Tensors
from tensorops.service.telemetry.metrics import Metrics, Sample
from tensorops.service.telemetry.requests import Telemetry
from tensorops.service.warming import Warming

log = logging.getLogger("tensorops.store")

_TIDY_SECONDS = 1
_TIDIES_PER_RECLAIM = 10
_TIDIES_PER_USAGE = 60
_TIDIES_PER_SWEEP = 600
_PEER_SECONDS = 0.2
_CHECKPOINT_SECONDS = 0.5
_CHECKPOINTS_PER_THOROUGH_ONE = 120


class Service:
    def __init__(self, settings: Settings) -> None:
        require_extras(settings)
        self.settings = settings
        self.metrics = Metrics()
        self.engine = Engine(settings, on_compiled=lambda outcome: self.metrics.compiles.labels(outcome).inc())
        self.telemetry = Telemetry(settings, self.metrics)
        self.admission = Admission(settings, self.metrics)
        self.request_cache = RequestCache()
        self.keys = Keys(settings)
        with contextlib.suppress(Unavailable):  # A worker that is started again must outlast a broken keys file.
            self.require_keys()
        self.folder = folder = DataFolder(settings)
        folder.claim()
        self.tensors = Tensors(folder.store, settings.data_dir)
        self.programs = Programs(self.tensors, settings.data_dir, self.engine)
        self._stores: WeakKeyDictionary[Caller, tuple[Tensors, Programs]] = WeakKeyDictionary()
        self.committer = Committer(self.admission)
        self.jobs = Supervisor(settings, self.engine, folder, self.tensors)
        self.metrics.sample(self._resident_samples)
        self.metrics.sample(self._gpu_samples)
        self.metrics.sample(self.jobs.samples)
        self.warm = threading.Event()
        self._stopping = cancellation.Event()
        self.pacer = Pacer(lambda: self.telemetry.last_call, settings.deadline / 4)
        self.warming = Warming(settings, folder, self.programs, self.pacer, self._stopping)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        threading.Thread(target=self._warm_up, name="tensorops-warm-up", daemon=True).start()
        chores = [
            threading.Thread(target=self._repeat, args=each, name="tensorops-tidy", daemon=True)
            for each in (
                (self._watch, _TIDY_SECONDS),
                (self._tidy, _TIDY_SECONDS),
                (self._checkpoint, _CHECKPOINT_SECONDS),
                *([(self._attend, _PEER_SECONDS)] if self.warming.peers else []),
                *((partial(self._collect, each), _TIDY_SECONDS) for each in {self.folder.store, self.folder.queue}),
            )
        ]
        for chore in chores:
            chore.start()
        self.jobs.start()
        await asyncio.to_thread(self.warm.wait, 0.5)  # With a warm cache, the first probe then already says ready.
        try:
            serving = locked(self.settings.data_dir / SERVING, "`tensorops share`", shared=True)
            with contextlib.nullcontext() if self.settings.shared_store else serving:
                yield
        finally:
            self._stopping.set()
            await asyncio.to_thread(self.jobs.stop)
            await self.committer.close()
            for chore in chores:
                await asyncio.to_thread(chore.join)
            if self.warming.peers:
                await asyncio.to_thread(self.warming.peers.leave)
            await asyncio.to_thread(self.admission.close)
            self.folder.close()
            if self.telemetry.tracer:
                await asyncio.to_thread(self.telemetry.tracer.close)

    def stores_of(self, caller: Caller) -> tuple[Tensors, Programs]:
        if (found := self._stores.get(caller)) is None:
            tensors = self.tensors.within(caller.namespace, caller.allowance.max_bytes)
            found = self._stores[caller] = tensors, self.programs.within(tensors.storage)
        return found

    def require_keys(self) -> None:
        """Raise `Unavailable` if the keys file cannot be used. Anyone may see that, so it quotes nothing. It blocks."""
        try:
            self.keys.reload()
        except InvalidRequest:
            raise Unavailable("the keys file cannot be used; the log and `tensorops keys list` say why") from None

    def require_stores(self, *, own_only: bool) -> None:
        """Raise `Unavailable` if a store cannot be written to. It blocks."""
        if not self.settings.shared_store:
            self.folder.store.require_reachable()
        if not own_only:
            self.jobs.manager().queue.require_reachable()

    def _warm_up(self) -> None:
        self.engine.devices.warm_up()
        cancellation.abandoned.set(self._stopping)
        try:
            self.programs.warm_up_lately_used()
        except cancellation.Abandoned:
            return
        except Exception:  # The programs' own calls will report it.
            log.exception("a stored program could not be warmed up")
        self.warm.set()

    def _repeat(self, chore: Callable[[int], None], seconds: float) -> None:
        reported = set[str]()
        cancellation.abandoned.set(self._stopping)
        for turn in count():
            try:
                chore(turn)
            except cancellation.Abandoned:
                return
            except Exception as error:  # Nothing would start this thread again.
                if str(error) not in reported:
                    is_bug = not isinstance(error, TensorOpsError)
                    log.error("upkeep failed: %s", error, exc_info=is_bug)
                reported.add(str(error))
            if (turn + 1) % _TIDIES_PER_SWEEP == 0:
                reported.clear()
            if self._stopping.wait(seconds):
                return

    def _watch(self, turn: int) -> None:
        """It needs no store, so no outage holds it up."""
        self.metrics.flush()
        self.pacer.collect_if_due()
        if turn % _TIDIES_PER_USAGE == 0:
            self.telemetry.log_usage()
        self.keys.reload()

    def _attend(self, turn: int) -> None:
        self.warming.attend_to_peers()

    def _tidy(self, turn: int) -> None:
        self.tensors.contents.tidy()
        if self.programs.tidy():
            self.pacer.collect_later()
        self.engine.devices.forget_removed()
        self.tensors.expire()
        if turn % _TIDIES_PER_SWEEP == 0:
            backup.remove_leftovers(self.settings.data_dir)

    def _collect(self, storage: Storage, turn: int) -> None:
        """Each storage has a thread of its own, so that an outage of one leaves the other cared for."""
        replies.expire(storage)
        if turn % _TIDIES_PER_SWEEP == 0:
            storage.blobs.sweep()
        if turn % _TIDIES_PER_RECLAIM == 0:
            storage.database.reclaim()
        storage.blobs.tidy()

    def _checkpoint(self, turn: int) -> None:
        if not self.settings.shared_store:  # Its blobs never change.
            checkpoint_all(self.tensors, is_thorough=turn % _CHECKPOINTS_PER_THOROUGH_ONE == 0)

    def _gpu_samples(self) -> Iterator[Sample]:
        for device, memory in self.engine.devices.gpu_memory().items():
            for kind, nbytes in memory.items():
                labels = (("device", device), ("kind", kind))
                yield Sample("gpu_memory_bytes", "A GPU's memory, and this worker's part in it", nbytes, labels)

    def _resident_samples(self) -> Iterator[Sample]:
        tensors, nbytes = self.folder.store.totals()
        yield Sample("resident_tensors", "Resident tensors", tensors)
        yield Sample("resident_bytes", "Bytes that count toward the quota", nbytes)
        yield Sample("resident_quota_bytes", "The quota for all namespaces", self.folder.store.quota)
