"""The files and listings that a build turned out to read, and whether they are still the same.

They cannot be in the key, which comes before the build. So they are stored with the snapshot and
compared before each reuse. Where they differ, their present state gives a further key, as in
ccache's manifests. Jobs that see different files thus never invalidate each other's snapshots.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from snapreg._common.parallel import each
from snapreg._keys.contents import Signature, digest_files
from snapreg._keys.digests import digest_json
from snapreg._keys.files import READ_EVENT, changed
from snapreg._keys.keys import Key
from snapreg._keys.loaders import forget_files
from snapreg._keys.log import Event, Log, Made
from snapreg._keys.looking import LOOKS, NOT_LOCAL, NOT_PATHS, URLS, signature_of, variable
from snapreg._keys.sources import is_ignored
from snapreg._keys.watching import watching
from snapreg._storage.paths import absolute
from snapreg._storage.sealed import holding
from snapreg._storage.versions import PREFIX

log = logging.getLogger("snapreg")

_ABSENT = "absent"
UNSETTLED = "unsettled"  # matches no state, so the snapshot is not reused
_NAMED_READS = 20
_OF_NAMES = ("listing", "pattern")


class Read(NamedTuple):
    kind: str  # one in LOOKS
    path: str  # or a name, for NOT_PATHS
    # The path from "." or "~", if it lies under one. The build may have made it from that
    # directory, and another job's may differ.
    alias: str
    digest: str


class Recording:
    """Run the build within `watch()`, and then call `finish()`."""

    def __init__(self, key: Key, directory: str, memo: str | None) -> None:
        self._key, self._directory, self._memo = key, directory, memo
        # The ids of the snapshots in the key. `finish` adds those that were read.
        self.inputs = [*filter(None, key.snapshots.values())]
        self._events: list[Event] = []
        self._made = Made(directory)
        # Files that another program was told of, and that it or someone else has since changed.
        self._rewritten: set[str] = set()
        self._working_directory = os.getcwd()
        self._environment = dict(os.environ)  # the build may set variables itself
        self._started = time.time_ns() - 2 * 10**7  # a file's time may lag by a tick

    @contextmanager
    def watch(self) -> Iterator[None]:
        if not self._key.has_code:  # the caller has named all that decides the data
            yield
            return
        forget_files()
        with closing(Log.start(self._key, self._directory, self._started)) as noted:
            with watching(noted):
                yield
            noted.note_edited_modules()
            self._events = noted.events()

    def finish(self) -> list[Read] | None:
        """None if nothing was recorded.

        Raises `InputsChanged` if a file in the key, or one that the build read, has changed.
        """
        if not self._key.has_code:
            self._key.check_inputs()
            return None
        events = self._inputs()
        self._key.check_inputs(self._is_output())
        events = each(self._as_left, events, _threads_for(event.kind for event in events))
        files = {}
        for event in events:
            if event.location in self._rewritten:
                log.warning(
                    "%r changed during the build, which may have read it, so the next job will "
                    "build again. If it is no input, pass ignore=%r.",
                    event.location,
                    event.location,
                )
            elif event.kind == "file":
                now, then = signature_of(event.location), event.seen and Signature(*event.seen)
                if (now and now[:3]) != (then and then[:3]):  # a new link changes only ctime
                    raise changed(event.location, "modified" if now else "removed")
                if now:
                    files[event.location] = now
        _pass_on((event.kind, event.location) for event in events)
        digests = digest_files(files, self._memo)
        return [
            Read(event.kind, event.path, self._alias(event.path), self._digest(event, digests))
            for event in sorted(events, key=lambda event: event[:2])
        ]

    def _as_left(self, event: Event) -> Event:
        """Objects that the build wrote or removed count as it left them. Others may not change."""
        if event.kind not in URLS or (now := LOOKS[event.kind](event.location)) == event.seen:
            return event
        if event.kind == "objects":
            differing = {name for name, tag in now.items() ^ event.seen.items() if tag != PREFIX}
            is_own = all(name in self._made for name in differing)
        else:
            is_own = now is None or event.location in self._made
            if event.seen and not is_own:
                raise changed(event.location, "modified")
        if not is_own:
            self._rewritten.add(event.location)
        return event._replace(seen=now)

    def _locations(self, kind: str) -> set[str]:
        return {event.location for event in self._events if event.kind == kind}

    def _is_output(self) -> Callable[[str], bool]:
        appended = self._locations("appended")
        written: list[str] = []

        def is_output(location: str) -> bool:
            if location not in self._made and location not in appended:
                return False
            if not written:
                log.warning(
                    "The build wrote %r, which its key takes for an input, so the next job will "
                    "build again. If it is no input, put its variable or Path in ignore=.",
                    location,
                )
            written.append(location)
            return True

        return is_output

    def _inputs(self) -> list[Event]:
        """What was read, but not the build's own files, nor what the key holds or ignores."""
        read: dict[tuple[str, str], Event] = {}
        doubtful = set()
        for event in self._events:
            self._made.add(event)
            if event.kind == "snapshot":
                self.inputs.append(event.seen)
            elif event.kind in NOT_PATHS:
                if event.path not in self._key.ignore:
                    read.setdefault((event.kind, event.location), event)
            elif event.kind in LOOKS and event.location not in self._made:
                if event.kind == "possible file":
                    if not event.seen or not (now := signature_of(event.location)):
                        continue  # it was named to be written, or to be removed
                    if now[:3] != tuple(event.seen[:3]):
                        doubtful.add(event.location)
                    event = event._replace(kind="file")
                # A snapshot never changes, and invalidating one retires all that was made from it.
                if held := holding(event.location):
                    self.inputs.append(held.id)
                else:
                    read.setdefault((event.kind, event.location), event)
        self._rewritten, appended = doubtful - self._locations("file"), self._locations("appended")
        for location in self._rewritten:
            if location in self._made or location in appended:
                read.pop(("file", location), None)
        # Nor the links that it made, or that lead to its root, which differ between hosts.
        for location in (*self._locations("new link"), *map(str, Path(self._directory).parents)):
            read.pop(("link", location), None)
        covered = self._key.coverage()

        def is_read(location: str) -> bool:
            return bool((event := read.get(("file", location))) and event.seen)

        return [
            event
            for event in read.values()
            if not is_ignored(event.location, self._key.ignore)
            and not covered(event.kind, event.location)
            and not self._is_temporary(event)
            # A file's contents say that it is there, and how large.
            and not (event.kind in ("path", "size") and event.seen and is_read(event.location))
        ]

    def _is_temporary(self, event: Event) -> bool:
        """Whether it is the build's own scratch file, though nothing saw it being made."""
        if event.seen is None:  # it looked for what it then made
            return event.location in self._made
        # Native code or another program may have made it.
        if event.kind in ("path", "size"):
            return not os.path.exists(event.location)
        if event.kind == "link":
            return not os.path.lexists(event.location)
        is_new = event.kind == "file" and event.seen[3] >= self._started
        return is_new and not os.path.exists(event.location)

    def _digest(self, event: Event, files: dict[str, str]) -> str:
        if event.location in self._rewritten:
            return UNSETTLED
        if event.kind == "file":
            return files.get(event.location, _ABSENT)
        if event.kind == "environment":
            return variable(event.path, self._environment) or _ABSENT
        if event.kind not in _OF_NAMES:
            return _digest_seen(event.kind, event.location, event.seen)
        base = event.location if event.kind == "listing" else ""
        then, now = (
            names and [name for name in names if os.path.join(base, name) not in self._made]
            for names in (event.seen, LOOKS[event.kind](event.location))
        )
        return _digest_seen(event.kind, event.location, then) if then == now else UNSETTLED

    def _alias(self, path: str) -> str:
        for name, place in ((".", self._working_directory), ("~", os.path.expanduser("~"))):
            if f"{path}/".startswith(f"{place}/"):
                return name + path[len(place) :]
        return ""


def further_key(key: Key, reads: Sequence[Read], memo: str | None) -> Key | None:
    """None if all is as a build of `key` found it. Else the key to ask for instead."""
    places = [(r.kind, r.path if r.kind in NOT_LOCAL else absolute(r.path)) for r in reads]
    present = _present(places, memo)
    aliased = [read for read in reads if read.alias]
    places = [(read.kind, absolute(os.path.expanduser(read.alias))) for read in aliased]
    elsewhere = dict(zip(aliased, _present(places, memo), strict=True))
    differing = {}
    for read, digest in zip(reads, present, strict=True):
        path = read.path
        if (other := elsewhere.get(read, _ABSENT)) not in (_ABSENT, digest):
            path, digest = read.alias, digest + other
        if digest != read.digest:
            differing[f"{read.kind} {path}"] = digest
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
    _pass_on(places)
    files = digest_files({place: found for place, found in signatures.items() if found}, memo)

    def digest(kind: str, place: str) -> str:
        if kind == "file":
            return files.get(place, _ABSENT)
        return _digest_seen(kind, place, LOOKS[kind](place))

    return each(lambda pair: digest(*pair), places, _threads_for(kind for kind, _ in places))


def _threads_for(kinds: Iterable[str]) -> int:
    return 16 if any(kind in URLS for kind in kinds) else 1


def _pass_on(places: Iterable[tuple[str, str]]) -> None:
    """Tells the build that asked for this dataset, if any, that these are its inputs too."""
    for kind, place in places:
        sys.audit(READ_EVENT, kind, (place,))


def _digest_seen(kind: str, location: str, names: Collection[str] | None) -> str:
    if isinstance(names, str):
        return names if kind in NOT_PATHS else digest_json(names)
    if names is None or (kind == "pattern" and not names):
        return _ABSENT
    if kind == "pattern":  # without the directories that every match lies in
        fixed = next(i for i, step in enumerate([*location.split("/"), "*"]) if {*step} & {*"*?["})
        names = [name.split("/", fixed)[-1] for name in names]
    return digest_json(names)
