"""Databases whose wall clock is wrong by a chosen number of seconds."""

import time

from snapreg_server.store.dialects import Sqlite
from tests.support.maintenance import sql


def with_wrong_clock(error):
    """A replacement for `Sqlite.connect`. `error()` is asked at each look at the clock."""
    connect = Sqlite.connect

    def replacement(self, **options):
        connection = connect(self, **options)
        connection.create_function(
            "julianday", 1, lambda _: (time.time() + error()) / 86_400 + 2440587.5
        )
        return connection

    return replacement


def postgres_clock(database):
    """Gives a function that sets the error, for connections made from now on."""
    sql(
        database,
        f"""
        CREATE TABLE error AS SELECT 0 AS seconds;
        CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql
        AS 'SELECT pg_catalog.clock_timestamp() + seconds * interval ''1 s'' FROM error';
        ALTER DATABASE {database.rpartition("/")[2]} SET search_path = public, pg_catalog
        """,
    )
    return lambda seconds: sql(database, f"UPDATE error SET seconds = {seconds}")
