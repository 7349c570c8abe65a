"""A server and the model, asked the same things and held to the same answers."""

from collections import Counter
from copy import deepcopy

import grpc
from hypothesis import note

from snapreg.errors import REASON_TRAILER
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.store import uses
from snapreg_server.store.session import SECOND
from tests.model.model import Model, Refused
from tests.support.calls import Calls

BECAUSE = "because the test says so"  # other reasons are the server's own words
_PATIENCE = 8  # below the pause of an idle watch, which would hide a missed wake-up


def plain(message):
    """A copy without what the model cannot know."""
    copy = deepcopy(message)
    _strip(copy)
    return copy


def _strip(message):
    for field, value in message.ListFields():
        name = field.name
        if name.endswith(("_at", "timestamp", "epoch")) or (name == "reason" and value != BECAUSE):
            message.ClearField(name)
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for part in [value] if hasattr(value, "ListFields") else value:
                _strip(part)


def outcome(call):
    """A call's result, or the reason why the server or the model refused it."""
    try:
        return call()
    except Refused as error:
        return error.args[0]
    except grpc.RpcError as error:
        return dict(error.trailing_metadata()).get(REASON_TRAILER) or repr(error)


def agree(actual, expected):
    if isinstance(actual, str) or isinstance(expected, str):
        assert actual == expected
    elif isinstance(expected, list):
        assert [plain(item) for item in actual] == [plain(item) for item in expected]
    else:
        assert plain(actual) == plain(expected)


def _last(snapshots):
    return snapshots[-1].revision if snapshots else 0


class Pair:
    """The server may hold earlier histories. `close` leaves nothing that could change later."""

    def __init__(self, server, seen):
        self.server = server
        self._cursor = None
        self._connect()
        self.model = Model(self._cursor.revision, seen)
        newest = self.calls.ListSnapshots(page_size=1).snapshots
        self._since = newest[0].created_at + 1 if newest else 0
        self._first_totals = self._totals()

    def _connect(self):
        self.calls = Calls(self.server.address)
        request = rpc.WatchRequest(cursor=self._cursor)
        self._watch = self.calls.stub.Watch(request, wait_for_ready=True)
        self._cursor = next(self._watch).cursor

    def close(self):
        for execution_id in self.model.processes:
            self.calls.EndExecution(execution_id=execution_id)
        self._disconnect()

    def _disconnect(self):
        self._watch.cancel()
        self.calls.channel.close()

    def ask(self, method, fields, model_fields=None):
        return self.begin(method, fields, model_fields)()

    def begin(self, method, fields, model_fields=None):
        """Sends a request. Calling the result waits for the answer and then asks the model."""
        note(f"  {method} {fields}")
        request_type = getattr(rpc, f"{method}Request")
        call = getattr(self.calls.stub, method).future(request_type(**fields), timeout=_PATIENCE)

        def finish():
            actual = outcome(call.result)
            many = getattr(actual, "snapshots", None) or [getattr(actual, "snapshot", None)]
            self.model.random_ids = [getattr(s, "id", "") for s in many] + [""] * 9
            request = request_type(**{**fields, **(model_fields or {})})
            if method == "BatchLookupByGraphHash":
                actual.snapshots.sort(key=lambda snapshot: snapshot.record.graph_hash)
            agree(actual, outcome(lambda: self.model.answer(method, request)))
            return actual

        return finish

    def advance(self, seconds):
        note(f"  {seconds} s pass")
        self.server.advance(seconds)
        self.model.advance(seconds)

    def stall(self, seconds):
        """The server stays up, but finds that it was silent meanwhile."""
        note(f"  stalled for {seconds} s")
        clock = self.server.clock
        tolerated, clock.outage = clock.outage, -1
        self.server.advance(seconds)
        clock.outage = tolerated
        self.model.advance(seconds, outage=True)

    def restart(self, seconds):
        note(f"  down for {seconds} s")
        self._disconnect()
        self.server.stop()
        self.server.clock.offset += seconds * SECOND
        self.server.start()
        self._connect()
        self.server.advance(0)
        self.model.advance(seconds, outage=True)

    def check_list(self, **filters):
        request = rpc.ListSnapshotsRequest(created_since=self._since, **filters)
        found = []
        while True:
            page = self.calls.stub.ListSnapshots(request, timeout=_PATIENCE)
            found += page.snapshots
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        agree(found, self.model.listed(request))

    def check_watch(self):
        """The watch that stays open must have delivered each change once, in order."""
        expected = [s for _, s in self.model.events if s.revision > self._cursor.revision]
        found = []
        while _last(found) < _last(expected):
            response = next(self._watch)
            assert response.snapshots, "the watch fell idle with changes still to deliver"
            found += response.snapshots
            self._cursor = response.cursor
        agree(found, expected)
        assert self._cursor.revision == self.model.revision

    def check_replay(self, **fields):
        request = rpc.WatchRequest(**fields)
        expected = outcome(lambda: self.model.watched(request))
        stream = self.calls.stub.Watch(request, timeout=_PATIENCE)

        def replay():
            found = list(next(stream).snapshots)
            while isinstance(expected, list) and _last(found) < _last(expected):
                found += next(stream).snapshots
            return found

        agree(outcome(replay), expected)
        stream.cancel()

    def check_totals(self):
        totals = self._totals()
        totals.subtract(self._first_totals)
        assert totals == self.model.totals()

    def _totals(self):
        totals = Counter()
        for row in self.server._run(self.server.running.registry.database.read(uses.totals)):
            named = {"finalized": row.finalized, "bytes": row.bytes}
            for name, amount in {**named, "reused": row.hits, "granted": row.misses}.items():
                totals[row.volume, name] = amount
        return totals
