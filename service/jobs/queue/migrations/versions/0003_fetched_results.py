"""Which results have been fetched, and where a job's relative paths start. Earlier results count as unread."""

import sqlalchemy as sql
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("tensorops_jobs", sql.Column("fetched_bytes", sql.BigInteger, nullable=False, server_default="0"))
    op.add_column("tensorops_jobs", sql.Column("first_root", sql.Text))
    op.add_column("tensorops_items", sql.Column("is_fetched", sql.Boolean, nullable=False, server_default=sql.false()))
    unread = sql.text("fetched_bytes < result_bytes")
    op.create_index(
        "tensorops_jobs_unread", "tensorops_jobs", ["namespace"], sqlite_where=unread, postgresql_where=unread
    )
