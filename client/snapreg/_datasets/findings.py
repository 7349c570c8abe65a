"""What import, verify and gc report, and how they get through many directories."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from snapreg._common.parallel import each, each_if_slow
from snapreg._datasets.progress import Display
from snapreg.errors import Error
from snapreg.v1.resources_pb2 import Progress, Snapshot

_THREADS = 8
_QUIET_SECONDS = 2  # shorter work shows no progress


@dataclass(frozen=True)
class Finding:
    """What became of one directory. docs/cli.md lists each command's outcomes."""

    outcome: str
    uri: str
    detail: str = ""
    bytes: int = 0
    snapshot_id: str = ""
    graph_hash: str = ""
    name: str = ""

    @classmethod
    def about(
        cls, snapshot: Snapshot, outcome: str, uri: str, detail: str = "", size: int | None = None
    ) -> Finding:
        size = snapshot.total_bytes if size is None else size
        graph_hash = snapshot.record.graph_hash
        return cls(outcome, uri, detail, size, snapshot.id, graph_hash, snapshot.name)

    def but(self, outcome: str, detail: str, size: int | None = None) -> Finding:
        return replace(
            self, outcome=outcome, detail=detail, bytes=self.bytes if size is None else size
        )


def failure(uri: str, error: OSError | Error) -> Finding:
    """Raises the error again if it is the registry's, and so no fault of this directory."""
    if isinstance(error, Error) and error.code != Error.code:
        raise error
    return Finding("failed", uri, str(error))


def in_parallel[T, R](
    title: str, function: Callable[[T], R], items: Sequence[T], *, cacheable: bool = False
) -> list[R]:
    """`map`, on threads and with progress. An error or Ctrl-C drops what has not started.

    Work that is `cacheable` only looks at files, and gets threads only while that is slow.
    """
    show_from = time.monotonic() + _QUIET_SECONDS

    def show(done: int) -> None:
        if time.monotonic() > show_from:
            display.show(title, Progress(elements=done, total_elements=len(items)))

    with closing(Display()) as display:
        return (each_if_slow if cacheable else each)(function, items, _THREADS, show)
