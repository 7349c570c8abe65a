"""Notes what a running build opens and lists, through Python's audit hook.

Every thread and forked child appends to one log, which is an unnamed file.
"""

import functools
import importlib.util
import json
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, Literal, NamedTuple

from snapreg._keys.contents import Signature
from snapreg._keys.files import READ_EVENT
from snapreg._keys.not_inputs import NotInputs
from snapreg._storage.paths import absolute

Kind = Literal["file", "listing", "pattern", "made file", "made directory", "appended", "snapshot"]

# They open files for their callers.
_HELPERS = {"pathlib", "os", "glob", "shutil", "contextlib", "codecs", "tokenize", "tempfile"}


class Event(NamedTuple):
    kind: Kind
    path: str  # as it was spelt, if the working directory was the build's
    location: str
    seen: Any  # a file's signature, or the names in a listing. None if it was not there.


class Log:
    def __init__(self, directory: str) -> None:
        """`directory` is where the build writes."""
        import tempfile

        self.working_directory = os.getcwd()
        self.failure: OSError | None = None
        self._not_inputs = NotInputs()
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._noted: set[tuple[str, str]] = set()
        self._made = Made(directory)

    def note(self, kind: Kind, path: str, look: Callable[[str], Any] = lambda _: None) -> None:
        location = absolute(path)
        if kind in ("file", "listing") and location in self._made:
            path = location = os.path.realpath(location)  # it may be a link to an input
        if (kind, location) in self._noted or location in self._not_inputs:
            return
        self._noted.add((kind, location))
        if os.getcwd() != self.working_directory:
            path = location
        event = Event(kind, path, location, look(location))
        self._made.add(event)
        self.append(event)

    def append(self, event: Event) -> None:
        line = json.dumps(event).encode() + b"\n"
        try:
            if self._file.write(line) != len(line):
                raise OSError("its disk is full")
        except OSError as error:
            self.failure = error

    def events(self) -> list[Event]:
        if self.failure:
            raise OSError(f"cannot note the files that the build reads: {self.failure}")
        self._file.seek(0)
        return [Event(*json.loads(line)) for line in self._file.readall().splitlines()]

    def close(self) -> None:
        self._file.close()


class Made:
    """The files and directories that a build has made."""

    def __init__(self, directory: str) -> None:
        self._files: set[str] = set()
        self._directories = {directory, os.path.realpath(directory)}

    def add(self, event: Event) -> None:
        if event.kind.startswith("made"):
            made = self._files if event.kind == "made file" else self._directories
            made |= {event.location, event.seen}

    def __contains__(self, location: str) -> bool:
        if location in self._files:
            return True
        while location and location not in self._directories:
            location = location.rpartition("/")[0]
        return bool(location)


_active: list[Log] = []
# A thread that runs a build says so. Any other may be working for any build.
_mine: ContextVar[Log | None] = ContextVar("snapreg_log", default=None)
_apart = ContextVar("snapreg_apart", default=False)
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


def stand_apart() -> None:
    """Says that this thread works for no other's build, as when it trains while one goes on."""
    _apart.set(True)


def note_inputs(*snapshot_ids: str) -> None:
    """If this thread runs a build, that build has asked for these snapshots."""
    if (log := _mine.get()) and log in _active:
        for snapshot_id in filter(None, snapshot_ids):
            log.append(Event("snapshot", "", "", snapshot_id))


def names_in(location: str) -> list[str] | None:
    try:
        return sorted(name for name in os.listdir(location) if name != "__pycache__")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


def matches_of(pattern: str) -> list[str]:
    import glob

    # pathlib matches hidden names too.
    hidden = {"include_hidden": True} if sys.version_info >= (3, 11) else {}
    found = glob.glob(pattern, recursive=True, **hidden)  # type: ignore[arg-type]
    return sorted(path for path in found if "__pycache__" not in path)


def signature_of(location: str) -> Signature | None:
    """None unless it is a regular file."""
    try:
        info = os.stat(location)
    except OSError:
        return None
    return Signature.of(info) if stat.S_ISREG(info.st_mode) else None


@functools.cache
def _install() -> None:
    sys.addaudithook(_hook)  # for good: Python cannot remove one


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or event not in _HANDLERS or getattr(_thread, "is_busy", False):
        return
    _thread.is_busy = True
    try:
        # The call is about to fail by itself, or the build has just ended.
        with suppress(OSError, ValueError, TypeError):
            caller, helpers = _caller(sys._getframe().f_back)
            mine = _mine.get()
            logs = [mine] if mine in _active else [] if _apart.get() else list(_active)
            if caller.partition(".")[0] == "snapreg":
                # Only the inputs of a dataset that the build itself asks for.
                is_input = event == READ_EVENT or caller in _SCANNERS
                logs = logs if mine and is_input else []
            for log in logs:
                _HANDLERS[event](log, caller, helpers, *arguments)
    finally:
        _thread.is_busy = False


def _caller(frame: FrameType | None) -> tuple[str, list[str]]:
    """The module that wants the file, and the standard functions that it has called for it."""
    helpers: list[str] = []
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _HELPERS:
            return module, helpers
        helpers.append(f"{module}.{frame.f_code.co_name}")
        frame = frame.f_back
    return "", helpers


def _is_import(caller: str) -> bool:
    return caller.startswith(
        ("importlib._", "_frozen_", "importlib.metadata", "importlib_metadata")
    )


def _on_open(log: Log, caller: str, helpers: list[str], path: Any, _: Any, flags: int) -> None:
    if isinstance(path, int) or caller == "linecache" or any("rmtree" in h for h in helpers):
        return
    path, access = os.fsdecode(path), flags & os.O_ACCMODE
    if os.path.isdir(path):
        return
    if _is_import(caller):  # of a module that the key did not reach
        if access != os.O_RDONLY or "-info/" in path:
            return
        path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    if flags & os.O_TRUNC or (flags & os.O_CREAT and not os.path.exists(path)):
        log.note("made file", path, os.path.realpath)
    elif access == os.O_WRONLY:
        log.note("appended", path)
    elif access == os.O_RDONLY or os.path.getsize(path):  # an empty one is a lock
        log.note("file", path, signature_of)


def _on_listing(log: Log, caller: str, helpers: list[str], path: Any) -> None:
    if isinstance(path, int) or _is_import(caller) or any("glob" in h for h in helpers):
        return
    log.note("listing", os.fsdecode("." if path is None else path), names_in)


def _on_glob(log: Log, _: str, __: list[str], pattern: Any, ___: Any, root: Any, fd: Any) -> None:
    _note_pattern(log, os.fsdecode(root or ""), os.fsdecode(pattern))


def _note_pattern(log: Log, directory: str, pattern: str) -> None:
    import glob

    log.note("pattern", os.path.join(glob.escape(directory), pattern), matches_of)


def _on_mkdir(log: Log, _: str, __: list[str], path: Any, *___: Any) -> None:
    if not os.path.lexists(path):
        log.note("made directory", os.fsdecode(path), os.path.realpath)


def _on_rename(log: Log, _: str, __: list[str], source: Any, target: Any, *___: Any) -> None:
    kind: Kind = "made directory" if os.path.isdir(source) else "made file"
    log.note(kind, os.fsdecode(target), os.path.realpath)


def _on_link(log: Log, _: str, __: list[str], source: Any, *___: Any) -> None:
    if os.path.isfile(source):
        log.note("file", os.fsdecode(source), signature_of)


def _on_database(log: Log, _: str, __: list[str], name: Any) -> None:
    path = os.fsdecode(name)
    path = path[5:].partition("?")[0] if path.startswith("file:") else path
    if os.path.isfile(path):
        log.note("file", path, signature_of)
        if signature_of(f"{path}-wal"):
            log.note("file", f"{path}-wal", signature_of)
    elif path not in ("", ":memory:"):
        log.note("made file", path, os.path.realpath)


def _on_inputs(log: Log, _: str, __: list[str], locations: Any) -> None:
    for location in locations:
        log.note("file", location, signature_of)


_SCANNERS = ("snapreg._keys.sources", __name__)
_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "glob.glob/2": _on_glob,
    "pathlib.Path.glob": lambda log, _, __, path, text: _note_pattern(log, str(path), str(text)),
    "pathlib.Path.rglob": lambda log, _, __, path, text: _note_pattern(
        log, str(path), f"**/{text}"
    ),
    "os.mkdir": _on_mkdir,
    "os.rename": _on_rename,
    "os.link": _on_link,
    "os.symlink": _on_link,
    "sqlite3.connect": _on_database,
    READ_EVENT: _on_inputs,
}
