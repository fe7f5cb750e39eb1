"""The warm-ups of stored programs that no change of this worker's own asks for: for probes, and for other workers."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from weakref import WeakSet

from tensorops.ops import cancellation
from tensorops.ops.programs import Program
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.inputs import split_version
from tensorops.service.pacing import Pacer
from tensorops.service.settings import Settings
from tensorops.service.store.folder.opening import DataFolder
from tensorops.service.store.programs.peers import Peers
from tensorops.service.store.programs.stored import Programs
from tensorops.service.store.waiting import in_background

log = logging.getLogger("tensorops.programs")


class Warming:
    def __init__(
        self, settings: Settings, folder: DataFolder, programs: Programs, pacer: Pacer, stopping: cancellation.Event
    ) -> None:
        self._settings, self._programs, self._pacer, self._stopping = settings, programs, pacer, stopping
        is_alone = settings.workers == 1 and not settings.shared_store
        self.peers = None if is_alone else Peers(folder.store.database, folder.identity)
        self._ready: WeakSet[Program] = WeakSet()  # in all the workers of this node
        self._by_namespace: dict[str, Future[None]] = {}
        self._lock = threading.Lock()

    def attend_to_peers(self) -> None:
        if self.peers:
            self.peers.attend(lambda revision: self._unattended(partial(self._programs.warm_up_anywhere, revision)))

    def is_ready(self, programs: Programs, reference: str) -> bool:
        return bool((found := programs.find(reference)) and found.program in self._ready)

    def make_ready(self, programs: Programs, reference: str) -> None:
        """Blocks until a version runs at full speed in every worker behind this port."""
        loaded = programs.get(reference)
        if programs.warm_up(split_version(reference)[0], loaded.revision) and self.peers and self._settings.workers > 1:
            self.peers.ask_to_warm_up(loaded.revision, self._settings.deadline / 2, only_this_node=True)
        self._ready.add(loaded.program)

    def start(self, programs: Programs, versions: Sequence[tuple[str, str]]) -> Future[None]:
        """Warms these names and revisions up in turn, unless the namespace's last list is still being worked on."""

        def warm_up_all() -> None:
            for name, revision in versions:
                self._unattended(partial(programs.warm_up, name, revision))

        with self._lock:
            if not (running := self._by_namespace.get(namespace := programs.storage.namespace)) or running.done():
                running = self._by_namespace[namespace] = in_background(warm_up_all)
        return running

    def _unattended(self, warm_up: Callable[[], object]) -> None:
        """The program's own calls will report an error too."""
        cancellation.abandoned.set(self._stopping)
        try:
            cancellation.check_cancelled()
            self._pacer.run(warm_up)
        except cancellation.Abandoned:
            return
        except Exception as error:
            is_bug = not isinstance(error, TensorOpsError)
            log.error("a stored program could not be warmed up: %s", "a bug" if is_bug else error, exc_info=is_bug)
