"""Extends a build to the workers that it starts by forkserver or spawn, which inherit nothing.

multiprocessing pickles its settings for each new process, before that process's work. One more
entry among them takes the running builds along. The libraries on top of it need nothing more.
"""

import atexit
import importlib
import multiprocessing
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from snapreg._keys import hf_cache, loaders, watching
from snapreg._keys.import_hook import on_import
from snapreg._keys.log import Build, Log
from snapreg._keys.pools import guarding_pools
from snapreg.errors import Misuse
from snapreg.v1.resources_pb2 import Snapshot

_until_exit = ExitStack()


@contextmanager
def reaching_workers() -> Iterator[None]:
    _enlist(multiprocessing)
    with (
        guarding_pools(),
        on_import("multiprocess", _enlist),  # the copy that `datasets` uses
        on_import("fsspec.asyn", watching.watch_fsspec),
    ):
        yield


def _enlist(package: Any) -> None:
    if hasattr(package, "current_process"):  # else it is a module of the user's own
        package.current_process()._config["snapreg"] = _Entry(package.__name__)


class _Entry:
    def __init__(self, package: str) -> None:
        self._package = package

    def __reduce__(self) -> tuple[Any, ...]:
        """Runs in the thread that starts a worker."""
        popen = importlib.import_module(f"{self._package}.context").get_spawning_popen()
        if popen is None or watching.is_apart() or (cache := hf_cache.empty_cache()) is None:
            return bool, ()  # so the worker need not import snapreg
        logs = []
        for log in watching.possible_employers():
            with suppress(ValueError):  # another thread's build has just ended
                build, file = log.for_worker()
                weakref.finalize(popen, os.close, file)
                handle = popen.DupFd(popen.duplicate_for_child(file))
                logs.append((build, handle, log in watching.employers()))
        return _join, (self._package, cache, logs, loaders.names())


def _join(
    package: str, cache: str, logs: list[tuple[Build, Any, bool]], loaded: list[str]
) -> _Entry:
    """Runs in the worker. The entry that it returns passes the builds on to its own workers."""
    atexit.register(_until_exit.close)
    _until_exit.enter_context(reaching_workers())
    _until_exit.enter_context(hf_cache.without_datasets_cache(cache))
    loaders.forget_files(loaded)
    for build, handle, is_sure in logs:
        file = _until_exit.enter_context(os.fdopen(handle.detach(), "ab", buffering=0))
        watching.work_for(Log(build, file), is_sure=is_sure)
    return _Entry(package)


def refuse_to_wait_for_parent(holder: Snapshot | None) -> None:
    """Raises instead of deadlocking, in a worker that asks for the key that its parent holds.

    That happens when a new worker runs a main script that has no `__main__` guard.
    """
    for name in ("multiprocessing", "multiprocess"):
        process = getattr(sys.modules.get(name), "current_process", None)
        if holder and process and getattr(process(), "_inheriting", False):
            import psutil

            if holder.writer.pid in (parent.pid for parent in psutil.Process().parents()):
                raise Misuse(
                    "A worker ran the main script again, and asked for the dataset that it was "
                    'started to build. Put that call under `if __name__ == "__main__":`.'
                )
