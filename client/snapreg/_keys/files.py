"""Input files as they were at one moment."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from snapreg._keys.contents import Progress, Signature, digest_files
from snapreg._keys.sources import LISTED, Source
from snapreg.errors import InputsChanged, Unhashable

# Tells a build that asks for another dataset what that one is made from.
READ_EVENT = "snapreg.read"
_AT_ONCE = 10_000  # files in a batch, which bounds the memory that a scan takes


class Stamp(NamedTuple):
    location: str
    digest: str
    mtime: int  # no part of a key


Stamps = dict[str, Stamp]  # by the name under which each file counts


class InputFiles:
    def __init__(self, sources: Sequence[Source], memo: str | None = None) -> None:
        """`memo` is where jobs on other machines share the digests of files."""
        self._sources, self._memo = sources, memo
        self.directories: set[str] = set()
        self.snapshots: dict[str, str] = {}
        self._stamps = self._scan()
        self._digests = [_digest(stamps) for stamps in self._stamps if stamps]

    def digests(self) -> list[str]:
        """One for each source that has files."""
        return self._digests

    def __len__(self) -> int:
        return sum(map(len, self._stamps))

    def items(self) -> Iterator[tuple[str, Stamp]]:
        return (item for stamps in self._stamps for item in stamps.items())

    def check(self, is_output: Callable[[str], bool] = lambda location: False) -> None:
        """A file that was rewritten fails even with its old bytes: a build may have read half."""
        try:
            current = self._scan()
        except Unhashable as error:
            raise InputsChanged(f"The inputs changed after they were hashed. {error}") from error
        for then, now in zip(self._stamps, current, strict=True):
            if then == now:
                continue
            for name in sorted({name for name, _ in then.items() ^ now.items()}):
                location = (now.get(name) or then[name]).location
                if not is_output(location):
                    change = (
                        "added" if name not in then else "modified" if name in now else "removed"
                    )
                    raise changed(location, change)

    def _scan(self) -> list[Stamps]:
        progress = Progress()
        try:
            return [dict(self._stamps_of(source, progress)) for source in self._sources]
        except OSError as error:
            raise Unhashable(f"Cannot examine an input: {error}") from error

    def _stamps_of(self, source: Source, progress: Progress) -> Iterator[tuple[str, Stamp]]:
        remaining = iter(source.scan())
        while found := list(islice(remaining, _AT_ONCE)):
            unread = {place: state for _, place, state, _ in found if isinstance(state, Signature)}
            sys.audit(READ_EVENT, "file", unread)
            digests = digest_files(unread, self._memo, progress)
            for name, location, state, held in found:
                if held:
                    self.snapshots[held.top] = held.id
                if state is LISTED:
                    self.directories.add(location)
                elif isinstance(state, str):
                    yield name, Stamp(location, state, 0)
                else:
                    yield name, Stamp(location, digests[location], state.mtime)


def _digest(stamps: Stamps) -> str:
    digest = hashlib.sha256()
    for name in sorted(stamps):
        digest.update(f"{name}\0{stamps[name].digest}\0".encode(errors="surrogatepass"))
    return digest.hexdigest()


def changed(location: str, change: str) -> InputsChanged:
    return InputsChanged(
        f"The input file {location!r} was {change} after the inputs were hashed. Run the job again "
        "once its inputs have settled. If the file does not decide the data, pass "
        f"ignore={location!r}."
    )
