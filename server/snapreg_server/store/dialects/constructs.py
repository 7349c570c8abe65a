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


class _Listed(FunctionElement[str]):
    name = "anon"
    inherit_cache = True


class _Among(FunctionElement[bool]):
    type = Boolean()
    inherit_cache = True


def among(column: ColumnElement[str], parameter: str) -> ColumnElement[bool]:
    """`column IN (...)` with the list as one parameter, so the statement's text never changes."""
    listed = _Listed(bindparam(parameter)).table_valued("value")
    return _Among(column, listed.c.value).as_comparison(1, 2)


@compiles(_Listed, "sqlite")
def _listed_on_sqlite(element: _Listed, compiler: SQLCompiler, **options: Any) -> str:
    """A row for each value, to join with. For IN, SQLite would first build an index of them."""
    return f"json_each({compiler.process(element.clauses, **options)})"


@compiles(_Listed, "postgresql")
def _listed_on_postgres(element: _Listed, compiler: SQLCompiler, **options: Any) -> str:
    """One row with the whole array. Given a join, PostgreSQL might start from the table."""
    return f"(SELECT {compiler.process(element.clauses, **options)}::text[] AS value)"


@compiles(_Among, "sqlite")
def _among_on_sqlite(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    return " = ".join(compiler.process(part, **options) for part in element.clauses)


@compiles(_Among, "postgresql")
def _among_on_postgres(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    return f"{column} = ANY({values})"


class IndexRange(FunctionElement[bool]):
    """Of (a, value, b, low, high): `a = value AND low <= b < high`, kept to an index on (a, b)."""

    type = Boolean()
    inherit_cache = True


@compiles(IndexRange, "sqlite")
def _range_on_sqlite(element: IndexRange, compiler: SQLCompiler, **options: Any) -> str:
    a, value, b, low, high = (compiler.process(part, **options) for part in element.clauses)
    return f"{a} = {value} AND {b} >= {low} AND {b} < {high}"


@compiles(IndexRange, "postgresql")
def _range_on_postgres(element: IndexRange, compiler: SQLCompiler, **options: Any) -> str:
    """Given an equality, PostgreSQL might walk an index on `b` alone."""
    a, value, b, low, high = (compiler.process(part, **options) for part in element.clauses)
    return f"({a}, {b}) >= ({value}, {low}) AND ({a}, {b}) < ({value}, {high})"


class InsertIfNew(Insert):
    """Both databases spell this alike, but SQLAlchemy has a separate construct for each."""

    inherit_cache = True


@compiles(InsertIfNew)
def _insert_if_new(element: InsertIfNew, compiler: SQLCompiler, **options: Any) -> str:
    return f"{compiler.process(Insert(element.table), **options)} ON CONFLICT DO NOTHING"
