"""Several server processes on one PostgreSQL database, some of them dying or freezing."""

import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from unittest import mock

import pytest

import snapreg
from snapreg import Snapshot
from snapreg_server.store.dialects import Postgres as Dialect
from tests.support.calls import done
from tests.support.load import Load, in_background, waiter
from tests.support.maintenance import holding, sql
from tests.support.postgres import Postgres
from tests.support.processes import ServerProcess, eventually


def blocked(url):
    """How many connections are waiting for a lock."""
    waiting = (
        "FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    )
    return sql(url, f"SELECT count(*) {waiting}")[0][0]


def launched(stack, url, count):
    replicas = [ServerProcess(url) for _ in range(count)]
    for replica in replicas:
        replica.launch()
        stack.callback(replica.kill)
    return replicas


def test_eight_replicas_start_at_once_on_an_empty_database(postgres_url):
    with ExitStack() as stack:
        with holding(postgres_url, Dialect.lock_schema):  # so that all reach the schema together
            replicas = launched(stack, postgres_url, 8)
            eventually(lambda: blocked(postgres_url) == 8, 60)
        for revision, replica in enumerate(replicas, 1):
            with snapreg.Client(replica.ready().address) as registry:
                assert registry.register(done(f"h{revision}")).revision == revision


class Cluster:
    def __init__(self, postgres, url, replicas):
        self.postgres, self.url, self.replicas = postgres, url, replicas
        self.address = ",".join(replica.address for replica in replicas)
        self.clients = ExitStack()

    def only(self, number, **options):
        return self.clients.enter_context(snapreg.Client(self.replicas[number].address, **options))

    def any(self, **options):
        """A client of all the replicas, which tries the first one first."""
        with mock.patch("snapreg._rpc.retries.random.randrange", return_value=0):
            return self.clients.enter_context(snapreg.Client(self.address, **options))

    @contextmanager
    def first_frozen(self):
        self.replicas[0].process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.replicas[0].process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def shared_cluster(postgres):  # asked for only to check that PostgreSQL is installed
    with Postgres() as own, ExitStack() as stack:
        url = own.new_database()
        yield Cluster(own, url, [replica.ready() for replica in launched(stack, url, 3)])


@pytest.fixture
def cluster(shared_cluster):
    with shared_cluster.clients:
        yield shared_cluster


@pytest.fixture
def key():
    return secrets.token_hex(8)


def test_claimants_on_three_replicas_get_one_writer(cluster, key):
    clients = [cluster.only(n % 3) for n in range(24)]
    waiting = set()

    def claim(registry):
        with registry.claim(key, on_wait=lambda holder: waiting.add(registry.run_id)) as claim:
            if claim.granted:
                eventually(lambda: len(waiting) == len(clients) - 1)
                claim.finalize()
            return claim.granted, claim.snapshot.id

    with ThreadPoolExecutor(len(clients)) as pool:
        granted, ids = zip(*pool.map(claim, clients), strict=True)
    assert sum(granted) == len(set(ids)) == 1


def test_a_write_is_visible_on_every_replica_at_once(cluster, key):
    clients = [cluster.only(n) for n in range(3)]
    for n in range(30):
        with clients[n % 3].claim(f"{key}{n}") as claim:
            snapshot = claim.finalize()
        assert [registry.lookup(f"{key}{n}") for registry in clients] == [snapshot] * 3


def test_a_finalize_wakes_waiters_on_other_replicas(cluster, key):
    # Neither the lease nor the wait runs out during the test, so only a wake-up can end it.
    claim = cluster.only(0, lease_ttl=3600).claim(key)
    with mock.patch("snapreg._rpc.claims._WATCHED_WAIT_SECONDS", 3600):
        waits = [waiter(cluster.only(n), key) for n in (1, 2)]
    for n in (1, 2):
        cluster.only(n).register(done(f"{key} behind the waiter's first write"))
    snapshot = claim.finalize()
    assert [wait.result(60).snapshot.id for wait in waits] == [snapshot.id] * 2


def test_killing_a_replica_then_postgres_under_load(cluster, key):
    holder, watcher = cluster.any(lease_ttl=3), cluster.any()
    claim = holder.claim(key)
    wait = waiter(cluster.any(), key)
    watch = watcher.watch()
    first = watch.cursor.revision + 1
    seen = in_background(list, takewhile(lambda s: s.record.graph_hash != "the end", watch))

    with Load(cluster.address) as load:
        load.carries_on()
        cluster.replicas[0].kill()
        cluster.replicas[0].launch()
        load.carries_on()
        cluster.replicas[0].ready()
        cluster.postgres.stop("immediate")
        with pytest.raises(snapreg.Unavailable, match="database cannot be used now"):
            cluster.only(1, timeout=3.5).lookup(key)  # this outlasts the holder's lease
        cluster.postgres.start()
        load.carries_on()

    assert not wait.done()
    assert claim.finalize().id == wait.result(60).snapshot.id
    last = watcher.register(done("the end")).revision
    assert [snapshot.revision for snapshot in seen.result(60)] == list(range(first, last))
    load.check(watcher)


@contextmanager
def frozen_anywhere(cluster, write):
    with cluster.first_frozen():
        yield write()


@contextmanager
def frozen_with_the_write_lock(cluster, write):
    with holding(cluster.url) as gate:
        eventually(lambda: blocked(cluster.url) == 3)  # every replica writes twice a second
        [(before,)] = gate.execute("SELECT alive_at FROM status")
        with cluster.first_frozen():
            gate.commit()
            yield write()
    # Holders often renew before a waiter acts, but their claims must not hang on that race.
    assert sql(cluster.url, "SELECT resumed_at FROM status") >= [
        (before + Dialect.FROZEN_MS * 1000,)
    ]


@contextmanager
def frozen_while_sending_rows(cluster, write):
    """PostgreSQL then counts the connection as active, so no timeout of its own applies."""
    with holding(cluster.url, "LOCK TABLE snapshots IN SHARE MODE") as gate:
        writing = write(padding={f"part{n}": "x" * 1000 for n in range(16)}, count=1000)
        stuck = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'COPY snapshots%'"
        eventually(lambda: sql(cluster.url, f"{stuck} AND wait_event_type = 'Lock'"))
        with cluster.first_frozen():
            gate.commit()
            yield writing


@pytest.mark.parametrize(
    "frozen", [frozen_anywhere, frozen_with_the_write_lock, frozen_while_sending_rows]
)
def test_clients_leave_a_frozen_replica_and_keep_their_claims(cluster, key, frozen):
    writer, healthy = cluster.any(timeout=120, lease_ttl=12), cluster.only(1, timeout=120)
    claim = cluster.any(lease_ttl=4).claim(key)  # shorter than the lock stays frozen
    waits = [waiter(cluster.any(lease_ttl=6), key), waiter(healthy, key)]

    def write(count=1, padding=None):
        new = [Snapshot(record=done(f"{key}{n}"), name=key) for n in range(count)]
        for snapshot in new:
            snapshot.ingredients.update(padding or {})
        return in_background(writer.register_many, new)

    def renewed_at():
        return healthy.get_snapshot(claim.snapshot.id).execution.renewed_at

    with frozen(cluster, write) as writing:
        written = writing.result(120)
        before = renewed_at()
        eventually(lambda: renewed_at() > before)
        assert not any(wait.done() for wait in waits)
        snapshot = claim.finalize()
        assert [wait.result(60).snapshot.id for wait in waits] == [snapshot.id] * 2

    # Thawed, it serves again, and does not repeat the write that it had been sent.
    thawed = cluster.only(0)
    thawed.register(done(f"{key} after"))
    assert list(thawed.list_snapshots(name=key)) == written[::-1]
