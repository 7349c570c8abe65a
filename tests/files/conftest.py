import pytest

from snapreg._datasets import inspection
from snapreg_server.testing import Server
from tests.support.jobs import Jobs


@pytest.fixture
def jobs(monkeypatch):
    """On a server of their own. A missing file counts as missing at once."""
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 0)
    with Server() as server:
        yield Jobs(server)


@pytest.fixture
def operator(jobs):
    """A client that pins nothing."""
    return jobs.server.client(run_id="operator")
