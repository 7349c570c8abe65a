"""A seeded generator of random tf.data pipelines, and a way to compare what they give."""

import random

import tensorflow as tf

from snapreg._storage.roots import open_root
from snapreg.tf import _blocks as blocks

Dataset = tf.data.Dataset


def read_blocks(directories, *arguments):
    return blocks.read([open_root(directory) for directory in directories], *arguments)


def elements(dataset):
    """A dataset's elements as plain Python values, which `==` compares exactly."""
    return [tf.nest.map_structure(_plain, element) for element in dataset]


def _plain(value):
    if isinstance(value, tf.RaggedTensor):
        return "ragged", value.dtype.name, value.to_list()
    if isinstance(value, tf.SparseTensor):
        return "sparse", *map(_plain, (value.indices, value.values, value.dense_shape))
    array = tf.reshape(value, [-1]).numpy()
    return value.dtype.name, tuple(value.shape), array.tolist()


def random_pipeline(seed, *, tuning=None, mutation=None):
    """A small finite pipeline. Equal arguments give equal data in the first pass.

    `tuning` seeds choices that must not change the data: parallelism, prefetching and names.
    `mutation` seeds a change to one parameter of one stage, which usually does change it.
    """
    rng = random.Random(seed)
    stages = [rng.choice(_SOURCES), *rng.choices(_STAGES, k=rng.randint(1, 4)), rng.choice(_ENDS)]
    params = [[rng.randint(1, 3), rng.randint(1, 3)] for _ in stages]
    if mutation is not None:
        rng = random.Random(mutation)
        rng.choice(params)[rng.randrange(2)] += 1
    tuner = random.Random(tuning)
    dataset = None
    for stage, (a, b) in zip(stages, params, strict=True):
        knobs = {}
        if tuning is not None:
            calls = tuner.choice([None, 1, 2, tf.data.AUTOTUNE])
            knobs = {"num_parallel_calls": calls, "name": f"stage{tuner.randrange(99)}"}
        dataset = stage(dataset, a, b, knobs)
        if tuning is not None and tuner.random() < 0.4:
            dataset = dataset.prefetch(tuner.randint(1, 4))
    return dataset


def _add_variable(ds, a, b, knobs):
    variable = tf.Variable(a, dtype=tf.int64)
    return ds.map(lambda x: x * b + variable, **knobs)


def _look_up(ds, a, b, knobs):
    keys, values = tf.constant([0, a], tf.int64), tf.constant([b, 7], tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), 0)
    return ds.map(lambda x: x + table.lookup(x % 4), **knobs)


def _interleave(ds, a, b, knobs):
    return ds.interleave(lambda x: Dataset.range(x, x + x % 3 + 1), a + 1, b, **knobs)


def _branch(ds, a, b, knobs):
    return ds.map(lambda x: tf.cond(x % 3 < a, lambda: x + b, lambda: x * 2), **knobs)


def _sparse(ds, a, b, knobs):
    return ds.map(lambda x: tf.SparseTensor([[x % a]], [x], [a + b]), **knobs)


# Each takes the dataset so far, two small numbers and tuning arguments. Up to the end, the
# elements are int64 scalars.
_SOURCES = [
    lambda _, a, b, knobs: Dataset.range(a, 12, b),
    lambda _, a, b, knobs: Dataset.from_tensor_slices(tf.constant([a, 5, b, 8, 2], tf.int64)),
    lambda _, a, b, knobs: Dataset.random(seed=a).take(4 + b).map(lambda x: x % 50, **knobs),
]
_STAGES = [
    _add_variable,
    _look_up,
    _interleave,
    _branch,
    lambda ds, a, b, knobs: ds.map(lambda x: x * a + b, **knobs),
    lambda ds, a, b, knobs: ds.filter(lambda x: x % (a + 1) != b),
    lambda ds, a, b, knobs: ds.shuffle(a + 2, seed=b),
    lambda ds, a, b, knobs: ds.shuffle(a + 2, seed=b).repeat(2),
    lambda ds, a, b, knobs: ds.skip(a).take(4 * b),
    lambda ds, a, b, knobs: ds.shard(a + 1, b % (a + 1)),
    lambda ds, a, b, knobs: ds.cache().repeat(a),
    lambda ds, a, b, knobs: ds.batch(a, drop_remainder=b == 1, **knobs).unbatch(),
    lambda ds, a, b, knobs: ds.concatenate(Dataset.range(a, a + b)),
    lambda ds, a, b, knobs: ds.scan(tf.constant(a, tf.int64), lambda s, x: (s + x, s + b)),
    lambda ds, a, b, knobs: ds.window(a, b).flat_map(lambda window: window),
    lambda ds, a, b, knobs: ds.enumerate(a).map(lambda i, x: i * b + x, **knobs),
]
_ENDS = [
    _sparse,
    lambda ds, a, b, knobs: ds,
    lambda ds, a, b, knobs: ds.batch(a + 1, drop_remainder=b == 1, **knobs),
    lambda ds, a, b, knobs: ds.map(lambda x: {f"k{a}": x, "text": tf.as_string(x * b)}, **knobs),
    lambda ds, a, b, knobs: ds.map(lambda x: (x > a, (tf.cast(x, tf.float32) / b,)), **knobs),
    lambda ds, a, b, knobs: ds.map(lambda x: tf.range(x % (a + 2)), **knobs),
    lambda ds, a, b, knobs: ds.map(lambda x: tf.ragged.range([x % 4, a, b]), **knobs),
    lambda ds, a, b, knobs: ds.map(lambda x: tf.range(x % 4), **knobs).padded_batch(a),
]
