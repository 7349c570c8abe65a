"""Everything that differs between SQLite and PostgreSQL."""

import re
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from snapreg_server.errors import SetupError
from snapreg_server.store.dialects.base import Connection, Dialect, Row
from snapreg_server.store.dialects.constructs import IndexRange, InsertIfNew, Now, among
from snapreg_server.store.dialects.postgres import Postgres
from snapreg_server.store.dialects.sqlite import Sqlite

__all__ = [
    "Connection",
    "Dialect",
    "IndexRange",
    "InsertIfNew",
    "Now",
    "Postgres",
    "Row",
    "Sqlite",
    "among",
    "dialect_for",
]

_FORMS = "give sqlite:///FILE or postgresql://USER@HOST/NAME"


def dialect_for(database: str) -> Dialect:
    """Reads a database URL, or the path of a SQLite file."""
    database = database.strip()
    # No message quotes it, since it may hold a password.
    is_url = re.search(r"://|^(postgres\w*|sqlite):|(^|\s)(host|dbname|password)=", database, re.I)
    try:
        url = make_url(database) if is_url else URL.create("sqlite", database=database)
        match url.get_backend_name().lower():
            case "postgres" | "postgresql":
                if re.search(r"://[^:/]*:[^@]*@.*@", database):
                    raise SetupError("the database URL is malformed: write @ in a password as %40")
                return Postgres(url)
            case "sqlite" if not url.host and url.database and url.database != ":memory:":
                return Sqlite(Path(url.database))
    except ArgumentError, ValueError:
        raise SetupError(f"the database URL is malformed: {_FORMS}") from None
    raise SetupError(f"the database is of a kind that snapreg cannot use: {_FORMS}")
