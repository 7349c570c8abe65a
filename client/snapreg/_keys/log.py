"""The log of what one build read and made.

Every thread and worker of the build appends to it. It is an unnamed file.
"""

import json
import os
import re
import sys
from functools import cached_property
from types import ModuleType
from typing import IO, Any, NamedTuple

from snapreg._keys import at_import
from snapreg._keys.keys import Key
from snapreg._keys.looking import LOOKS, NOT_LOCAL, URLS, signature_of
from snapreg._keys.not_inputs import NotInputs
from snapreg._storage.paths import absolute, is_remote
from snapreg._storage.versions import object_url


class Event(NamedTuple):
    # One in LOOKS; "made file", "made directory" or "made object"; "new link", "appended" or
    # "snapshot".
    kind: str
    path: str  # as it was spelt, if the working directory was the build's
    location: str
    seen: Any  # what LOOKS gave; for what was made, its real path


class Build(NamedTuple):
    """What a log needs to know of its build. It is sent to workers."""

    ingredients: frozenset[str]  # their names
    reaches_cached: bool
    working_directory: str
    made: tuple[str, ...]  # directories
    started: int  # in ns
    known_urls: frozenset[str]  # those that the key holds or ignores, with all under them
    modules: frozenset[str] = frozenset()  # in a worker, the files of those that the job had loaded


class Log:
    def __init__(self, build: Build, file: IO[bytes]) -> None:
        self.build = build
        self.failure: OSError | None = None
        self._has_workers = False
        self._not_inputs = NotInputs()
        self._file = file
        self._noted: set[tuple[str, str]] = set()
        self._made = Made(*build.made)
        self._known_urls = Made(*build.known_urls, *filter(None, map(object_url, build.made)))
        self.unseen_buckets: set[str] = set()
        self.refreshed: set[int] = set()  # the ids of file systems whose listings were dropped

    @classmethod
    def start(cls, key: Key, directory: str, started: int) -> Log:
        """`directory` is where the build writes."""
        import tempfile

        names = frozenset(key.ingredients)
        # A key names an object as `s3://bucket:bucket/name`.
        held = (re.sub("://[^/]*:", "://", place) for place in key.locations() if place[0] != "/")
        urls = frozenset(filter(None, map(object_url, [*held, *key.ignore])))
        build = Build(names, key.reaches_cached, os.getcwd(), (directory,), started, urls)
        return cls(build, tempfile.TemporaryFile("a+b", buffering=0))

    def for_worker(self) -> tuple[Build, int]:
        """With a new descriptor of the file. Raises ValueError if the log is closed."""
        self._has_workers = True
        build = self.build._replace(made=tuple(self._made.directories), modules=self._modules)
        return build, os.dup(self._file.fileno())

    @cached_property
    def _modules(self) -> frozenset[str]:
        modules = [
            each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)
        ]
        # Any other way to a module's attributes would load one that is meant to load on first use.
        files = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
        own = (file for file in files if isinstance(file, str) and file not in self._not_inputs)
        return self.build.modules.union(own)

    def note_edited_modules(self) -> None:
        """A worker loads code anew, so it may have run an edit that the key does not hold."""
        for file in self._modules if self._has_workers else ():
            if (found := signature_of(file)) and found.ctime > at_import.TIME:
                self.note("file", file)

    def is_output(self, path: str) -> bool:
        """Whether a path lies in the directory that the build fills."""
        return absolute(path) in Made(*self.build.made)

    def has_made(self, path: str) -> bool:
        return absolute(path) in self._made

    def predates(self, path: str) -> bool:
        """Whether a file was there before the build. Raises OSError if it is missing."""
        return not self.has_made(path) and os.lstat(path).st_ctime_ns < self.build.started

    def note(self, kind: str, path: str) -> Event | None:
        """Returns the event, unless it is no news or no input."""
        is_path = kind not in NOT_LOCAL
        location = absolute(path) if is_path else path
        if kind in URLS and (location in self._known_urls or location in self._made):
            return None
        if kind in ("file", "possible file", "listing") and location in self._made:
            path = location = os.path.realpath(location)  # it may be a link to an input
        if (kind, location) in self._noted or location in self._not_inputs:
            return None
        self._noted.add((kind, location))
        if is_path and os.getcwd() != self.build.working_directory:
            path = location
        look = LOOKS.get(kind, os.path.realpath if is_path else str)
        event = Event(kind, path, location, look(location))
        self._made.add(event)
        self.append(event)
        return event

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
        # Without seeking: a worker that is still running shares the position.
        file, data = self._file.fileno(), bytearray()
        while chunk := os.pread(file, 2**24, len(data)):
            data += chunk
        return [Event(*json.loads(line)) for line in data.split(b"\n")[:-1]]

    def close(self) -> None:
        self._file.close()


class Made:
    """The files and directories that a build has made."""

    def __init__(self, *directories: str) -> None:
        self._files: set[str] = set()
        local = (directory for directory in directories if not is_remote(directory))
        self.directories = {*directories, *map(os.path.realpath, local)}

    def add(self, event: Event) -> None:
        if event.kind.startswith("made"):
            made = self._files if event.kind == "made file" else self.directories
            made |= {event.location, event.seen}

    def __contains__(self, location: str) -> bool:
        if location in self._files:
            return True
        while location and location not in self.directories:
            location = location.rpartition("/")[0]
        return bool(location)
