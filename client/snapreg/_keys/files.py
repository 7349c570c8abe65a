"""Input files as they were at one moment."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from snapreg._keys.contents import Signature, digest_files
from snapreg._keys.digests import digest_json
from snapreg._keys.sources import LISTED, Source
from snapreg.errors import InputsChanged, Unhashable

# Tells a build that asks for another dataset what that one is made from.
READ_EVENT = "snapreg.read"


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

    def digests(self) -> list[str]:
        """One for each source that has files."""
        return [
            digest_json(sorted((name, stamp.digest) for name, stamp in stamps.items()))
            for stamps in self._stamps
            if stamps
        ]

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
        try:
            found = [list(source.scan()) for source in self._sources]
            unread = {
                location: state
                for files in found
                for _, location, state, _ in files
                if isinstance(state, Signature)
            }
            sys.audit(READ_EVENT, unread)
            digests = digest_files(unread, self._memo)
        except OSError as error:
            raise Unhashable(f"Cannot examine an input: {error}") from error
        self.directories |= {f.location for files in found for f in files if f.state is LISTED}
        self.snapshots |= {f.held.top: f.held.id for files in found for f in files if f.held}
        return [
            {
                name: Stamp(location, state, 0)
                if isinstance(state, str)
                else Stamp(location, digests[location], state.mtime)
                for name, location, state, _ in files
                if state is not LISTED
            }
            for files in found
        ]


def changed(location: str, change: str) -> InputsChanged:
    return InputsChanged(
        f"The input file {location!r} was {change} after the inputs were hashed. Run the job again "
        "once its inputs have settled. If the file does not decide the data, pass "
        f"ignore={location!r}."
    )
