import os
import re
import secrets
import signal
from contextlib import ExitStack

import pytest
from hypothesis import settings

from snapreg_server.store.session import SECOND, Clock
from snapreg_server.testing import Server
from tests.support import needs
from tests.support.calls import Calls
from tests.support.postgres import Postgres, find_binaries
from tests.support.processes import Job
from tests.support.s3 import moto_bucket

os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
for name in [name for name in os.environ if name.startswith("SNAPREG_")]:
    if not name.startswith("SNAPREG_TEST_"):
        del os.environ[name]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """Keeps the address `local` and snapreg's cache out of the real home directory."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["SNAPREG_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def postgres():
    needs.package("psycopg")
    if not find_binaries():
        needs.missing("PostgreSQL")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.new_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/snapreg.db"


@pytest.fixture
def server(database):
    # A stall on a busy machine must not pass for an outage, and extend the leases under test.
    with Server(database, clock=Clock(outage=60 * SECOND)) as server:
        yield server


@pytest.fixture
def registry(server):
    return server.client(run_id="job")


@pytest.fixture
def transport():
    """How `calls` sends. `both_transports` overrides it."""
    return "unary"


@pytest.fixture
def calls(server, transport):
    calls = Calls(server.address, transport)
    with calls.channel:
        yield calls


@pytest.fixture(scope="session")
def s3_bucket():
    with moto_bucket() as url:
        yield url


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    """An unused root of each kind."""
    if request.param == "s3":
        return f"{request.getfixturevalue('s3_bucket')}/{secrets.token_hex(4)}"
    return str(tmp_path / "root")


@pytest.fixture
def reasons(caplog):
    """Takes the reasons for building that jobs have logged since it was last called."""

    def take():
        found = re.findall(r"cannot reuse .*? \(\w{8}\)\. (.*)", caplog.text)
        caplog.clear()
        return found

    return take


@pytest.fixture
def job():
    """Starts Python programs, and kills those still running at the end."""
    with ExitStack() as stack:

        def start(*arguments, **environment):
            process = stack.enter_context(Job(*arguments, **environment))
            stack.callback(process.kill)
            return process

        yield start
