"""Follows running builds through Python's audit hook, and decides whose build each event is."""

import dis
import functools
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from types import FrameType
from typing import Any

from snapreg._keys import objects, probes
from snapreg._keys.files import READ_EVENT
from snapreg._keys.handlers import HANDLERS
from snapreg._keys.log import Event, Log

# What these modules do with a file is put down to the module that called them.
_HELPERS = {
    *("pathlib", "os", "glob", "shutil", "contextlib", "codecs", "tokenize", "tempfile"),
    *("genericpath", "posixpath", "collections.abc", "_collections_abc", "subprocess"),
    "dill._dill",
}

_active: list[Log] = []
# The build that this thread runs. A thread with none may be working for any active build.
_mine: ContextVar[Log | None] = ContextVar("snapreg_log", default=None)
_apart = ContextVar("snapreg_apart", default=False)
_started_by: weakref.WeakKeyDictionary[threading.Thread, list[Log]] = weakref.WeakKeyDictionary()
_thread = threading.local()


@contextmanager
def watching(log: Log) -> Iterator[None]:
    _install()
    _active.append(log)
    token = _mine.set(log)
    try:
        yield
    finally:
        _mine.reset(token)
        _active.remove(log)


def work_for(log: Log, *, is_sure: bool) -> None:
    """Makes a worker process report to this build until it exits.

    `is_sure` if the thread that started the worker is known to belong to the build.
    """
    _install()
    _active.append(log)
    if is_sure:
        _started_by.setdefault(threading.current_thread(), []).append(log)


@contextmanager
def lent_to(logs: list[Log]) -> Iterator[None]:
    """While a pool's thread runs a task that these builds submitted."""
    if not logs:
        yield
        return
    thread = threading.current_thread()
    before, _started_by[thread] = _started_by.get(thread, []), logs
    try:
        with _mine.set(None):  # a thread may inherit the context of whoever started it
            yield
    finally:
        _started_by[thread] = before


def stand_apart() -> Token[bool]:
    """Keeps this thread's reads out of other threads' builds, as when it trains during one."""
    return _apart.set(True)  # in `with`, only for that block


def is_apart() -> bool:
    return _apart.get() and not employers()


def note_inputs(*snapshot_ids: str) -> None:
    """If this thread works for a build, that build has asked for these snapshots."""
    for log in employers():
        for snapshot_id in filter(None, snapshot_ids):
            log.append(Event("snapshot", "", "", snapshot_id))


def employers() -> list[Log]:
    """The builds that this thread surely works for: its own, or those that started it."""
    if (mine := _mine.get()) and mine in _active:
        return [mine]
    return [log for log in _started_by.get(threading.current_thread(), ()) if log in _active]


def possible_employers() -> list[Log]:
    """The builds that this thread's reads count for: if it is not known which, all of them."""
    mine = _mine.get()
    return employers() if (mine and mine in _active) or _apart.get() else list(_active)


@functools.cache
def _install() -> None:
    sys.addaudithook(_hook)  # Python cannot remove one, so it stays
    probes.install(_report)


@functools.cache
def watch_fsspec(asyn: object) -> None:
    objects.install(_report, asyn)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active:
        return
    if event in HANDLERS:
        _report(event, arguments, sys._getframe().f_back)
    elif event == "_thread.start_joinable_thread":
        thread = getattr(arguments[0], "__self__", None)
        if isinstance(thread, threading.Thread):
            _started_by[thread] = employers()


def _report(event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
    if not _active or getattr(_thread, "is_busy", False):
        return
    _thread.is_busy = True
    try:
        # The call is about to fail by itself, or the build has just ended.
        with suppress(OSError, ValueError):
            caller, helpers = _caller(frame)
            if event == "os.environ" and frame and not helpers and not _subscripts(frame):
                return  # it copies the whole environment, as for a subprocess
            for log in _logs(event, caller):
                HANDLERS[event](log, caller, helpers, *arguments)
    finally:
        _thread.is_busy = False


def _logs(event: str, caller: str) -> list[Log]:
    """The builds that an event counts for. Of snapreg's own reads, only those of inputs do."""
    possible = possible_employers()
    if caller.partition(".")[0] != "snapreg":
        return possible
    if event != READ_EVENT and caller != "snapreg._keys.sources":
        return []
    # A thread that no build started may be making a key for itself. So its inputs count only for
    # builds whose code reaches a cached function.
    return employers() or [log for log in possible if log.build.reaches_cached]


def _caller(frame: FrameType | None) -> tuple[str, list[str]]:
    """The module that wants the file, and the standard functions that it has called for it."""
    helpers: list[str] = []
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module not in _HELPERS and not module.startswith("pathlib."):
            return module, helpers
        helpers.append(f"{module}.{frame.f_code.co_name}")
        frame = frame.f_back
    return "", helpers


def _subscripts(frame: FrameType) -> bool:
    """Whether the frame is evaluating `a[b]`."""
    operations = frame.f_code.co_code[: frame.f_lasti + 1 : 2].rstrip(b"\0")  # less inline caches
    return dis.opname[operations[-1]] == "BINARY_OP"
