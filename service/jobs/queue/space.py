"""Limits on what jobs take: places in the queue, the retention of results, the namespace's quota, and the disk."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from tensorops.schemas.errors import Overloaded, StorageFull
from tensorops.schemas.limits import KIB
from tensorops.service.keys import Caller
from tensorops.service.settings import Settings
from tensorops.service.shares import has_room
from tensorops.service.store.blobs.local import LARGEST_IN_ROW
from tensorops.service.store.files.disk import require_headroom
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.storage import OVERDRAFT, Storage

SMALL_RESULT = KIB  # about what an error, or an output with a `uri`, takes; no quota ever refuses one

_RETAINED = "result_bytes + CASE state WHEN 'failed' THEN coalesce(input_bytes, 0) ELSE 0 END"
_IS_READ = "finished IS NOT NULL AND fetched_bytes > 0 AND fetched_bytes = result_bytes"
_GIVING_WAY = "state = 'failed', finished"  # A failed job goes last, since it could be retried.


class Space(NamedTuple):
    storage: Storage
    settings: Settings
    remove: Callable[[str], None]
    """Removes a job of the namespace."""

    def require_places(self, caller: Caller, count: int) -> None:
        waiting, most = self._by_namespace("total - done - failed", "finished IS NULL"), self.settings.max_queued_items
        if waiting and not has_room(caller, count, most, waiting.total(), own := waiting[caller.namespace]):
            raise Overloaded(
                f"the queue has no room for the job: {own:,} of your items are waiting, "
                f"and {most:,} may in all namespaces (TENSOROPS_MAX_QUEUED_ITEMS); try again later"
            )

    def require_results_read(self) -> None:
        """Refuses a new job while the namespace has more than its part in jobs with unread results."""
        held = self._by_namespace(_RETAINED, "fetched_bytes < result_bytes")
        if (own := held[self.storage.namespace]) > (limit := self._part_of(held)):
            raise StorageFull(
                f"your jobs with unread results take {own:,} bytes, over the "
                f"{limit:,} that the namespace may keep (TENSOROPS_JOB_RETENTION_BYTES); "
                "fetch all of a job's results or delete it, and then submit again"
            )

    def room_for_results(self) -> int:
        """How many more bytes the results of the namespace's unfinished jobs may take. It can be negative."""
        held = self._by_namespace("result_bytes", "finished IS NULL")
        return self._part_of(held) - held[self.storage.namespace]

    def make_room(self, nbytes: int) -> int:
        """In the quota, for which read jobs give way, and then replaced versions. Gives the room that there is."""
        read = f"SELECT id FROM tensorops_jobs WHERE namespace = $1 AND {_IS_READ} ORDER BY {_GIVING_WAY} LIMIT 1"
        while (room := min(self.storage.room()) + OVERDRAFT) < nbytes:
            if found := self.storage.database.query(read, self.storage.namespace):
                self.remove(found[0][0])
            elif not self.storage.give_way(nbytes - room):
                raise self.storage.refusal(nbytes)
        return room

    def require_scratch(self, nbytes: int) -> None:
        """Chunks last only while their item runs, so the common quota, which could be far smaller, is not for them."""
        if nbytes > (room := self.storage.room()[0] + OVERDRAFT) and not self.storage.give_way(nbytes - room):
            problem = f"the item's chunks would take {nbytes:,} bytes"
            raise StorageFull(f"{problem}, and the namespace's quota has room for {max(room, 0):,}")

    def require_disk(self, in_rows: int, in_blobs: int = 0) -> None:
        if nbytes := 2 * in_rows * (not self.storage.database.is_remote) + in_blobs:  # SQLite's log has rows first.
            with storage_errors():
                require_headroom(self.settings.data_dir, nbytes)

    def expired(self) -> list[tuple[str, str]]:
        """The id and namespace of each finished job that is too old, or that has been read and must give way."""
        held, most, due = self._by_namespace(_RETAINED, f"{_RETAINED} > 0"), self.settings.job_retention_bytes, []
        sql = f"""SELECT id, namespace, {_RETAINED}, finished < $1 AS is_old FROM tensorops_jobs
            WHERE finished < $1 OR {_IS_READ if held.total() > most else "FALSE"} ORDER BY is_old DESC, {_GIVING_WAY}"""
        for job, namespace, size, is_old in self.storage.database.query(sql, time.time() - self.settings.job_retention):
            if is_old or (held.total() > most and held[namespace] > most // len(held)):
                due.append((job, namespace))
                held[namespace] -= size
        return due

    def _part_of(self, held: Mapping[str, int]) -> int:
        """Of the retention: what the others leave, and at least an equal part."""
        others = [size for namespace, size in held.items() if namespace != self.storage.namespace]
        return max((most := self.settings.job_retention_bytes) - sum(others), most // (len(others) + 1))

    def _by_namespace(self, amount: str, where: str) -> Counter[str]:
        sql = f"SELECT namespace, sum({amount}) FROM tensorops_jobs WHERE {where} GROUP BY namespace"
        return Counter({namespace: int(total) for namespace, total in self.storage.database.query(sql)})


class ResultQuota:
    """Counts the results of one lease against those limits."""

    def __init__(self, space: Space) -> None:
        self._space, self._retained = space, cache(space.room_for_results)
        self._earlier = cache(space.storage.database.bytes_to_come)
        self._added = self._in_rows = self._room = 0

    def is_used_up(self) -> bool:
        """Whether the disk has no room even for a small result."""
        try:
            self._space.require_disk(self._in_rows + SMALL_RESULT, self._earlier())
        except StorageFull:
            return True
        return False

    def require(self, nbytes: int) -> None:
        """The result that takes the total past the retention is still kept. A retention of 0 sets no limit here."""
        if nbytes <= SMALL_RESULT:
            return
        if (most := self._space.settings.job_retention_bytes) and self._added > self._retained():
            raise StorageFull(
                f"the results of unfinished jobs are over the quota of {most:,} bytes "
                "(TENSOROPS_JOB_RETENTION_BYTES); give large outputs a uri"
            )
        if self._added + nbytes > self._room:
            self._room = self._space.make_room(self._added + nbytes)
        is_large = nbytes > LARGEST_IN_ROW
        self._space.require_disk(self._in_rows + nbytes * (not is_large), self._earlier() + nbytes * is_large)

    def add(self, nbytes: int) -> None:
        self._added += nbytes
        self._in_rows += nbytes * (nbytes <= LARGEST_IN_ROW)
