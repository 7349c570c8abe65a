"""Consistent copies of a SQLite file, which appear under their name whole or not at all."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from snapreg._storage.permissions import fsync
from snapreg_server.errors import SetupError
from snapreg_server.store.dialects import Sqlite


def back_up(source: Sqlite, target: Path) -> None:
    with new_file(target) as draft:
        copy(source, draft)


def copy(source: Sqlite, target: Path) -> None:
    """Reads in one transaction, and read-only, so it neither blocks a server nor checkpoints."""
    if not source.path.is_file() or not source.path.stat().st_size:
        raise SetupError(f"there is no database at {source}")
    source.check()
    try:
        with closing(source.connect(writer=False)) as connection:
            connection.execute("PRAGMA busy_timeout = 10000")
            [(verdict,)] = connection.execute("PRAGMA integrity_check(1)").fetchall()
            if verdict != "ok":
                raise SetupError(f"{source} is damaged: {verdict}")
            target.touch(0o600)
            with closing(sqlite3.connect(target)) as duplicate:
                connection.backup(duplicate)
                duplicate.execute("PRAGMA journal_mode = DELETE")  # so that it is one file
    except sqlite3.DatabaseError as error:
        raise SetupError(f"cannot copy {source}: {error}") from None


@contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """Yields a path to write a database at, which then becomes `target`."""
    if os.path.lexists(target):
        raise SetupError(f"{target} already exists. Move it away, or choose another name.")
    for journal in (Path(f"{target}-wal"), Path(f"{target}-journal")):
        # SQLite would replay it into the new file, and it may hold the old one's last writes.
        if journal.exists() and journal.stat().st_size:
            raise SetupError(f"{journal} is part of an earlier database. Move it away too.")
    try:
        with tempfile.TemporaryDirectory(prefix=".snapreg-partial-", dir=target.parent) as scratch:
            draft = Path(scratch, "draft.db")
            yield draft
            fsync(draft)
            os.link(draft, target)  # unlike a rename, it never replaces a file
        fsync(target.parent)
    except OSError as error:
        raise SetupError(f"cannot write {target}: {error.strerror}") from None
