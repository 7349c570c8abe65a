"""Rows at sizes that would strain memory, open files and 32-bit offsets.

python -m tests.rows.limits
"""

import resource
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil

import snapreg
from snapreg_server.testing import Server


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes(work):
    """Of the process's own memory. Mapped files are the kernel's to drop."""
    process, done, samples = psutil.Process(), threading.Event(), []

    def sample():
        while True:
            info = process.memory_info()
            samples.append(info.rss - info.shared)
            if done.wait(0.005):
                return

    (thread := threading.Thread(target=sample)).start()
    try:
        work()
    finally:
        done.set()
        thread.join()
    return max(samples) / 1e6


def tokens(count):
    row = np.arange(100, dtype=np.int32)
    return ({"n": n, "tokens": row[: 50 + n % 50]} for n in range(count))


def memory(registry, root, count):
    """For writing one part of so many rows, reading them, and shuffling them."""

    def get():
        return snapreg.rows(tokens, [count], root, registry=registry)

    def read(seed):
        total = sum(int(batch["n"].sum()) for batch in get().batches(256, seed))
        assert total == count * (count - 1) // 2

    return [peak_megabytes(work) for work in (get, lambda: read(None), lambda: read(0))]


def check_memory(registry, root, count):
    small, large = (in_new_process(memory, registry, root, n) for n in (count, 10 * count))
    assert all(after < before + 20 for before, after in zip(small, large, strict=True))
    return f"MB in writing, reading and shuffling: {np.round(small)}, then {np.round(large)}"


def many_inputs(registry, root, count, open_files):
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    for _ in ("cold", "warm"):
        rows = snapreg.rows(lambda n: {"n": n}, range(count), root, registry=registry)
    shuffled = np.concatenate([batch["n"] for batch in rows.batches(1000, seed=0)])
    assert (np.sort(shuffled) == np.arange(count)).all() and rows.to_arrow().num_rows == count
    assert [row["n"] for row in rows] == list(range(count))
    return f"{count:,} inputs in {len(rows.snapshot.inputs):,} parts, with {open_files:,} files"


def large_part(registry, root):
    def large(_):
        yield {"data": bytes(2**31) + b"end\0"}
        yield {"data": b"after"}

    rows = snapreg.rows(large, [0], root, registry=registry)
    first, second = next(rows.batches(2))["data"]
    assert (len(first), first[-4:], second) == (2**31 + 4, b"end\0", b"after")
    assert rows[1] == {"data": b"after"} and rows.to_arrow().num_rows == 2
    return "a value of over 2 GB, and one after it"


if __name__ == "__main__":
    for check, *arguments in [(check_memory, 300_000), (many_inputs, 10**6, 1024), (large_part,)]:
        with tempfile.TemporaryDirectory() as root, Server() as server:
            started = time.monotonic()
            result = in_new_process(check, server.client(), root, *arguments)
            print(f"{result} ({time.monotonic() - started:.0f} s)", flush=True)
