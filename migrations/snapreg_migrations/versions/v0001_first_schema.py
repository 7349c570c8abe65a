"""The first schema."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_TYPES: dict[type, Any] = {
    int: sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
    str: sa.Text().with_variant(sa.Text(collation="C"), "postgresql"),
    bytes: sa.LargeBinary(),
    float: sa.Double(),
}


def _table(name: str, key: list[str], /, *, clustered: bool = False, **columns: type) -> sa.Table:
    optional = {"execution_id", "claim_id"} if name == "snapshots" else set()
    return op.create_table(
        name,
        *(
            sa.Column(column, _TYPES[kind], nullable=column in optional, autoincrement=False)
            for column, kind in columns.items()
        ),
        sa.PrimaryKeyConstraint(*key),
        sqlite_with_rowid=not clustered,
    )


def _partial_index(name: str, columns: list[str], where: str, *, unique: bool) -> None:
    condition = sa.text(where)
    op.create_index(
        name,
        "snapshots",
        columns,
        unique=unique,
        sqlite_where=condition,
        postgresql_where=condition,
    )


def upgrade() -> None:
    counters = ["revision", "forgotten_revision", "last_stamp", "alive_at", "resumed_at"]
    status = _table("status", ["epoch"], clustered=False, epoch=str, **dict.fromkeys(counters, int))
    op.bulk_insert(status, [{"epoch": secrets.token_hex(8), **dict.fromkeys(counters, 0)}])

    _table(
        "snapshots",
        ["created_at"],
        created_at=int,
        id=str,
        graph_hash=str,
        volume=str,
        state=int,
        revision=int,
        execution_id=str,
        claim_id=str,
        body=bytes,
    )
    op.create_index("snapshots_by_id", "snapshots", ["id"], unique=True)
    op.create_index("snapshots_by_hash", "snapshots", ["graph_hash", "created_at"])
    op.create_index("snapshots_by_state", "snapshots", ["state", "created_at"])
    claimed = "state + 0 = 1 AND claim_id IS NOT NULL"
    _partial_index("one_finalized_per_key", ["graph_hash", "volume"], "state + 0 = 2", unique=True)
    _partial_index("one_claim_per_key", ["graph_hash", "volume"], claimed, unique=True)
    _partial_index("claims_by_execution", ["execution_id"], claimed, unique=False)

    _table("terms", ["term", "snapshot"], clustered=True, term=str, snapshot=int)
    _table("file_lists", ["snapshot"], snapshot=int, body=bytes)
    _table(
        "readers",
        ["snapshot", "run_id"],
        clustered=True,
        snapshot=int,
        run_id=str,
        first_read_at=int,
    )
    _table("pins", ["snapshot", "execution_id"], clustered=True, snapshot=int, execution_id=str)
    op.create_index("pins_by_execution", "pins", ["execution_id"])
    _table(
        "volumes",
        ["volume"],
        clustered=True,
        volume=str,
        finalized=int,
        bytes=float,
        hits=int,
        misses=int,
        saved_seconds=float,
    )

    _table("events", ["revision"], revision=int, at=int, graph_hash=str, body=bytes)
    _table("answers", ["at"], at=int, request_id=str, fingerprint=bytes, body=bytes)
    op.create_index("answers_by_request", "answers", ["request_id"], unique=True)

    _table(
        "executions",
        ["started_at"],
        started_at=int,
        id=str,
        run_id=str,
        host=str,
        pid=int,
        lease=int,
        renewed_at=int,
        ended_at=int,
    )
    op.create_index("executions_by_id", "executions", ["id"], unique=True)
    op.create_index("executions_by_run", "executions", ["run_id", "started_at"])
    op.create_index("executions_by_end", "executions", ["ended_at"])

    _table("runs", ["started_at"], started_at=int, id=str)
    op.create_index("runs_by_id", "runs", ["id"], unique=True)
    _table(
        "handles",
        ["created_at"],
        created_at=int,
        identity=str,
        run_id=str,
        execution_id=str,
        body=bytes,
    )
    op.create_index("handles_by_identity", "handles", ["identity"], unique=True)
    op.create_index("handles_by_run", "handles", ["run_id", "created_at"])
    _table("timelines", ["run_id"], run_id=str, updated_at=int, body=bytes)
    op.create_index("timelines_by_update", "timelines", ["updated_at"])
