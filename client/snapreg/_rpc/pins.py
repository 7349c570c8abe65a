"""Which snapshots an execution keeps from collection, and what the server has yet to hear."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import batched

from snapreg._common import limits
from snapreg._rpc.retries import new_id
from snapreg.v1.registry_pb2 import ReleasePinsRequest


class Pins:
    """The server keeps one pin for each execution, so its users are counted here.

    The execution's lock guards it.
    """

    def __init__(self) -> None:
        self.users: Counter[str] = Counter()
        self.missing: set[str] = set()  # held here, but perhaps not on the server
        # Those that the server did not know. An import may bring them back, so it is asked again.
        self.unknown: set[str] = set()
        # A request is repeated unchanged until it is answered. It then takes effect once, and a
        # late copy cannot drop a pin that was taken afterwards.
        self.releases: list[ReleasePinsRequest] = []
        self.answered_releases = 0
        self._released_at: dict[str, float] = {}  # `answered_releases` after its latest release

    def drop(self, users: Mapping[str, int], execution_id: str) -> None:
        unused = []
        for snapshot_id, count in users.items():
            self.users[snapshot_id] -= count
            if self.users[snapshot_id] <= 0:
                del self.users[snapshot_id]
                self.missing.discard(snapshot_id)
                self.unknown.discard(snapshot_id)
                self._released_at[snapshot_id] = math.inf
                unused.append(snapshot_id)
        for ids in batched(unused, limits.BATCH, strict=False):
            self.releases.append(
                ReleasePinsRequest(
                    execution_id=execution_id or new_id(), snapshot_ids=ids, request_id=new_id()
                )
            )

    def answered(self, request: ReleasePinsRequest) -> None:
        if request in self.releases:
            self.releases.remove(request)
            self.answered_releases += 1
            pending = {each for later in self.releases for each in later.snapshot_ids}
            for snapshot_id in set(request.snapshot_ids) - pending:
                self._released_at[snapshot_id] = self.answered_releases
                if snapshot_id in self.users:
                    self.missing.add(snapshot_id)

    def released_since(self, snapshot_id: str, answered_releases: int) -> bool:
        """Whether a release may have reached the server after a claim that was sent back then."""
        return self._released_at.get(snapshot_id, 0) > answered_releases
