"""The log of what one build read and made.

Every thread and forked child appends to it. It is an unnamed file.
"""

import json
import os
from typing import Any, NamedTuple

from snapreg._keys.keys import Key
from snapreg._keys.looking import LOOKS, NOT_PATHS
from snapreg._keys.not_inputs import NotInputs
from snapreg._storage.paths import absolute


class Event(NamedTuple):
    kind: str  # one in LOOKS, or "made file", "made directory", "appended" or "snapshot"
    path: str  # as it was spelt, if the working directory was the build's
    location: str
    seen: Any  # what LOOKS gave; for what was made, its real path


class Log:
    def __init__(self, key: Key, directory: str) -> None:
        """`directory` is where the build writes."""
        import tempfile

        self.key = key
        self.working_directory = os.getcwd()
        self.failure: OSError | None = None
        self._not_inputs = NotInputs()
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._noted: set[tuple[str, str]] = set()
        self._made = Made(directory)

    def note(self, kind: str, path: str) -> None:
        is_path = kind not in NOT_PATHS
        location = absolute(path) if is_path else path
        if kind in ("file", "possible file", "listing") and location in self._made:
            path = location = os.path.realpath(location)  # it may be a link to an input
        if (kind, location) in self._noted or location in self._not_inputs:
            return
        self._noted.add((kind, location))
        if is_path and os.getcwd() != self.working_directory:
            path = location
        event = Event(kind, path, location, LOOKS.get(kind, os.path.realpath)(location))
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
