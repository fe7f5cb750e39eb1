"""Keeping a lease while its items run."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from tensorops.ops import cancellation
from tensorops.ops.cancellation import Abandoned
from tensorops.schemas.errors import StorageFull, Unavailable
from tensorops.service.jobs.queue.leases import Lease, Leases

log = logging.getLogger("tensorops.jobs")

Returned = TypeVar("Returned")

_HEARTBEAT = 0.25  # also how soon a worker learns that its job is cancelled
_RETRY = 1.0


class Heartbeat:
    """Renews a lease and reports progress. If the lease is lost, the work stops at its next check."""

    def __init__(
        self, leases: Leases, lease: Lease, stopping: threading.Event, renew_folder: Callable[[], None]
    ) -> None:
        self._leases, self._lease, self._stopping, self.fraction = leases, lease, stopping, 0.0
        self._renew_folder = renew_folder
        self._lost, self._ended = cancellation.Event(), cancellation.Event()

    def report(self, fraction: float) -> None:
        self.fraction = fraction if len(self._lease.items) == 1 else 0

    def require_lease(self) -> None:
        if not retrying(partial(self._leases.renew, self._lease, self.fraction), self._stopping):
            raise Abandoned

    def is_awaited(self) -> bool:
        """Whether another namespace is waiting for a worker. If so, the progress until now has been recorded."""
        with suppress(Unavailable):
            return self._leases.is_awaited(self._lease.submitter.namespace) and self._leases.renew(
                self._lease, self.fraction
            )
        return False

    @contextmanager
    def beating(self) -> Iterator[None]:
        thread = threading.Thread(target=self._beat, name="tensorops-heartbeat", daemon=True)
        token = cancellation.abandoned.set(self._lost)
        thread.start()
        try:
            yield
        finally:
            self._ended.set()
            thread.join()
            cancellation.abandoned.reset(token)

    def _beat(self) -> None:
        cancellation.abandoned.set(self._ended)
        while not self._ended.wait(min(_HEARTBEAT, self._leases.seconds / 4)):
            with suppress(Unavailable, StorageFull, Abandoned):  # The lease may yet outlast the outage.
                if not self._leases.renew(self._lease, self.fraction):
                    self._lost.set()
                self._renew_folder()
            if self._stopping.is_set():
                self._lost.set()


def retrying(action: Callable[[], Returned], stopping: threading.Event) -> Returned:
    """Retries until the queue's database is back. Its outages do not count toward any item's attempts."""
    while True:
        try:
            return action()
        except Unavailable as error:
            log.warning("jobs wait: %s", error.detail)
            if stopping.wait(_RETRY):
                raise
