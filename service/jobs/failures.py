"""The retry policy for a job's items.

A failure is transient if something that the item needs cannot be reached, or an input changed under it. The item then
waits, for longer each time, with the reason on its job, and fails once it has had `job_attempts` tries without
progress. Any other failure is permanent, and fails the item at once.
"""

from typing import Any

from tensorops.schemas.codecs import joined, msgpack
from tensorops.schemas.errors import Conflict, StorageFull, TensorOpsError, Unavailable
from tensorops.schemas.limits import TRUSTED

NO_ROOM = b""
"""Recorded instead of an encoded error when the disk is full."""

_MOST_DOUBLINGS = 6


class InputChanged(Conflict):
    """A file was replaced or written to while the item read it."""


class Unusable(Unavailable):
    """Something that the item needs can be reached, but is damaged, or cannot work as it is set up."""


def damaged(sign: Exception) -> Unusable:
    return Unusable(f"the job's stored data is damaged ({sign}); submit the job again")


def is_transient(error: TensorOpsError) -> bool:
    return isinstance(error, Unavailable | InputChanged) and not isinstance(error, Unusable)


def pause_after(attempts: int, lease_seconds: float) -> float:
    """Exponential backoff, in seconds, starting at half a lease."""
    return lease_seconds / 2 * (1 << min(attempts - 1, _MOST_DOUBLINGS))


def given_up(error: TensorOpsError, attempts: int) -> TensorOpsError:
    return type(error)(f"{error.detail}; gave up after try {attempts} (TENSOROPS_JOB_ATTEMPTS)", error.loc)


def encode(error: TensorOpsError) -> bytes:
    """Encodes an error for the item's row. It is never a blob, so it can be recorded while the object store is down."""
    return bytes(joined(msgpack.encode({"error": error.to_problem()})))


def decode(result: bytes) -> dict[str, Any]:
    """Returns the problem details that `encode` stored."""
    if result == NO_ROOM:
        return StorageFull("the disk is full, so there was no room for the item's result").to_problem()
    return dict(msgpack.decode(result, TRUSTED)["error"])
