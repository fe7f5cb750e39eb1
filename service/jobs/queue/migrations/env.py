"""Alembic's entry point. `connect` runs it, on a connection that holds the lock on the schema."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="tensorops_version")
context.run_migrations()
