"""Time snapreg's dataset files beside `Dataset.snapshot()` and print a Markdown table.

    python benchmarks/datasets.py [part of a shape's name ...]

The two take turns, and each figure is a median. Reads are page-cached and drained inside
TensorFlow. Opening a dataset is not timed, nor is the hashing in `Dataset.snapshot()`.
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from snapreg.tf import blocks

ROUNDS = 3


def snapreg_write(dataset: Any, directory: str) -> None:
    blocks.write(dataset, directory)


def snapreg_read(dataset: Any, directory: str) -> Any:
    return blocks.read([directory], dataset.element_spec)


def drain(dataset: Any) -> None:
    # Both readers produce every skipped element in full; none reaches Python.
    for _ in dataset.skip(1_000_000):
        pass


def shapes() -> dict[str, Callable[[], Any]]:
    random = np.random.default_rng(0)
    slices = tf.data.Dataset.from_tensor_slices

    def tokens(*shape: int) -> Any:
        return random.integers(0, 30_000, shape, np.int32)

    def strings(count: int, least: int, most: int) -> Any:
        return tf.constant([random.bytes(n) for n in random.integers(least, most + 1, count)])

    def ragged(count: int, longest: int) -> Any:
        lengths = random.integers(1, longest + 1, count)
        return tf.RaggedTensor.from_row_lengths(tokens(lengths.sum()), lengths)

    def cached(dataset: Any) -> Any:
        """Keep the cost of making the elements out of both sides' times."""
        dataset = dataset.cache()
        for _ in dataset.filter(lambda *_: False):
            pass
        return dataset

    def features(count: int) -> dict[str, Any]:
        return {
            "id": np.arange(count),
            "label": tokens(count),
            "embedding": random.random((count, 32), np.float32),
            "country": strings(count, 2, 2),
            "title": strings(count, 5, 120),
        }

    return {
        "100,000 of 128 int32 tokens": lambda: slices(tokens(100_000, 128)),
        "100,000 strings of 80 bytes": lambda: slices(strings(100_000, 80, 80)),
        "50,000 variable-length rows": lambda: cached(slices(ragged(50_000, 256)).map(tf.identity)),
        "2,000 images of 49 kB": lambda: slices(
            random.integers(0, 256, (2_000, 128, 128, 3), np.uint8)
        ),
        "20,000 dicts of 5 mixed features": lambda: slices(features(20_000)),
        "20,000 strings of 1 to 4,000 bytes": lambda: slices(strings(20_000, 1, 4_000)),
        "1,000 encoded images of 20 to 200 kB": lambda: slices(strings(1_000, 20_000, 200_000)),
        "10,000 ragged tensors": lambda: slices(
            tf.RaggedTensor.from_uniform_row_length(ragged(80_000, 30), 8)
        ),
        "10,000 sparse tensors": lambda: cached(slices(ragged(10_000, 40).to_sparse())),
    }


def measure(dataset: Any) -> dict[str, float]:
    samples = defaultdict(list)

    def timed(name: str, work: Callable[..., None], *arguments: Any) -> None:
        start = time.perf_counter()
        work(*arguments)
        samples[name].append(time.perf_counter() - start)

    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
            their_snapshot = dataset.snapshot(theirs)  # its first pass writes, later ones read
            timed("their write", drain, their_snapshot)
            timed("our write", snapreg_write, dataset, ours)
            our_snapshot = snapreg_read(dataset, ours)
            timed("their read", drain, their_snapshot)
            timed("our read", drain, our_snapshot)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def main(wanted: list[str]) -> None:
    print(f"TensorFlow {tf.__version__}\n")
    print("| Elements | Read: TensorFlow | snapreg | Ratio | Write: TensorFlow | snapreg | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for name, make in shapes().items():
        if wanted and not any(part in name for part in wanted):
            continue
        medians = measure(make())
        cells = [name]
        for work in ("read", "write"):
            theirs, ours = medians[f"their {work}"], medians[f"our {work}"]
            cells += [f"{theirs:.3f} s", f"{ours:.3f} s", f"{theirs / ours:.1f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
