"""Pieces of statements that each database spells in its own way."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, ColumnElement, Insert, bindparam
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class Now(FunctionElement[int]):
    """The database's clock in microseconds, which all replicas share."""

    type = BigInteger()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_on_sqlite(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000"


@compiles(Now, "postgresql")
def _now_on_postgres(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"


class _Among(FunctionElement[bool]):
    type = Boolean()
    inherit_cache = True


def among(column: ColumnElement[str], parameter: str) -> ColumnElement[bool]:
    """`column IN (...)` with the list as one parameter, so the statement's text never changes."""
    return _Among(column, bindparam(parameter)).as_comparison(1, 2)


@compiles(_Among, "sqlite")
def _among_on_sqlite(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({values}))"


@compiles(_Among, "postgresql")
def _among_on_postgres(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    return f"{column} = ANY({values})"


class InsertIfNew(Insert):
    """Both databases spell this alike, but SQLAlchemy has a separate construct for each."""

    inherit_cache = True


@compiles(InsertIfNew)
def _insert_if_new(element: InsertIfNew, compiler: SQLCompiler, **options: Any) -> str:
    return f"{compiler.process(Insert(element.table), **options)} ON CONFLICT DO NOTHING"
