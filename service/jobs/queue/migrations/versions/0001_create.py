"""Jobs, their items, and idempotency keys."""

import sqlalchemy as sql
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "tensorops_jobs",
        sql.Column("id", sql.String(32), primary_key=True),
        sql.Column("state", sql.String(16), nullable=False),
        *(sql.Column(name, sql.Integer, nullable=False) for name in ("total", "done", "failed")),
        sql.Column("result_bytes", sql.BigInteger, nullable=False),
        sql.Column("refs", sql.JSON, nullable=False),
        sql.Column("folder", sql.String(32)),
        *(sql.Column(name, sql.Double, nullable=False) for name in ("created", "served")),
        *(sql.Column(name, sql.Double) for name in ("started", "finished")),
    )
    op.create_index("tensorops_jobs_by_finish", "tensorops_jobs", ["finished"])
    op.create_table(
        "tensorops_items",
        sql.Column("job", sql.String(32), primary_key=True),
        sql.Column("position", sql.Integer, primary_key=True),
        sql.Column("state", sql.String(16), nullable=False),
        sql.Column("is_small", sql.Boolean, nullable=False),
        *(sql.Column(name, sql.Integer, nullable=False) for name in ("token", "attempts")),
        sql.Column("worker", sql.String(64)),
        sql.Column("lease_end", sql.Double),
        sql.Column("fraction", sql.Double, nullable=False),
        sql.Column("result_bytes", sql.BigInteger, nullable=False),
        *(sql.Column(name, sql.LargeBinary) for name in ("payload", "result")),
    )
    op.create_index("tensorops_items_by_state", "tensorops_items", ["state", "job", "position"])
    op.create_table(
        "tensorops_keys",
        sql.Column("key", sql.String(255), primary_key=True),
        sql.Column("fingerprint", sql.LargeBinary, nullable=False),
        sql.Column("reply", sql.JSON, nullable=False),
        sql.Column("expires", sql.Double, nullable=False),
    )
    op.create_index("tensorops_keys_by_expiry", "tensorops_keys", ["expires"])
