"""The tables of a new database. Migrations bring an older one here; a test keeps the two alike."""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    String,
    Table,
    Text,
    text,
)

from snapreg_migrations import VERSION_TABLE

REVISION = "0003"  # the newest in migrations/

# As a primary key, SQLite's INTEGER is the row id itself and needs no index.
Number = BigInteger().with_variant(Integer(), "sqlite")
# Byte order on both databases.
Word = Text().with_variant(Text(collation="C"), "postgresql")

metadata = MetaData()

# Written out, since a database uses a partial index only if a query repeats its very condition.
# The `+ 0` keeps such a query off `snapshots_by_state`, where it would read a whole state.
IS_FINALIZED = text("state + 0 = 2")
NOT_FINALIZED = text("state + 0 <> 2")
IS_CLAIMED = text("state + 0 = 1 AND claim_id IS NOT NULL")
IS_OPEN = text("ended_at = 0")

# One row, as Alembic keeps it.
version = Table(
    VERSION_TABLE,
    metadata,
    Column("version_num", String(32)),
    PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc"),
)

# One row. Every writer locks it first, so writes happen one after another across all replicas.
status = Table(
    "status",
    metadata,
    Column("epoch", Word, primary_key=True),
    Column("revision", Number, nullable=False),
    Column("forgotten_revision", Number, nullable=False),  # events up to this one are gone
    Column("last_stamp", Number, nullable=False),
    Column("alive_at", Number, nullable=False),
    Column("resumed_at", Number, nullable=False),  # the end of the latest outage
    Column("skew", Number, nullable=False, server_default="0"),  # added to the wall clock
)

snapshots = Table(
    "snapshots",
    metadata,
    # Unique and rising, so it is also the order of lists and the key of their pages.
    Column("created_at", Number, primary_key=True, autoincrement=False),
    Column("id", Word, nullable=False),
    Column("graph_hash", Word, nullable=False),
    Column("volume", Word, nullable=False),
    Column("state", Number, nullable=False),
    Column("revision", Number, nullable=False),
    Column("execution_id", Word),
    Column("claim_id", Word),
    Column("body", LargeBinary, nullable=False),
    Column("is_part", Number, nullable=False, server_default="0"),
    Index("snapshots_by_id", "id", unique=True),
    # A row is in this or in `one_finalized_per_key`. Hashes arrive in no order, so an entry costs
    # a page to write, and most rows end up finalized.
    Index(
        "unfinalized_by_hash",
        "graph_hash",
        "created_at",
        sqlite_where=NOT_FINALIZED,
        postgresql_where=NOT_FINALIZED,
    ),
    Index("snapshots_by_state", "state", "is_part", "created_at"),
    Index(
        "one_finalized_per_key",
        "graph_hash",
        "volume",
        unique=True,
        sqlite_where=IS_FINALIZED,
        postgresql_where=IS_FINALIZED,
    ),
    Index(
        "one_claim_per_key",
        "graph_hash",
        "volume",
        unique=True,
        sqlite_where=IS_CLAIMED,
        postgresql_where=IS_CLAIMED,
    ),
    Index(
        "claims_by_execution",
        "execution_id",
        sqlite_where=IS_CLAIMED,
        postgresql_where=IS_CLAIMED,
    ),
)

# What a snapshot can be found by, such as "run:sweep7" or "label:split=train".
terms = Table(
    "terms",
    metadata,
    Column("term", Word, primary_key=True),
    Column("snapshot", Number, primary_key=True),
    sqlite_with_rowid=False,
)

file_lists = Table(
    "file_lists",
    metadata,
    Column("snapshot", Number, primary_key=True, autoincrement=False),
    Column("body", LargeBinary, nullable=False),
)

readers = Table(
    "readers",
    metadata,
    Column("snapshot", Number, primary_key=True),
    Column("run_id", Word, primary_key=True),
    Column("first_read_at", Number, nullable=False),
    Column("reuses", Number, nullable=False, server_default="1"),
    sqlite_with_rowid=False,
)

pins = Table(
    "pins",
    metadata,
    Column("snapshot", Number, primary_key=True),
    Column("execution_id", Word, primary_key=True),
    Index("pins_by_execution", "execution_id"),
    sqlite_with_rowid=False,
)

waiters = Table(
    "waiters",
    metadata,
    Column("graph_hash", Word, primary_key=True),
    Column("volume", Word, primary_key=True),
    Column("execution_id", Word, primary_key=True),
    Column("claim_id", Word, nullable=False),
    Column("began_at", Number, nullable=False),
    Column("stopped_at", Number, nullable=False),  # 0 while it waits
    Index("waiters_by_claim", "execution_id", "claim_id"),
    sqlite_with_rowid=False,
)

# Which parts of a dataset are done, so that a picture of them reads one row.
part_plans = Table(
    "part_plans",
    metadata,
    Column("id", Word, primary_key=True),
    Column("volume", Word, primary_key=True),
    Column("name", Word, nullable=False),
    Column("part_count", Number, nullable=False),
    Column("complete", Number, nullable=False),
    Column("updated_at", Number, nullable=False),
    Column("done", LargeBinary, nullable=False),
    Index("part_plans_by_update", "complete", "updated_at"),
)

# Running totals, so that an overview never scans the snapshots.
volumes = Table(
    "volumes",
    metadata,
    Column("volume", Word, primary_key=True),
    Column("finalized", Number, nullable=False),
    Column("bytes", Double, nullable=False),  # not an integer, so that no sum can overflow
    Column("hits", Number, nullable=False),
    Column("misses", Number, nullable=False),
    Column("saved_seconds", Double, nullable=False),
    sqlite_with_rowid=False,
)

events = Table(
    "events",
    metadata,
    Column("revision", Number, primary_key=True, autoincrement=False),
    Column("at", Number, nullable=False),
    Column("graph_hash", Word, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

answers = Table(
    "answers",
    metadata,
    Column("at", Number, primary_key=True, autoincrement=False),
    Column("request_id", Word, nullable=False),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("answers_by_request", "request_id", unique=True),
)

executions = Table(
    "executions",
    metadata,
    Column("started_at", Number, primary_key=True, autoincrement=False),
    Column("id", Word, nullable=False),
    Column("run_id", Word, nullable=False),
    Column("host", Word, nullable=False),
    Column("pid", Number, nullable=False),
    Column("lease", Number, nullable=False),
    Column("renewed_at", Number, nullable=False),
    Column("ended_at", Number, nullable=False),
    Index("executions_by_id", "id", unique=True),
    Index("executions_by_run", "run_id", "started_at"),
    Index("executions_by_end", "ended_at"),
)

runs = Table(
    "runs",
    metadata,
    Column("started_at", Number, primary_key=True, autoincrement=False),
    Column("id", Word, nullable=False),
    Index("runs_by_id", "id", unique=True),
)

handles = Table(
    "handles",
    metadata,
    Column("created_at", Number, primary_key=True, autoincrement=False),
    Column("identity", Word, nullable=False),
    Column("run_id", Word, nullable=False),
    Column("execution_id", Word, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("handles_by_identity", "identity", unique=True),
    Index("handles_by_run", "run_id", "created_at"),
)

timelines = Table(
    "timelines",
    metadata,
    Column("run_id", Word, primary_key=True),
    Column("process", Word, primary_key=True),  # empty for the whole run
    Column("updated_at", Number, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("timelines_by_update", "updated_at"),
)
