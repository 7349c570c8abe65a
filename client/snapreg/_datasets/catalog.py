"""Answers the same question about many snapshots, without a call to the registry for each."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from snapreg._common import limits
from snapreg._rpc.client import RegistryClient
from snapreg.v1.resources_pb2 import Snapshot

_ROWS_PER_CALL = 10  # listing this many more snapshots costs less than one more call


class Catalog:
    """The registry's entries on every volume. Threads may share it.

    It lists them all once, unless they far outnumber the questions that it expects. Then it asks
    the registry each question instead.
    """

    def __init__(self, registry: RegistryClient, questions: int) -> None:
        self._registry = registry
        self._by_hash = defaultdict[str, list[Snapshot]](list)
        self._by_input = defaultdict[str, list[Snapshot]](list)
        most = questions * _ROWS_PER_CALL
        listed = list(islice(registry.list_snapshots(page_size=min(most, limits.BATCH)), most))
        self._is_complete = len(listed) < most
        for snapshot in listed if self._is_complete else ():
            self._by_hash[snapshot.record.graph_hash].append(snapshot)
            for source in snapshot.inputs:
                self._by_input[source].append(snapshot)

    def with_hash(self, graph_hash: str) -> Iterable[Snapshot]:
        if self._is_complete:
            return self._by_hash.get(graph_hash, ())
        return self._registry.list_snapshots(graph_hash=graph_hash)

    def made_from(self, snapshot_id: str) -> Iterable[Snapshot]:
        if self._is_complete:
            return self._by_input.get(snapshot_id, ())
        return self._registry.list_snapshots(made_from=snapshot_id)
