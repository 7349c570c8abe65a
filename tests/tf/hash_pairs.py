"""Pairs of pipelines. Run as a module, it prints the hash of each as JSON.

A case takes a side, 0 or 1, and builds that side's pipeline, with its files, in the working
directory. It returns a dataset, or a dataset and the arguments that hashing it needs.
"""

import argparse
import collections
import functools
import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

from snapreg.tf._hashing import graph_hash

Dataset = tf.data.Dataset
AUTOTUNE = tf.data.AUTOTUNE
Pair = collections.namedtuple("Pair", "left right")


def stamp(path, side):
    os.utime(path, (1000 + side, 1000 + side))
    return str(path)


def text(name, side=0, content="line {}\nend\n"):
    """A file whose two sides differ in content and time, but not in size."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(content.format(side))
    return stamp(name, side)


def records(name, side=0):
    with tf.io.TFRecordWriter(name) as writer:
        for i in range(3):
            example = tf.train.Example()
            example.features.feature["ids"].int64_list.value.extend([side, i])
            writer.write(example.SerializeToString())
    return stamp(name, side)


def two_files(side):
    return [text("d/a.txt"), text("d/b.txt", side)]


def numbers():
    return Dataset.range(12)


def words():
    return Dataset.from_tensor_slices(["a", "b", "c"])


def spread(x):
    return Dataset.range(10 * x, 10 * x + 3)


def with_options(dataset, **settings):
    options = tf.data.Options()
    for name, value in settings.items():
        group, _, name = name.rpartition("__")
        setattr(getattr(options, group) if group else options, name, value)
    return dataset.with_options(options)


def global_seed(side, build):
    tf.random.set_seed(side + 1)
    try:
        return build()
    finally:
        tf.random.set_seed(None)


def add_variable(value, name=None):
    variable = tf.Variable(value, dtype=tf.int64, name=name)
    return numbers().map(lambda x: x + variable)


def static_table(value, name=None):
    initializer = tf.lookup.KeyValueTensorInitializer(["a", "b"], [value, 5])
    return words().map(tf.lookup.StaticHashTable(initializer, -1, name=name).lookup)


def mutable_table(side):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1)
    table.insert(list("abcdefghijkl"), [side, *range(11)])
    return words().map(table.lookup)


def vocabulary_file(side):
    path = text("vocabulary.txt", side, ["a\nb\n", "b\na\n"][side])
    initializer = tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1)
    return words().map(tf.lookup.StaticVocabularyTable(initializer, 2).lookup)


def vectorizer(side):
    layer = tf.keras.layers.TextVectorization()
    layer.adapt([["a a a b b c", "c c c b b a"][side]])
    return words().batch(2).map(layer)


def one_shuffle_or_twins(side):
    first, twin = (numbers().shuffle(12, seed=1) for _ in range(2))
    return Dataset.zip(first, twin if side else first)


def shared_shuffle_read_ahead(side):
    epochs = numbers().shuffle(12, seed=0).repeat(3)
    return Dataset.zip(epochs, epochs.prefetch(30) if side else epochs)


def one_random_map_twice(side):
    draws = numbers().map(lambda _: tf.random.uniform([], seed=1))
    both = Dataset.zip(draws, draws)
    return with_options(both, experimental_optimization__apply_default_optimizations=bool(side))


def one_draw_or_two(side):
    def subtract(x):
        first = tf.random.uniform([])
        return first - (tf.random.uniform([]) if side else first) == 0

    return numbers().map(subtract)


def one_input_twice(side):
    return Dataset.zip(numbers(), numbers().skip(1)).map(lambda x, y: x + (y if side else x))


def nested_function(side, name="inner"):
    def inner(x):
        return tf.while_loop(lambda i: i < 20, lambda i: [i + 3 + side], [x])[0]

    inner.__name__ = name
    return numbers().map(tf.function(inner, autograph=False))


def labelled_paths(side):
    rows = {"path": two_files(side), "label": ["cat", "dog"]}
    dataset = Dataset.from_tensor_slices(rows).shuffle(2, seed=1).filter(lambda row: True)
    read = tf.function(tf.io.read_file, autograph=False)
    return dataset.map(lambda row: (read(row["path"]), row["label"]), num_parallel_calls=2)


def captured_paths(side):
    paths = tf.constant(two_files(side))
    return Dataset.range(2).map(lambda i: tf.io.read_file(tf.gather(paths, i)))


def listed_files(side):
    two_files(side)
    return Dataset.list_files("d/*.txt", seed=1).interleave(tf.data.TextLineDataset, 2)


def pattern_matched_late(side):
    two_files(side)
    patterns = Dataset.from_tensors("d/*.txt")
    return patterns.map(tf.io.matching_files).unbatch().map(tf.io.read_file)


def joined_paths(side):
    two_files(side)
    read = words().take(2).map(lambda x: tf.io.read_file(tf.strings.join(["d/", x, ".txt"])))
    return read, {"sources": ["d"]}


def manifest(side):
    listing = text("manifest.txt", content="\n".join(two_files(side)))
    return tf.data.TextLineDataset(listing).map(tf.io.read_file), {"sources": "d/*"}


def saved(side):
    """TensorFlow names the files at random, so they are made once and then moved into place."""
    if not Path(f"saved{side}").exists():
        Dataset.range(side, 4).save(f"saved{side}")
    shutil.rmtree("saved", ignore_errors=True)
    shutil.copytree(f"saved{side}", "saved")
    return Dataset.load("saved")


def parsed(side, **tuning):
    features = {"ids": tf.io.VarLenFeature(tf.int64)}
    dataset = tf.data.TFRecordDataset(records("a.tfrecord", side), **tuning)
    return dataset.map(lambda record: tf.io.parse_single_example(record, features))


def callback(add, version):
    dataset = numbers().shuffle(12, seed=1)
    dataset = dataset.map(lambda x: tf.numpy_function(lambda y: y + add, [x], tf.int64))
    return dataset, {"version": version}


def generator(side):
    spec = tf.TensorSpec([], tf.int32)
    return Dataset.from_generator(lambda: [side], output_signature=spec).cache(), {"version": side}


def generated(rows):
    spec = tf.TensorSpec([], tf.string)
    return Dataset.from_generator(rows, output_signature=spec), {}


def rows(split):
    yield split


def train_rows():
    return rows("train")


def held_out_rows():
    return rows("test")


class Rows:
    def __init__(self, split):
        self.split, self.passes = split, 0

    def __call__(self):
        self.passes += 1
        yield self.split


class Secret(Rows):
    def __snapreg_key__(self):
        return None


def global_split(side):
    return generated(eval("lambda: [SPLIT]", {"SPLIT": "ab"[side]}))


def listed_rows(side):
    items = ["a", "bc"[side]]
    return generated(lambda: iter(items))


def settings_in_a_converted_function(size, rate):
    args = argparse.Namespace(size=size, rate=rate)

    def stage(x):
        return tf.numpy_function(lambda y: y + args.size, [x], tf.int64) if x > 1 else x

    return numbers().map(tf.function(stage))


def ragged_callback(side):
    spec = tf.RaggedTensorSpec([None, None], tf.int64, 1)
    return numbers().map(lambda x: tf.py_function(lambda y: tf.ragged.range([y + side]), [x], spec))


def opened_file(side):
    path = text("a.txt", side)
    return generated(lambda: Path(path).read_text().split())


def process_state(side):
    calls, seen, log = os.getpid() + side, [os.getpid(), side], logging.getLogger(f"job{side}")

    def count(left=2):
        nonlocal calls
        calls += 1
        seen.append(calls)
        log.debug("call %d", calls)
        return count(left - 1) if left else ["a" if "a" in {"a", "b", "c"} else "b"]

    return generated(count)[0], {"ignore": ["calls", "seen"]}


def called(wrap, function):
    return numbers().map(lambda x: wrap(function, [x], tf.int64))


def swapped_callbacks(side):
    first, second = (generated(each)[0] for each in (train_rows, held_out_rows)[:: 1 - 2 * side])
    return first.concatenate(second)


def batch_with_errors(side):
    dataset = numbers().map(lambda x: 100 // (x - 1))
    return (dataset.prefetch(1) if side else dataset).batch(3).ignore_errors()


def checked(side):
    def check(x):
        x = tf.add(x, 1, name=["one", "other"][side])
        tf.debugging.assert_less(x, tf.constant(99, tf.int64))
        return x

    return numbers().map(check)


def prefetch_inside(side):
    return numbers().flat_map(lambda x: spread(x).prefetch(2) if side else spread(x))


# The two sides give different data, so their hashes must differ.
DIFFERENT = {
    "range": lambda s: Dataset.range(5 + s),
    "constant": lambda s: Dataset.from_tensor_slices([1, 2, s]),
    "constant's shape": lambda s: Dataset.from_tensors(tf.reshape(tf.range(6), [2 + s, -1])),
    "string boundaries": lambda s: Dataset.from_tensor_slices([["ab", "c"], ["a", "bc"]][s]),
    "ragged constant": lambda s: Dataset.from_tensor_slices(tf.ragged.constant([[[1], [2, s]]])),
    "dtype": lambda s: Dataset.range(3, output_type=[tf.int32, tf.int64][s]),
    "operand order": lambda s: numbers().map(lambda x: x - 1 if s else 1 - x),
    "result order": lambda s: numbers().map(lambda x: (x, -x) if s else (-x, x)),
    "which output": lambda s: numbers().batch(2, True).map(lambda x: tf.unstack(x)[s]),
    "nested function": nested_function,
    "renamed dict key": lambda s: numbers().map(lambda x: {"ab"[s]: x}),
    "nesting": lambda s: numbers().map(lambda x: ((x, x), x) if s else (x, (x, x))),
    "namedtuple or dict": lambda s: numbers().map(lambda x: [Pair, dict][s](left=x, right=x)),
    "one input twice": one_input_twice,
    "one random map twice, optimized or not": one_random_map_twice,
    "one draw or two": one_draw_or_two,
    "one shuffle or twins": one_shuffle_or_twins,
    "shuffle seed": lambda s: numbers().shuffle(12, seed=s),
    "shuffle buffer": lambda s: numbers().shuffle(4 + s, seed=1),
    "reshuffle": lambda s: numbers().shuffle(12, 1, reshuffle_each_iteration=bool(s)).repeat(2),
    "op seed": lambda s: numbers().map(lambda x: tf.random.uniform([], seed=s)),
    "global seed, shuffle": lambda s: global_seed(s, lambda: numbers().shuffle(12)),
    "global seed, op": lambda s: global_seed(
        s, lambda: numbers().map(lambda x: tf.random.normal([]))
    ),
    "random dataset": lambda s: Dataset.random(seed=s).take(3),
    "sampling seed": lambda s: Dataset.sample_from_datasets([numbers(), spread(9)], seed=s),
    "cycle length": lambda s: numbers().interleave(spread, 2 + s, num_parallel_calls=2),
    "block length": lambda s: numbers().interleave(spread, 2, 1 + s),
    "parallel reads": lambda s: tf.data.TextLineDataset(two_files(1), num_parallel_reads=1 + s),
    "shard": lambda s: numbers().shard(2, s),
    "prefetch before a batch that fails": batch_with_errors,
    "variable": add_variable,
    "static table": static_table,
    "mutable table": mutable_table,
    "vocabulary file": vocabulary_file,
    "StringLookup": lambda s: words().map(tf.keras.layers.StringLookup(vocabulary=["ab"[s], "c"])),
    "TextVectorization": vectorizer,
    "TFRecord file": parsed,
    "text file": lambda s: tf.data.TextLineDataset(two_files(s)),
    "file URL": lambda s: tf.data.TextLineDataset(f"file://{os.path.abspath(text('a.txt', s))}"),
    "file order": lambda s: tf.data.TextLineDataset(two_files(1)[:: 1 - 2 * s]),
    "fixed-length file": lambda s: tf.data.FixedLengthRecordDataset(text("a.txt", s), 1),
    "CSV file": lambda s: tf.data.experimental.CsvDataset(text("a.csv", s, "1,{}\n"), [0, 0]),
    "make_csv_dataset": lambda s: tf.data.experimental.make_csv_dataset(
        text("a.csv", s, "x,y\n1,{}\n"), 2, num_epochs=1, shuffle_seed=1
    ),
    "list_files and interleave": listed_files,
    "labelled paths": labelled_paths,
    "zipped paths": lambda s: (
        Dataset.from_tensor_slices(two_files(s)).enumerate().map(lambda i, p: tf.io.read_file(p))
    ),
    "captured paths": captured_paths,
    "pattern matched late": pattern_matched_late,
    "Dataset.load": saved,
    "joined paths with sources": joined_paths,
    "manifest with sources": manifest,
    "callback with version": lambda s: callback(s, f"v{s}"),
    "py_function with version": lambda s: (
        numbers().cache().map(lambda x: tf.py_function(lambda y: y + s, [x], tf.int64)),
        {"version": {"add": s}},
    ),
    "generator with version": generator,
    "version alone": lambda s: (generated(Secret(str(s)))[0], {"version": s}),
    "generator function": lambda s: generated([train_rows, held_out_rows][s]),
    "generator's constant": lambda s: generated([lambda: rows("a"), lambda: rows("b")][s]),
    "generator's closure": lambda s: generated(lambda: rows("ab"[s])),
    "generator's default": lambda s: generated(lambda split="ab"[s]: rows(split)),
    "generator's list": listed_rows,
    "generator's file": opened_file,
    "callback's setting": lambda s: settings_in_a_converted_function(s, 0.1),
    "ragged callback": ragged_callback,
    "generator's global": global_split,
    "partial generator": lambda s: generated(functools.partial(rows, split="ab"[s])),
    "generator object": lambda s: generated(Rows("ab"[s])),
    "generator method": lambda s: generated(Rows("ab"[s]).__call__),
    "swapped callbacks": swapped_callbacks,
    "py_function's code": lambda s: called(tf.py_function, [lambda x: x + 1, lambda x: x - 1][s]),
    "wrapped callback": lambda s: called(tf.py_function, tf.function(lambda x: x + s)),
    "partial numpy_function": lambda s: called(tf.numpy_function, functools.partial(np.add, s)),
    "NumPy's functions": lambda s: called(tf.numpy_function, [np.square, np.negative][s]),
}

# The second side may give its data in another order, though no single run is sure to.
MAY_DIFFER = {
    "deterministic=False": lambda s: numbers().map(abs, 2, deterministic=not s),
    "unordered interleave": lambda s: numbers().interleave(spread, 2, 1, 2, deterministic=not s),
    "unordered by option": lambda s: with_options(numbers().map(abs, 2), deterministic=not s),
    "parallel under that option": lambda s: with_options(
        numbers().map(abs, [None, 2][s]), deterministic=False
    ),
    "seeded draws in parallel": lambda s: numbers().map(
        lambda x: tf.random.uniform([], seed=1), [None, 4][s]
    ),
    "shared shuffle, read ahead": shared_shuffle_read_ahead,
    "seeded or not": lambda s: numbers().shuffle(12, seed=[0, None][s]),
}

# The two sides differ only in names or tuning, so their hashes must be equal.
SAME = {
    "stage names": lambda s: Dataset.range(4, name="ab"[s]).batch(2, name="cd"[s]),
    "op names": checked,
    "function names": lambda s: nested_function(0, "ab"[s]),
    "variable names": lambda s: add_variable(1, "ab"[s]),
    "table names": lambda s: static_table(1, "ab"[s]),
    "dict order": lambda s: numbers().map(lambda x: {"a": x, "b": -x} if s else {"b": -x, "a": x}),
    "parallel map": lambda s: numbers().map(abs, [None, AUTOTUNE][s]),
    "degree of parallelism": lambda s: numbers().map(abs, 2 + s, deterministic=[None, True][s]),
    "parallel batch": lambda s: numbers().batch(5, num_parallel_calls=[None, 2][s]),
    "parallel interleave": lambda s: numbers().interleave(spread, 3, 2, [None, AUTOTUNE][s]),
    "parallel map that fails": lambda s: (
        numbers().map(lambda x: 100 // (x - 1), [None, 2][s]).ignore_errors().batch(3)
    ),
    "prefetch": lambda s: (numbers().prefetch(3) if s else numbers()).batch(2),
    "prefetch inside a function": prefetch_inside,
    "read buffer": lambda s: parsed(0, buffer_size=[None, 1024][s]),
    "options": lambda s: (
        with_options(
            numbers(),
            deterministic=True,
            autotune__enabled=False,
            threading__private_threadpool_size=2,
            experimental_optimization__map_fusion=True,
        )
        if s
        else numbers()
    ),
    "memory cache": lambda s: numbers().shuffle(12, seed=1).cache(name="ab"[s]),
    "Keras layer names": lambda s: words().map(
        tf.keras.layers.StringLookup(vocabulary=["a", "c"], name="ab"[s])
    ),
    "a callback's loggers, and what it ignores": process_state,
    "a setting that a callback never reads": lambda s: settings_in_a_converted_function(1, s),
    "callback tokens": lambda s: callback(1, "v1"),
}

CASES = DIFFERENT | MAY_DIFFER | SAME


@tf.autograph.experimental.do_not_convert
def build(name, side):
    """One side of a case: its dataset, and the arguments to hash it with."""
    built = CASES[name](side)
    return built if isinstance(built, tuple) else (built, {})


def hash_side(name, side):
    dataset, arguments = build(name, side)
    return graph_hash(dataset, **arguments)


def print_hashes():
    # Backwards, so that TensorFlow's counters give everything other names than in the tests.
    print(json.dumps({name: [hash_side(name, s) for s in (0, 1)] for name in reversed(CASES)}))
