"""Steady writes in the background, with a record of those that were acknowledged."""

import itertools
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import snapreg
from tests.support.calls import done
from tests.support.processes import eventually


class Load:
    """Its clients get no help: any error that reaches one fails the test."""

    def __init__(self, address, writers=3):
        self.acknowledged = []
        self._address = address
        self._counts = [0] * writers
        self._stopped = threading.Event()
        self._pool = ThreadPoolExecutor(writers)

    def __enter__(self):
        self._writers = [self._pool.submit(self._write, n) for n in range(len(self._counts))]
        return self

    def __exit__(self, *error):
        self._stopped.set()
        for writer in self._writers:
            writer.result()
        self._pool.shutdown()

    def carries_on(self):
        """Returns once every writer has had several more writes acknowledged."""
        for n, count in enumerate(list(self._counts)):
            eventually(lambda: self._counts[n] > count + 5 or self._writers[n].done(), 60)  # noqa: B023
            if self._writers[n].done():
                self._writers[n].result()

    def check(self, registry):
        """Each acknowledged write is stored, unchanged and only once."""
        stored = list(registry.list_snapshots(name="load"))
        assert sorted(stored, key=_id) == sorted(self.acknowledged, key=_id)

    def _write(self, number):
        with snapreg.Client(self._address, timeout=60, lease_ttl=6) as registry:
            for step in itertools.takewhile(
                lambda _: not self._stopped.wait(0.002), itertools.count()
            ):
                key = secrets.token_hex(8)
                if step % 2:
                    snapshot = registry.register(done(key), name="load")
                else:
                    with registry.claim(key, name="load") as claim:
                        snapshot = claim.finalize(num_elements=step, timeout=60)
                self.acknowledged.append(snapshot)
                self._counts[number] += 1


def _id(snapshot):
    return snapshot.id


def in_background(function, *arguments):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def waiter(registry, graph_hash):
    """Once it has been told to wait: a future of the claim that ends the wait."""
    waiting = threading.Event()
    future = in_background(
        lambda: registry.claim(graph_hash, timeout=120, on_wait=lambda holder: waiting.set())
    )
    assert waiting.wait(60)
    return future
