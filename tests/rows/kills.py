"""Kills jobs at random while all of them build and stream the same rows.

python -m tests.rows.kills [ROUNDS]
"""

import random
import sys
import tempfile
import time
from contextlib import ExitStack

from snapreg_server.testing import Server
from tests.support.processes import Job

PARTS, EACH = 40, 5
PROGRAM = f"""
    import sys, time, snapreg, snapreg._rows.recipes

    def slow(number):
        for row in range({EACH}):
            time.sleep(0.02)
            yield {{"n": number * {EACH} + row}}

    registry = snapreg.Client(sys.argv[1], lease_ttl=2)
    print("ready")
    input()
    for row in snapreg.rows(slow, range({PARTS}), sys.argv[2], stream=True, registry=registry):
        print(row["n"])
    print("end")
"""


def one_round(server, root, seed):
    """Two of five jobs live. Returns how many builds were lost."""
    chance, expected = random.Random(seed), [*map(str, range(PARTS * EACH)), "end"]
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(PROGRAM, server.address, root)) for _ in range(5)]
        for job in jobs:
            stack.callback(job.kill)
        assert [job.hear() for job in jobs] == ["ready"] * 5
        for job in jobs:
            job.say()
        for victim in jobs[:3]:
            time.sleep(chance.uniform(0.05, 0.4))
            victim.kill()
        for victim in jobs[:3]:
            lines = victim.stdout.read().split("\n")[:-1]
            assert lines == expected[: len(lines)]
        assert [job.finish() for job in jobs[3:]] == [expected] * 2
    entries = list(server.client().list_snapshots())
    assert sum(s.finalized_at > 0 for s in entries) == PARTS + 1  # nothing was finished twice
    return sum(not s.finalized_at for s in entries)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 10):
        with tempfile.TemporaryDirectory() as root, Server() as server:
            print(f"round {seed}: all rows in order; {one_round(server, root, seed)} parts redone")
