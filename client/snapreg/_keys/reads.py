"""The files and listings that a build turned out to read, and whether they are still the same.

They cannot be in the key, which comes before the build. So they are stored with the snapshot and
compared before each reuse. Where they differ, their present state gives a further key, as in
ccache's manifests. Jobs that see different files thus never invalidate each other's snapshots.
"""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from snapreg._keys.contents import Signature, digest_files
from snapreg._keys.digests import digest_json
from snapreg._keys.files import READ_EVENT, changed
from snapreg._keys.keys import Key
from snapreg._keys.watching import Event, Log, Made, matches_of, names_in, signature_of, watching
from snapreg._storage.paths import absolute

_ABSENT = "absent"
_NAMED_READS = 20


class Read(NamedTuple):
    kind: str  # "file", "listing" or "pattern"
    path: str
    # An absolute path may have been made from the working or home directory. This is the same
    # place as another job would make it.
    alias: str
    digest: str


class Recording:
    """Run the build within `watch()`, and then call `finish()`."""

    def __init__(self, key: Key, directory: str, memo: str | None) -> None:
        self._key, self._directory, self._memo = key, directory, memo
        self._events: list[Event] = []
        self._made = Made(directory)
        self._working_directory = os.getcwd()
        self._started = time.time_ns() - 2 * 10**7  # a file's time may lag by a tick

    @contextmanager
    def watch(self) -> Iterator[None]:
        with closing(Log(self._directory)) as log:
            with watching(log):
                yield
            self._events = log.events()

    def finish(self) -> list[Read]:
        """Raises `InputsChanged` if a file in the key, or one that the build read, has changed."""
        events = self._inputs()
        self._key.check_inputs(self._made.__contains__)
        files = {}
        for event in events:
            if event.kind == "file":
                now, then = signature_of(event.location), event.seen and Signature(*event.seen)
                if (now and now[:3]) != (then and then[:3]):  # a new link changes only ctime
                    raise changed(event.location, "modified" if now else "removed")
                if now:
                    files[event.location] = now
        sys.audit(READ_EVENT, files)
        digests = digest_files(files, self._memo)
        return [
            Read(event.kind, event.path, self._alias(event.path), self._digest(event, digests))
            for event in sorted(events, key=lambda event: event[:2])
        ]

    def _inputs(self) -> list[Event]:
        """What was read, but not the build's own files, nor what the key holds or ignores."""
        read: dict[tuple[str, str], Event] = {}
        for event in self._events:
            self._made.add(event)
            if not event.kind.startswith("made") and event.location not in self._made:
                read.setdefault((event.kind, event.location), event)
        covered = self._key.coverage()
        ignored = tuple(f"{absolute(name)}/" for name in self._key.ignore)
        return [
            event
            for event in read.values()
            if not f"{event.location}/".startswith(ignored)
            and not covered(event.kind, event.location)
            and not self._is_temporary(event)
        ]

    def _is_temporary(self, event: Event) -> bool:
        if event.seen is None:  # it looked for what it then made
            return event.location in self._made
        # Native code or another program may have made it, unseen.
        is_new = event.kind == "file" and event.seen[3] >= self._started
        return is_new and not os.path.exists(event.location)

    def _digest(self, event: Event, files: dict[str, str]) -> str:
        if event.kind == "file":
            return files.get(event.location, _ABSENT)
        base = event.location if event.kind == "listing" else ""
        then, now = (
            names and [name for name in names if os.path.join(base, name) not in self._made]
            for names in (event.seen, _look(event.kind, event.location))
        )
        return _digest_names(event.kind, event.location, then) if then == now else "unsettled"

    def _alias(self, path: str) -> str:
        for name, place in ((".", self._working_directory), ("~", os.path.expanduser("~"))):
            if f"{path}/".startswith(f"{place}/"):
                return name + path[len(place) :]
        return ""


def further_key(key: Key, reads: Sequence[Read], memo: str | None) -> Key | None:
    """None if all is as a build of `key` found it. Else the key to ask for instead."""
    present = _present([(read.kind, absolute(read.path)) for read in reads], memo)
    aliased = [read for read in reads if read.alias]
    places = [(read.kind, absolute(os.path.expanduser(read.alias))) for read in aliased]
    elsewhere = dict(zip(aliased, _present(places, memo), strict=True))
    differing = {}
    for read, digest in zip(reads, present, strict=True):
        if (other := elsewhere.get(read, _ABSENT)) not in (_ABSENT, digest):
            digest += other
        if digest != read.digest:
            differing[f"{read.kind} {read.path}"] = digest
    if not differing:
        return None
    # The recorded state counts too: a rebuilt snapshot of `key` may have recorded another.
    everything = digest_json([reads, sorted(differing.items())])
    return key.further({"reads": everything, **dict(list(differing.items())[:_NAMED_READS])})


def encode(reads: Sequence[Read]) -> bytes:
    return json.dumps(reads).encode()


def decode(data: bytes) -> list[Read]:
    """Raises ValueError or TypeError if the data is damaged."""
    return [Read(*fields) for fields in json.loads(data)]


def _present(places: list[tuple[str, str]], memo: str | None) -> list[str]:
    signatures = {place: signature_of(place) for kind, place in places if kind == "file"}
    sys.audit(READ_EVENT, signatures)
    files = digest_files({place: found for place, found in signatures.items() if found}, memo)
    return [
        files.get(place, _ABSENT)
        if kind == "file"
        else _digest_names(kind, place, _look(kind, place))
        for kind, place in places
    ]


def _look(kind: str, location: str) -> list[str] | None:
    return names_in(location) if kind == "listing" else matches_of(location)


def _digest_names(kind: str, location: str, names: list[str] | None) -> str:
    if names is None or (kind == "pattern" and not names):
        return _ABSENT
    if kind == "pattern":  # without the directories that every match lies in
        fixed = next(i for i, step in enumerate([*location.split("/"), "*"]) if {*step} & {*"*?["})
        names = [name.split("/", fixed)[-1] for name in names]
    return digest_json(names)
