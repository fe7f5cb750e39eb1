"""Limits on the space that jobs take: free disk, the size of a database row, and the retention quota."""

from tensorops.schemas.errors import LimitExceeded, StorageFull
from tensorops.schemas.limits import KIB
from tensorops.service.jobs.blobs import Blobs
from tensorops.service.jobs.queue.job_store import JobStore
from tensorops.service.settings import Settings
from tensorops.service.store.paths import own_storage, require_headroom

SMALL_RESULT = KIB  # about what an error, or an output with a `uri`, takes; the quota never refuses one

_LARGEST_ROW = 999_000_000  # Neither database takes a row of much over 1 GB.


def require_room_for_rows(settings: Settings, nbytes: int) -> None:
    if settings.database_url is None:
        with own_storage():
            require_headroom(settings.data_dir, 2 * nbytes)  # SQLite writes them to its log first.


class ResultQuota:
    """Counts the results of one lease against those limits."""

    def __init__(self, settings: Settings, store: JobStore, blobs: Blobs) -> None:
        self._settings, self._store, self._blobs = settings, store, blobs
        self._room: int | None = None
        self._added = self._in_rows = 0

    def is_used_up(self) -> bool:
        """Whether the disk has no room even for a small result."""
        try:
            require_room_for_rows(self._settings, self._in_rows + SMALL_RESULT)
        except StorageFull:
            return True
        return False

    def require(self, nbytes: int) -> None:
        """The result that takes the total past the quota is still kept. A quota of 0 sets no limit here."""
        if nbytes <= SMALL_RESULT:
            return
        quota = self._settings.job_retention_bytes
        if self._room is None:
            self._room = self._store.room_for_results(quota)
        if quota and self._added > self._room:
            raise StorageFull(
                f"the results of unfinished jobs are over the quota of {quota:,} bytes "
                "(TENSOROPS_JOB_RETENTION_BYTES); give large outputs a uri"
            )
        if nbytes <= self._blobs.largest_in_row:
            if nbytes > _LARGEST_ROW:
                raise LimitExceeded(
                    f"the result takes {nbytes:,} bytes, and the database keeps at most {_LARGEST_ROW:,}; "
                    "give it a uri, or set TENSOROPS_OBJECT_STORE"
                )
            require_room_for_rows(self._settings, self._in_rows + nbytes)

    def add(self, nbytes: int, *, in_row: bool) -> None:
        self._added += nbytes
        self._in_rows += nbytes if in_row else 0
