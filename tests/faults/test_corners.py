"""Corners that a run under faults reaches only by luck, here made certain."""

from functools import partial

import pytest

from snapreg.files import collection
from snapreg_server.store.session import SECOND, Clock
from snapreg_server.testing import Server
from tests.faults import data


@pytest.mark.parametrize("writes_on", [True, False])
def test_a_stalled_writer_whose_directory_was_collected_gets_the_winner(writes_on, tmp_path):
    build = partial(data.write, "key")

    def stall(directory):
        server.advance(6001)
        other = server.client()
        other.materialize("key", tmp_path, build)
        findings = collection.collect(other, collection.plan(other, tmp_path))
        assert sorted(finding.outcome for finding in findings) == ["deleted", "spared"]
        if writes_on:
            build(directory)

    with Server(clock=Clock(outage=60 * SECOND)) as server:
        directory = server.client(lease_ttl=6000).materialize("key", tmp_path, stall)
    assert data.flaw("key", directory) is None
