"""Timing, and Markdown tables of the results."""

import statistics
import time
from dataclasses import dataclass, field

import psutil


@dataclass
class Samples:
    """One kind of work on one system, gathered over several rounds."""

    latencies: list = field(default_factory=list)
    seconds: float = 0
    server_cpu: float = 0

    @property
    def median(self):
        return statistics.median(self.latencies)

    @property
    def p99(self):
        return sorted(self.latencies)[int(len(self.latencies) * 0.99)]

    @property
    def rate(self):
        return len(self.latencies) / self.seconds

    @property
    def cpu_per_call(self):
        return self.server_cpu / len(self.latencies)


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def repeat(work, seconds, least=3):
    """The latency of each of as many calls as fit."""
    latencies = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(latencies) < least:
        latencies.append(timed(work))
    return latencies


def compare(works, rounds=5, seconds=0.3, least=3):
    """The median time of each piece of work. They take turns, so drift touches all alike."""
    latencies = [[] for _ in works]
    for _ in range(rounds):
        for work, found in zip(works, latencies, strict=True):
            found += repeat(work, seconds, least)
    return [statistics.median(found) for found in latencies]


def family(pids):
    parents = [psutil.Process(pid) for pid in pids]
    return parents + [child for parent in parents for child in parent.children(recursive=True)]


def cpu_seconds(pids):
    return sum(sum(process.cpu_times()[:4]) for process in family(pids))


def resident(pids):
    """Shared pages are divided among the processes that share them."""
    return sum(process.memory_full_info().pss for process in family(pids))


def duration(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def megabytes(size):
    return f"{size / 1e6:.0f} MB"


def table(title, *headings):
    print(f"\n### {title}\n")
    row(*headings)
    print("|" + "---|" * len(headings))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
