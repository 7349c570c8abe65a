"""Migrations make the schema that the statements expect, and upgrade it safely."""

import shutil
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

import snapreg_migrations
from snapreg.v1.resources_pb2 import File, FileList
from snapreg_server.store import schema, tables
from snapreg_server.store.dialects import dialect_for
from snapreg_server.testing import Server
from tests.support.calls import done
from tests.support.maintenance import fails, rows, sql, succeeds

NEXT_REVISION = """
import sqlalchemy as sa
from alembic import op

revision = "next"
down_revision = {head!r}

def upgrade():
    op.create_table("notes", sa.Column("snapshot", sa.Text))
    op.execute("INSERT INTO notes SELECT id FROM snapshots")
    op.execute({last_step!r})
"""


def described(connection):
    """Columns, keys and indexes with their conditions, as the database reports them."""
    found = inspect(connection)

    def in_words(part):
        options = part.pop("dialect_options", {})
        return {name: str(value) for name, value in (part | options).items()}

    return {
        table: {
            "columns": [in_words(column) for column in found.get_columns(table)],
            "key": found.get_pk_constraint(table)["constrained_columns"],
            "indexes": {index["name"]: in_words(index) for index in found.get_indexes(table)},
            "without rowid": connection.dialect.name == "sqlite"
            and connection.exec_driver_sql(f"PRAGMA table_list({table})").one().wr,
        }
        for table in found.get_table_names()
    }


def test_migrations_match_the_tables(database):
    scripts = ScriptDirectory(Path(snapreg_migrations.__file__).parent)
    assert scripts.get_current_head() == tables.REVISION
    with schema.locked(dialect_for(database)) as connection:
        schema.migrate(connection)
        migrated = described(connection)
        counters = connection.execute(tables.status.select()).one()[1:]
        tables.metadata.drop_all(connection)
    succeeds("migrate", database)
    with schema.locked(dialect_for(database)) as connection:
        assert described(connection) == migrated
        assert connection.execute(tables.status.select()).one()[1:] == counters
    assert "= 2" in str(migrated["snapshots"]["indexes"]["one_finalized_per_key"])


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Turns this snapreg into a later one, which has one more revision."""

    def release(last_step="SELECT 1"):
        head = tables.REVISION
        scripts = shutil.copytree(Path(snapreg_migrations.__file__).parent, tmp_path / "scripts")
        script = NEXT_REVISION.format(head=head, last_step=last_step)
        (scripts / "versions" / "next.py").write_text(script)
        monkeypatch.setattr(schema, "MIGRATIONS", str(scripts))
        monkeypatch.setattr(tables, "REVISION", "next")
        return head

    return release


def with_one_snapshot(database):
    with Server(str(database)) as server:
        return server.client().register(done("h"))


@pytest.mark.parametrize("command", ["serve", "migrate"])
def test_an_upgrade_keeps_the_data_and_backs_a_file_up(database, command, release, tmp_path):
    snapshot = with_one_snapshot(database)
    succeeds("migrate", database)
    before = rows(database)
    assert not list(tmp_path.glob("*.bak"))
    old = release()
    if command == "migrate":
        assert "has schema next" in succeeds("migrate", database)
    with Server(database) as server:
        assert server.client().lookup("h") == snapshot
    assert sql(database, "SELECT * FROM notes") == [(snapshot.id,)]
    if database.startswith("sqlite"):
        (backup,) = tmp_path.glob(f"snapreg.db.schema-{old}.*.bak")
        assert rows(backup) == before
        assert sql(backup, "SELECT * FROM snapreg_version") == [(old,)]


def test_file_lists_from_an_older_schema_are_whole(database):
    files = [File(path="x" * length, size=length) for length in (1, 125, 126, 127, 128, 4000)]
    with Server(database) as server:
        snapshot = server.client().register(done("h"), files=files)
    old = FileList(files=files).SerializeToString().hex()
    literal = f"x'{old}'" if database.startswith("sqlite") else f"'\\x{old}'"
    sql(database, f"UPDATE file_lists SET body = {literal}")
    for undo in [
        "ALTER TABLE status DROP COLUMN skew",
        "ALTER TABLE readers DROP COLUMN reuses",
        "DROP INDEX snapshots_by_state",
        "ALTER TABLE snapshots DROP COLUMN is_part",
        "CREATE INDEX snapshots_by_state ON snapshots (state, created_at)",
        "DROP TABLE waiters",
        "DROP TABLE part_plans",
    ]:
        sql(database, undo)
    sql(database, "UPDATE snapreg_version SET version_num = '0002'")
    with Server(database) as server:
        found = server.client().get_snapshot(snapshot.id, files=True)
    assert list(found.snapshot.files) == files


def test_a_failed_upgrade_changes_nothing(database, release, tmp_path):
    with_one_snapshot(database)
    before = rows(database)
    old = release("SELECT * FROM nowhere")
    assert "nowhere" in fails("migrate", database)
    assert rows(database) == before
    assert sql(database, "SELECT * FROM snapreg_version") == [(old,)]
    sql(database, "CREATE TABLE notes (free TEXT)")
    assert not list(tmp_path.glob("*.bak"))


def test_an_older_backup_is_upgraded_on_a_copy(database, release, tmp_path):
    backup = tmp_path / "backup.db"
    snapshot = with_one_snapshot(tmp_path / "old.db")
    succeeds("backup", tmp_path / "old.db", backup)
    before = backup.read_bytes()
    release()
    succeeds("restore", database, backup)
    assert sql(database, "SELECT * FROM snapreg_version") == [("next",)]
    assert sql(database, "SELECT * FROM notes") == [(snapshot.id,)]
    assert backup.read_bytes() == before
