"""Sends PostgreSQL several statements in one round trip, by libpq's pipeline mode.

psycopg's own pipelines take ten times the CPU for each statement, which is more than they save.
"""

import re
import select
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from psycopg import Connection, OperationalError, errors, pq
from psycopg.adapt import PyFormat, Transformer

from snapreg_server.store.dialects.base import Row

_MOST_PREPARED = 300
_BINARY = 1  # or bodies come back in hex


class Result(list[Row]):
    """As much of a cursor as the store uses."""

    rowcount = 0

    def fetchall(self) -> list[Row]:
        return self

    def close(self) -> None:
        pass


class Pipeline:
    def __init__(self, connection: Connection[Any]) -> None:
        self._libpq = connection.pgconn
        self._adapter = Transformer(connection)
        self._queued: list[tuple[tuple[bytes, Any], Any, Any]] = []
        self._prepared: dict[tuple[bytes, Any], bytes] = {}  # names, by statement and types
        self._poller = select.poll()

    def queue(self, sql: str, parameters: Mapping[str, object] | Sequence[object] = ()) -> None:
        """Parameters are `%(name)s` with a mapping, and `%s` with a sequence."""
        statement, names = _numbered(sql)
        values = [parameters[name] for name in names]  # type: ignore[index]
        adapter = self._adapter
        dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
        self._queued.append(((statement, adapter.types), dumped, adapter.formats))

    def roll_back(self, connection: Connection[Any]) -> None:
        """Not in the pipeline, where a failed transaction would refuse to prepare it."""
        self._queued.clear()
        connection.rollback()

    def run(self) -> Result:
        """Runs what is queued, in order, up to the first error. Gives the last one's result."""
        if not self._queued:
            return Result()
        queued, self._queued, libpq = self._queued, [], self._libpq
        libpq.enter_pipeline_mode()
        if len(self._prepared) > _MOST_PREPARED:
            self._prepared.clear()
        if not self._prepared:  # an error may have left it unclear which exist
            libpq.send_query_params(b"DEALLOCATE ALL", None)
        for key, values, formats in queued:
            if (name := self._prepared.get(key)) is None:
                name = self._prepared[key] = b"s%d" % len(self._prepared)
                libpq.send_prepare(name, *key)
            libpq.send_query_prepared(name, values, formats, _BINARY)
        libpq.pipeline_sync()
        *_, last = results = self._results()
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                self._prepared.clear()
                raise _error(result)
        found = Result()
        found.rowcount = last.command_tuples or 0
        if last.ntuples:
            self._adapter.set_pgresult(last)
            found += self._adapter.load_rows(0, last.ntuples, tuple)
            self._adapter.set_pgresult(None)
        return found

    def _results(self) -> list[Any]:
        libpq = self._libpq
        results: list[Any] = []
        while libpq.flush():
            self._wait(select.POLLIN | select.POLLOUT)
        while True:
            while libpq.is_busy():
                self._wait(select.POLLIN)
            if (result := libpq.get_result()) is None:  # between two statements' results
                if libpq.status == pq.ConnStatus.BAD:
                    raise OperationalError("the connection was lost")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                libpq.exit_pipeline_mode()
                return results
            else:
                results.append(result)

    def _wait(self, events: int) -> None:
        self._poller.register(self._libpq.socket, events)
        self._poller.poll()
        self._libpq.consume_input()


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> tuple[bytes, list[str | int]]:
    """The statement with $1, $2 and so on, and the name or index of each."""
    names: list[str | int] = []

    def number(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        if (name := found[1] or len(names)) not in names:
            names.append(name)
        return f"${names.index(name) + 1}"

    return re.sub(r"%%|%(?:\((\w+)\))?s", number, sql).encode(), names


def _error(result: Any) -> Exception:
    state = result.error_field(pq.DiagnosticField.SQLSTATE)
    message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    try:
        kind = errors.lookup(state.decode()) if state else OperationalError
    except KeyError:  # from a newer PostgreSQL than psycopg knows
        kind = OperationalError
    return kind(message.decode(errors="replace"))
