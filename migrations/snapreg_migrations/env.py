"""Runs migrations on the connection that `snapreg-server` has opened and locked."""

from alembic import context

from snapreg_migrations import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    render_as_batch=True,  # SQLite alters a table by copying it
)
context.run_migrations()
