"""The Alembic history of snapreg's schema. Revisions import no application code."""

# Our own name, so that a PostgreSQL database can also hold another program's Alembic history.
VERSION_TABLE = "snapreg_version"
