"""Ways to break one safeguard in servers and jobs, to show that the checker notices."""

from unittest import mock

from snapreg._datasets import parts, retirement
from snapreg.v1.registry_pb2 import WatchRequest
from snapreg_server.registry import changes, records, retries, states
from snapreg_server.store import uses


def _fence():
    finalize, require = records.finalize, states.require

    def forgetting_takeovers(db, snapshot_id):
        snapshot = require(db, snapshot_id)
        if snapshot.state == states.ABANDONED:
            snapshot.state = states.WRITING
        return snapshot

    records.finalize = mock.patch.object(states, "require", forgetting_takeovers)(finalize)


def _request_ids():
    retries.once = lambda rule, request, tx, **_: rule(tx, request)


def _pins():
    uses.pinned_by = lambda db, snapshot: []


def _cursor():
    start = changes.start
    changes.start = lambda db, request: start(db, WatchRequest())


def _parts():
    part = parts.Stream.part
    parts.Stream.part = lambda stream, index: None if index == 2 else part(stream, index)


def _retirement():
    retirement.mark_retired = lambda root, snapshot: None


# Each with the violation that must be reported.
BREAKS = {
    "fence": (_fence, "fenced finalize accepted"),
    "request-ids": (_request_ids, "write applied twice"),
    "pins": (_pins, "pinned snapshot collected"),
    "cursor": (_cursor, "watch out of step"),
    "parts": (_parts, "short or wrong read"),
    "retirement": (_retirement, "retired snapshot revived"),
}
