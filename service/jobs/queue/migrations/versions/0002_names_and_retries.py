"""A job's name, warnings, namespace and last progress; what a retry needs; and the file that an item was made for."""

import sqlalchemy as sql
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("tensorops_jobs", sql.Column("name", sql.Text))
    op.add_column("tensorops_jobs", sql.Column("warnings", sql.JSON))
    op.add_column("tensorops_jobs", sql.Column("input_bytes", sql.BigInteger))
    op.add_column("tensorops_jobs", sql.Column("namespace", sql.String(64), nullable=False, server_default="default"))
    op.add_column("tensorops_jobs", sql.Column("allowance", sql.JSON))
    op.add_column("tensorops_jobs", sql.Column("progressed", sql.Double))
    op.create_index("tensorops_jobs_by_turn", "tensorops_jobs", ["namespace", "served"])
    op.add_column("tensorops_items", sql.Column("file", sql.Text))
    # Until now, an item lost its payload when it failed.
    op.execute("UPDATE tensorops_jobs SET input_bytes = 0 WHERE finished IS NULL AND failed = 0")
