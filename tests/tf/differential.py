"""Random pipelines, each compared with a mutation of itself, its snapshot and its workers' shares.

    python -m tests.tf.differential FIRST LAST

That tries the seeds from FIRST up to, but without, LAST. It prints how often each comparison was
made, as lines of a count, a tab and a name, so the counts of several runs add up.

Every seed compares its pipeline with its snapshot, and its hash with a mutation's. One seed in four
also stores the mutation, and one in five splits the snapshot among workers. Pipelines are tiny, so
they are cut into two or three parts however little work they hold.
"""

import gc
import logging
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path
from unittest import mock

import tensorflow as tf

import snapreg
import snapreg.tf
from snapreg.tf import _recipes as recipes
from snapreg_server.testing import Server
from tests.tf.workers import together

Dataset = tf.data.Dataset
plain = tf.autograph.experimental.do_not_convert
MOST_WORKERS = 8


def _paths(a, b):
    """Files whose names stay the same when their contents change."""
    paths = [f"{n}.txt" for n in range(MOST_WORKERS)]
    for n, path in enumerate(paths):
        text = "".join(f"{7 * n + i + b * (n == 3)}\n" for i in range(1 + (n + a) % 3))
        if not os.path.exists(path) or Path(path).read_text() != text:
            Path(path).write_text(text)
    return paths


def _numbers(lines):
    return lines.map(lambda line: tf.strings.to_number(line, tf.int64))


def _first_number(path):
    return tf.strings.to_number(tf.strings.split(tf.io.read_file(path))[0], tf.int64)


def _listed(a, b, seed):
    _paths(a, b)
    return _numbers(Dataset.list_files("?.txt", seed=seed).flat_map(tf.data.TextLineDataset))


def _computed(a, b):
    names = Dataset.range(len(_paths(a, b)))
    return names.map(lambda n: _first_number(tf.as_string(n) + ".txt"))


def _python(ds, a, b, stateful):
    def call(x):
        y = tf.numpy_function(lambda x: x * a + b, [x], tf.int64, stateful=stateful)
        return tf.ensure_shape(y, [])

    return ds.map(call)


def _options(ds, a, b):
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = a % 2 == 0
    options.autotune.enabled = b % 2 == 0
    return ds.with_options(options)


def _variable(ds, a, b):
    variable = tf.Variable(a, dtype=tf.int64)
    return ds.map(lambda x: x * b + variable)


def _table(ds, a, b):
    keys, values = tf.constant([0, a], tf.int64), tf.constant([b, 7], tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), 0)
    return ds.map(lambda x: x + table.lookup(x % 4))


def _draw(seed):
    return tf.random.uniform([], 0, 50, tf.int64, seed=seed)


def _paired(*datasets):
    return Dataset.zip(*datasets).map(lambda x, y: 3 * x + y)


def _spread(x):
    return Dataset.range(x, x + x % 3)


# Each takes two small numbers, and gives int64 scalars.
SOURCES = {
    "range": lambda a, b: Dataset.range(a, 14, b),
    "slices": lambda a, b: Dataset.from_tensor_slices(tf.constant([a, 5, b, 8, 2, 9], tf.int64)),
    "text files": lambda a, b: _numbers(tf.data.TextLineDataset(_paths(a, b))),
    "CSV files": lambda a, b: tf.data.experimental.CsvDataset(_paths(a, b), [tf.int64]).map(abs),
    "whole files": lambda a, b: Dataset.from_tensor_slices(_paths(a, b)).map(_first_number),
    "computed paths": _computed,
    "seeded listing": lambda a, b: _listed(a, b, a),
    "unseeded listing": lambda a, b: _listed(a, b, None),
    "generator": lambda a, b: Dataset.from_generator(
        lambda: range(a, 9 + b), output_signature=tf.TensorSpec([], tf.int64)
    ),
}
STAGES = {
    "map": lambda ds, a, b: ds.map(lambda x: x * a + b),
    "parallel map": lambda ds, a, b: ds.map(lambda x: x + b, a),
    "filter": lambda ds, a, b: ds.filter(lambda x: x % (a + 1) != b),
    "flat_map": lambda ds, a, b: ds.flat_map(lambda x: _spread(x + a)),
    "interleave": lambda ds, a, b: ds.interleave(_spread, a, b),
    "batch": lambda ds, a, b: ds.batch(a + 1, b == 1).map(tf.reduce_sum),
    "unbatch": lambda ds, a, b: ds.batch(a + 1, b == 1).unbatch(),
    "skip and take": lambda ds, a, b: ds.skip(a).take(3 * b),
    "shard": lambda ds, a, b: ds.shard(a + 1, b % (a + 1)),
    "enumerate": lambda ds, a, b: ds.enumerate(a).map(lambda i, x: i * b + x),
    "scan": lambda ds, a, b: ds.scan(tf.constant(a, tf.int64), lambda s, x: (s + x, s + b)),
    "cache": lambda ds, a, b: ds.cache(),
    "repeat": lambda ds, a, b: ds.repeat(a),
    "prefetch": lambda ds, a, b: ds.prefetch(a),
    "two branches": lambda ds, a, b: _paired(ds, ds.prefetch(a) if b % 2 else ds),
    "options": _options,
    "variable": _variable,
    "table": _table,
    "callback": lambda ds, a, b: _python(ds, a, b, True),
    "stateless callback": lambda ds, a, b: _python(ds, a, b, False),
    "seeded shuffle": lambda ds, a, b: ds.shuffle(a + 2, b),
    "seeded draws": lambda ds, a, b: ds.map(lambda x: x * a + _draw(b)),
    "unseeded shuffle": lambda ds, a, b: ds.shuffle(a + 2, reshuffle_each_iteration=b > 1),
}
# What a job does with the snapshot, before it batches.
LATER = {
    "map": lambda ds: ds.map(lambda x: x + 1),
    "filter": lambda ds: ds.filter(lambda x: x % 3 > 0),
    "seeded shuffle": lambda ds: ds.shuffle(5, 1),
    "unseeded shuffle": lambda ds: ds.shuffle(50),
    "repeat": lambda ds: ds.repeat(2),
    "take": lambda ds: ds.take(5),
    "skip": lambda ds: ds.skip(2),
    "enumerate": lambda ds: ds.enumerate().map(lambda i, x: 3 * i + x),
    "zip with a range": lambda ds: _paired(ds, Dataset.range(99)),
    "zip with itself": lambda ds: _paired(ds, ds),
    "dropped remainder": lambda ds: ds.batch(3, True).unbatch(),
}
_BY_POSITION = {"take", "skip", "enumerate", "dropped remainder"} | {
    name for name in LATER if name.startswith("zip")
}
_BLIND_TO_ORDER = {"map", "parallel map", "filter", "flat_map", "interleave", "repeat", "prefetch"}
_BLIND_TO_ORDER |= {"options", "variable", "table", "callback", "stateless callback"}


@plain
def build(steps):
    (source, *numbers), *stages = steps
    dataset = SOURCES[source](*numbers)
    for name, *numbers in stages:
        dataset = STAGES[name](dataset, *numbers)
    return dataset


def comparable(steps, dataset):
    """Its data. Of an unseeded pipeline, what all of its draws share, which may be nothing."""
    names = [name for name, *_ in steps]
    values = [int(x) for x in dataset.as_numpy_iterator()]
    unseeded = [i for i, name in enumerate(names) if "unseeded" in name]
    if not unseeded:
        return values
    later = {name for name in names[unseeded[0] :] if "unseeded" not in name}
    return sorted(values) if later <= _BLIND_TO_ORDER else None


def races(steps):
    """Whether two branches take from one source of randomness in an order that timing decides."""
    stages = iter(steps)
    if any(name == "seeded draws" for name, *_ in stages) and any(
        name == "two branches" and prefetches % 2 for name, _, prefetches in stages
    ):
        return True
    names = iter(name for name, *_ in steps)
    shuffles = any(name in ("seeded shuffle", "seeded listing") for name in names)
    return shuffles and "repeat" in names and "two branches" in names


def mutated(steps, rng):
    steps = [list(step) for step in steps]
    index = rng.randrange(len(steps))
    if index and rng.random() < 0.25:
        steps[index][0] = rng.choice(list(STAGES))
    else:
        steps[index][rng.randint(1, 2)] += 1
    return steps


def check(seed, registry, root):
    """Raises AssertionError, or gives the names of the comparisons made. Writes files here."""
    count = 2 + (seed % 3 == 0)
    with mock.patch.multiple(recipes, _ROWS_IN_A_PART=1, _count_parts=lambda *_: count):
        return _check(seed, registry, root)


def _check(seed, registry, root):
    rng = random.Random(seed)
    names = [rng.choice(list(SOURCES)), *rng.choices(list(STAGES), k=rng.randint(1, 3))]
    steps = [[name, rng.randint(1, 3), rng.randint(1, 3)] for name in names]
    counts, results = Counter(pipelines=1), []
    # Both go to one root, so a hash that they wrongly share gives one the other's data.
    for version in (mutated(steps, rng), steps):
        if races(version):
            counts["left out as racy without a snapshot"] += 1
            continue
        dataset = build(version)
        expected = comparable(version, dataset)  # which also moves its shuffles on
        try:
            key = snapreg.tf.graph_hash(dataset)
        except snapreg.Unhashable as refusal:
            assert "a seed" in str(refusal) and "unseeded" in str(version), (seed, refusal)
            counts["refused for want of a seed"] += 1
            continue
        results.append((key, expected, version))
        if version is not steps and seed % 4 and names[0] != "computed paths":
            continue
        stored = snapreg.tf.snapshot(dataset, root, registry=registry)
        assert comparable(version, stored) == expected, (seed, version)
        counts["snapshots equal to their pipelines"] += expected is not None
        newest = next(iter(registry.list_snapshots(graph_hash=key)))
        counts["of those, divided"] += expected is not None and len(newest.inputs) > 1
    if len(results) == 2 and None not in (results[0][1], results[1][1]):
        differ = results[0][1] != results[1][1]
        # Files at computed paths count when a snapshot is reused, which was checked above.
        if differ and names[0] != "computed paths":
            assert results[0][0] != results[1][0], (seed, steps, results[0][2])
            counts["mutations with other data and another hash"] += 1
    if seed % 5 == 0 and results and results[-1][2] is steps:
        counts += check_workers(seed, rng, steps, stored)
    return counts


@plain
def check_workers(seed, rng, steps, stored):
    later, workers = rng.choices(list(LATER), k=rng.randint(1, 2)), rng.randint(1, MOST_WORKERS)
    if later[0] == "unseeded shuffle" and later[-1] in _BY_POSITION:
        return Counter()  # no two runs give the same elements
    if later == ["seeded shuffle", "zip with itself"]:
        return Counter()  # the branches race for the shuffle's next seed

    def finish(dataset):
        for name in later:
            dataset = LATER[name](dataset)
        return dataset.batch(MOST_WORKERS)

    right = together(lambda: finish(stored), 1)
    try:
        got = together(lambda: finish(stored), workers)
    except snapreg.Misuse as refusal:
        assert later[0] in _BY_POSITION and later[-1] == "unseeded shuffle", (seed, refusal)
        return Counter({"splits refused for want of a seed": 1})
    if got == right:
        return Counter({"splits with every element once": 1})
    # That takes an unseeded shuffle that TensorFlow cannot split without the snapshot either.
    assert later[0] in _BY_POSITION and later[-1] == "unseeded shuffle", (seed, steps, later)
    try:
        without = [together(lambda: finish(build(steps)), workers) for _ in range(5)]
    except tf.errors.OpError:
        without = [None]
    assert any(each != right for each in without), (seed, steps, later, workers)
    return Counter({"splits as wrong as without the snapshot": 1})


def main(first, last):
    logging.getLogger("snapreg.progress").setLevel(logging.WARNING)
    gc.freeze()  # or collections go through all of TensorFlow's objects, again and again
    total, started = Counter(), time.process_time()
    in_memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    for start in range(first, last, 50):
        with (
            tempfile.TemporaryDirectory(dir=in_memory) as work,
            chdir(work),
            Server(f"{work}/snapreg.db") as server,
            server.client() as registry,
        ):
            for seed in range(start, min(last, start + 50)):
                try:
                    total += check(seed, registry, "root")
                except Exception as error:
                    total["FAILED"] += 1
                    print(f"seed {seed} failed: {error!r} {error}", file=sys.stderr, flush=True)
    total["CPU seconds"] = round(time.process_time() - started)
    for name in sorted({*total, "FAILED"}):
        print(total[name], name, sep="\t")
    return total["FAILED"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
