"""Steady load with clients coming and going, and what it does to long-lived processes."""

import random
import time
from collections import Counter, defaultdict
from statistics import median

import psutil

from tests.faults.cluster import Cluster

_SAMPLE_SECONDS = 2
_KILL_EVERY = 5  # samples
_MB = 1e6


def soak(report, database, directory, seed, seconds):
    """Gives {measure: its samples}."""
    chance, samples, kills = random.Random(seed), defaultdict(list), 0
    with Cluster(database, directory, seed) as cluster:
        cluster.start()
        processes = {"server": cluster.replicas[0].process}
        for kind, blocking in (("blocking", True), ("asyncio", False)):
            pace = {"blocking": blocking, "lease": 3, "rest": 0.1}
            processes[f"{kind} client"] = cluster.add_worker(**pace, steps=10**12)
            cluster.add_worker(**pace)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(_SAMPLE_SECONDS)
            for name, child in processes.items():
                process = psutil.Process(child.pid)
                samples[f"{name}: resident MB"].append(process.memory_info().rss / _MB)
                samples[f"{name}: threads"].append(process.num_threads())
                samples[f"{name}: descriptors"].append(process.num_fds())
            if not cluster.postgres:
                for name, file in (("WAL", "snapreg.db-wal"), ("database", "snapreg.db")):
                    samples[f"{name} MB"].append((directory / file).stat().st_size / _MB)
            if len(samples["server: threads"]) % _KILL_EVERY == 0:
                passing = [w for w in cluster.workers if w not in processes.values()]
                cluster.replace_worker(chance.choice(passing))
                kills += 1
        report.add(cluster.finish(), Counter({"client killed": kills}))
    return samples


def table(samples):
    """The median of each tenth of the run."""
    lines = [f"{'tenth of the run':30}" + "".join(f"{n:7}" for n in range(1, 11))]
    for name, values in samples.items():
        tenths = [values[len(values) * n // 10 : len(values) * (n + 1) // 10] for n in range(10)]
        lines.append(f"{name:30}" + "".join(f"{median(tenth):7.1f}" for tenth in tenths))
    return "\n".join(lines)
