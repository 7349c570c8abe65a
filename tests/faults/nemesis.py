"""The faults. Those of one deck come one at a time, and the decks overlap."""

import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import psutil

import snapreg
from snapreg.files import collection, verification

_TRIES = 3  # a fault gives False if it found nothing to strike

# Bytes that only this kind of request holds; see workload.py.
_MARKERS = {
    "register": b"registering",
    "claim": b"claiming",
    "finalize": b"/finalizing",
    "materialize's finalize": b"xxh3:",
    "invalidate": b"retired",
    "delete": b"deleting",
}


def strike(cluster, seconds):
    """Deals faults for that long, and until each has been tried. Gives their counts."""
    deadline = time.monotonic() + seconds
    decks = [
        deck(cluster) for deck in (_client_faults, _network_faults, _server_faults, _storage_faults)
    ]
    # The longest calm between two faults. A long run must leave the jobs time to work.
    calms = [0.3 + seconds * share for share in (0.1, 0.05, 0.25, 0.15)]

    def deal(number):
        chance, counts = random.Random(f"{cluster.seed}/{number}"), Counter()
        deck = list(decks[number].items())
        while True:
            for name, fault in chance.sample(deck, len(deck)):
                counts[name] += any(fault(chance) is not False for _ in range(_TRIES))
                time.sleep(chance.uniform(0, calms[number]))
                if len(counts) == len(deck) and time.monotonic() > deadline:
                    return counts

    with ThreadPoolExecutor(len(decks)) as pool:
        return sum(pool.map(deal, range(len(decks))), Counter())


def _client_faults(cluster):
    def kill(chance):
        cluster.replace_worker(chance.choice(cluster.workers))

    def pause(chance):
        with _paused(chance.choice(cluster.workers)):
            time.sleep(chance.uniform(0.1, 1.5))

    def stall(place, then_kill, chance):
        """It stops itself while it holds a claim, and stays so until that is taken over."""
        # A stream outlives a pause by nine seconds, so only one kind of stall waits for that.
        slow = place == "build" and not then_kill
        worker = chance.choice(cluster.workers if slow else cluster.unary_workers())
        worker.stdin.write(place)
        worker.stdin.flush()
        if not _within(5, lambda: psutil.Process(worker.pid).status() == "stopped"):
            cluster.replace_worker(worker)  # or it would stop later, with nobody to wake it
            return False
        with _paused(worker):
            _within(20 if place == "build" else 3, lambda: not holds_claims(worker))
            time.sleep(chance.random() / 2)
            if then_kill:
                cluster.replace_worker(worker)
        return True

    def holds_claims(worker):
        writing = cluster.registry.list_snapshots(state=snapreg.WRITING)
        return any(snapshot.writer.pid == worker.pid for snapshot in writing)

    def fill_disk(chance):
        with _disk_full(chance.choice(cluster.workers), chance.randrange(4000)):
            time.sleep(chance.uniform(0.3, 1))

    def spoil_listings(chance):
        worker = chance.choice(cluster.workers)
        worker.stdin.write("listings")
        worker.stdin.flush()
        time.sleep(1.2)

    return {
        "listings failed": spoil_listings,
        "client killed": kill,
        "client paused": pause,
        "client paused in a build": partial(stall, "build", False),
        "client paused before finalizing": partial(stall, "claim", False),
        "client killed in a build": partial(stall, "build", True),
        "data disk full": fill_disk,
    }


def _network_faults(cluster):
    proxies = [replica.proxy for replica in cluster.replicas]

    def dropped():
        return sum(proxy.dropped for proxy in proxies)

    def drop(marker, chance):
        before = dropped()
        for proxy in proxies:
            proxy.marker = marker
        happened = _within(3, lambda: dropped() > before)
        for proxy in proxies:
            proxy.marker = None
        return happened

    drops = {f"reply dropped: {call}": partial(drop, mark) for call, mark in _MARKERS.items()}
    return {"connections cut": lambda chance: chance.choice(proxies).cut(), **drops}


def _server_faults(cluster):
    postgres = cluster.postgres

    def restart(number, chance):
        replica = chance.choice(cluster.replicas)
        cluster.expect_running(replica.process)
        replica.process.send_signal(number)
        replica.process.wait(60)
        replica.kill()
        replica.start()

    def pause(chance):
        with _paused(chance.choice(cluster.replicas).process):
            time.sleep(chance.uniform(0.2, 2.5))

    def fill_sqlite_disk(chance):
        with _disk_full(cluster.replicas[0].process, chance.choice([0, 2**20])):
            time.sleep(chance.uniform(0.3, 1.5))

    def step_clock(chance):
        cluster.set_clock(chance.choice([-1, 1]) * chance.choice([5, 3600, 3 * 86_400]))

    def restart_postgres(mode, chance):
        postgres.stop(mode)
        postgres.start()

    def fill_postgres_disk(chance):
        """Its next write to the WAL fails. It panics, and recovers with new processes."""
        pid = int((postgres.directory / "data/postmaster.pid").read_text().split()[0])
        postmaster = psutil.Process(pid)
        children = postmaster.children()
        for child in children:
            command = ["prlimit", "--fsize=0:", f"--pid={child.pid}"]
            subprocess.run(command, user=postmaster.uids().real, stderr=subprocess.DEVNULL)
        happened = _within(10, lambda: not any(child.is_running() for child in children))
        cluster.registry.lookup("any")  # waits for the recovery
        return happened

    def then_work(fault, chance):
        """Or a slow machine would spend a short run starting servers."""
        happened = fault(chance)
        enough = cluster.history_bytes() + 30_000
        _within(10, lambda: cluster.history_bytes() > enough)
        return happened

    faults = {
        "server killed": partial(restart, signal.SIGKILL),
        "server stopped": partial(restart, signal.SIGTERM),
        "server paused": pause,
        "clock stepped": step_clock,
        "registry disk full": fill_postgres_disk if postgres else fill_sqlite_disk,
    }
    if postgres:
        faults["database restarted"] = partial(restart_postgres, "fast")
        faults["database crashed"] = partial(restart_postgres, "immediate")
    return {name: partial(then_work, fault) for name, fault in faults.items()}


def _storage_faults(cluster):
    def copy_root(chance):
        """It is copied while jobs write, so the copy lacks files that the original has."""
        copy = cluster.directory / "copy"
        subprocess.run(["cp", "-a", cluster.root, copy], stderr=subprocess.DEVNULL)
        with suppress(snapreg.Unavailable), snapreg.Client(cluster.address) as registry:
            verification.verify(registry, copy)
            collection.collect(registry, collection.plan(registry, copy, max_size=0))
        shutil.rmtree(copy)

    def back_up(chance):
        backup = cluster.directory / f"backup{len(cluster.backups)}"
        command = [sys.executable, "-m", "snapreg_server", "backup", "--database", cluster.url]
        if subprocess.run([*command, backup], capture_output=True).returncode:
            return False
        cluster.backups.append(backup)
        return True

    def fill_disk(chance):
        ballast = cluster.storage / "ballast"
        deadline = time.monotonic() + chance.uniform(0.3, 1.5)
        with ballast.open("wb", buffering=0) as file:
            while time.monotonic() < deadline:  # which also takes the room that others free
                try:
                    file.write(bytes(2**20))
                except OSError:
                    time.sleep(0.01)
        ballast.unlink()

    faults = {"root copied, and the copy collected": copy_root}
    if not cluster.postgres:
        faults["backup restored over a moved root"] = back_up
    if cluster.small_disk:
        faults["disk really full"] = fill_disk
    return faults


@contextmanager
def _paused(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def _disk_full(process, size):
    """No file can be written past `size`."""
    _, most = before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, most))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)


def _within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not (held := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return held
