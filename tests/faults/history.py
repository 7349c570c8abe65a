"""What the clients saw. They write lines to one pipe, which a kill or a full disk cannot spoil."""

import json
import os
import select
import shutil
import threading
import time
import zlib
from contextlib import contextmanager
from typing import NamedTuple

from snapreg._common.states import state_name


class Seen(NamedTuple):
    """A snapshot as of one revision."""

    id: str
    key: str
    state: str
    revision: int
    contents: int  # a checksum of what a finalize fixes

    @classmethod
    def of(cls, snapshot):
        record = snapshot.record
        contents = f"{record} {snapshot.uri} {snapshot.file_count} {snapshot.total_bytes}"
        state = state_name(snapshot.state).upper()
        checksum = zlib.crc32(contents.encode())
        return cls(snapshot.id, record.graph_hash, state, snapshot.revision, checksum)


def note(op, **fields):
    """Times are monotonic, a clock that the processes of one machine share."""
    line = json.dumps({"op": op, "end": time.monotonic(), **fields}).encode() + b"\n"
    assert len(line) <= select.PIPE_BUF  # or lines could interleave
    os.write(1, line)


@contextmanager
def operation(op, job, **fields):
    """Records a call with its outcome. An error ends the block, and is the checker's to judge."""
    fields["start"] = time.monotonic()
    try:
        yield fields
    except Exception as error:
        fields.update(error=type(error).__name__, message=str(error)[:300])
    note(op, job=job, **fields)


class Recorder:
    """Copies to a file what is written to the descriptor `pipe`."""

    def __init__(self, path):
        self.path = path
        source, self.pipe = os.pipe()
        self._copier = threading.Thread(target=self._copy, args=[source], daemon=True)
        self._copier.start()

    def _copy(self, source):
        with open(source, "rb", buffering=0) as lines, open(self.path, "wb", buffering=0) as file:
            shutil.copyfileobj(lines, file)

    def close(self):
        os.close(self.pipe)
        self._copier.join()

    def entries(self):
        with open(self.path) as lines:
            entries = [json.loads(line) for line in lines]
        for entry in entries:
            entry["saw"] = [Seen(*seen) for seen in entry.get("saw", [])]
        return entries
