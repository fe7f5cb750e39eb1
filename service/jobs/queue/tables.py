"""The queue's tables. A change here needs a migration. Times are Unix seconds."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    false,
    text,
)

metadata = MetaData()

_UNREAD = text("fetched_bytes < result_bytes")

jobs = Table(
    "tensorops_jobs",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("state", String(16), nullable=False),
    Column("total", Integer, nullable=False),
    Column("done", Integer, nullable=False, default=0),
    Column("failed", Integer, nullable=False, default=0),
    Column("result_bytes", BigInteger, nullable=False, default=0),
    Column("refs", JSON, nullable=False),  # by name, the description of each resident tensor that it reads
    Column("folder", String(32)),  # the data folder whose workers alone can run it, if any
    Column("created", Double, nullable=False),
    Column("started", Double),
    Column("served", Double, nullable=False, default=0),  # when a worker last took items: jobs take turns
    Column("finished", Double),
    Column("name", Text),
    Column("warnings", JSON),
    Column("input_bytes", BigInteger),  # what is kept for a retry; null if an earlier version did not keep it
    Column("namespace", String(64), nullable=False, server_default="default"),
    Column("allowance", JSON),  # the namespace's quota and roots, as of the submission
    Column("progressed", Double),  # when an item last ended or got further
    Column("fetched_bytes", BigInteger, nullable=False, server_default="0"),  # the part of `result_bytes` that was read
    Column("first_root", Text),  # where its relative paths start; if null, from the worker's first root
    Index("tensorops_jobs_by_finish", "finished"),
    Index("tensorops_jobs_by_turn", "namespace", "served"),
    Index("tensorops_jobs_unread", "namespace", sqlite_where=_UNREAD, postgresql_where=_UNREAD),
)

items = Table(
    "tensorops_items",
    metadata,
    Column("job", String(32), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("state", String(16), nullable=False, default="queued"),
    Column("is_small", Boolean, nullable=False),
    Column("token", Integer, nullable=False, default=0),  # rises with every lease, and fences off earlier holders
    Column("attempts", Integer, nullable=False, default=0),  # leases since it last made progress
    Column("worker", String(64)),
    Column("lease_end", Double),  # for a queued item, the time before which it is not tried again
    Column("fraction", Double, nullable=False, default=0),
    Column("result_bytes", BigInteger, nullable=False, default=0),  # 0 if it only says where the outputs went
    Column("payload", LargeBinary),  # or else a blob
    Column("result", LargeBinary),  # or else a blob; for an unfinished item, the error of its last try
    Column("file", Text),  # the file that `each` made it for
    Column("is_fetched", Boolean, nullable=False, server_default=false()),
    Index("tensorops_items_by_state", "state", "job", "position"),
)

keys = Table(
    "tensorops_keys",
    metadata,
    Column("key", String(255), primary_key=True),  # an idempotency key, or a data folder's `FolderLease`
    Column("fingerprint", LargeBinary, nullable=False),
    Column("reply", JSON, nullable=False),
    Column("expires", Double, nullable=False),
    Index("tensorops_keys_by_expiry", "expires"),
)
