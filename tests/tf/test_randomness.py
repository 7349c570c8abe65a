"""Snapshots that would have to agree on an unseeded draw are refused, and no others."""

from pathlib import Path

import pytest

from tests.support import needs

tf = needs.package("tensorflow")

import snapreg.tf

Dataset = tf.data.Dataset


@pytest.fixture(autouse=True)
def forty_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in range(40):
        Path(f"{n}.txt").write_text(f"header\n{n}\n")


def values(dataset):
    return list(dataset.as_numpy_iterator())


def files(seed):
    return Dataset.list_files("*.txt", seed=seed)


def shuffled(seed, **options):
    return Dataset.range(100).shuffle(100, seed, **options)


def noisy(seed):
    return Dataset.range(100).map(lambda x: (x, tf.random.uniform([], seed=seed)))


def test_a_split_of_one_shuffle_needs_a_seed_and_then_does_not_leak(snapshot):
    def split(seed):
        paths = Dataset.list_files("*.txt", shuffle=False)
        paths = paths.shuffle(100, seed, reshuffle_each_iteration=False)
        return values(snapshot(paths.skip(8))), values(snapshot(paths.take(8)))

    with pytest.raises(snapreg.Unhashable, match=r"Give shuffle\(\) a seed"):
        split(None)
    train, validation = split(1)
    assert len({*train, *validation}) == 40


@pytest.mark.parametrize(
    "kept", [lambda s: shuffled(s, reshuffle_each_iteration=False), lambda s: shuffled(s).cache()]
)
def test_features_and_labels_stored_apart_need_a_seed_and_then_agree(snapshot, kept):
    def stored(seed):
        both = kept(seed)
        values(both)
        return values(snapshot(both.map(tf.square))), values(snapshot(both.map(tf.negative)))

    with pytest.raises(snapreg.Unhashable, match="a seed"):
        stored(None)
    features, labels = stored(1)
    assert features == [label * label for label in labels]


def test_shards_of_a_listing_need_a_seed_and_then_hold_every_file(snapshot):
    with pytest.raises(snapreg.Unhashable, match=r"shard\(\).* a seed \(list_files"):
        snapshot([files(None).shard(4, i) for i in range(4)])
    assert len(set(values(snapshot([files(1).shard(4, i) for i in range(4)])))) == 40


NEEDS_A_SEED = {
    "take": lambda s: shuffled(s).map(tf.square).batch(2).take(3),
    "take_while": lambda s: shuffled(s).take_while(lambda x: x > 3),
    "enumerate, then filter": lambda s: shuffled(s).enumerate().filter(lambda i, _: i < 20),
    "scan": lambda s: shuffled(s).scan(0, lambda i, x: (i + 1, (i, x))),
    "window": lambda s: shuffled(s).window(1, 5).flat_map(lambda window: window),
    "a slice of a batch": lambda s: shuffled(s).batch(100).map(lambda x: x[:20]).unbatch(),
    "a batch, taken from": lambda s: (
        shuffled(s).batch(100).flat_map(lambda x: Dataset.from_tensor_slices(x).take(20))
    ),
    "inside a function": lambda s: Dataset.range(1).flat_map(lambda _: shuffled(s).take(20)),
    "after a function": lambda s: Dataset.range(1).flat_map(lambda _: shuffled(s)).take(20),
    "a random filter": lambda s: Dataset.range(9).filter(
        lambda _: tf.random.uniform([], seed=s) < 0.8
    ),
    "a filter on random values": lambda s: noisy(s).filter(lambda _, draw: draw < 0.8),
    "cached random values": lambda s: noisy(s).cache().map(lambda _, draw: draw),
    "a random source": lambda s: Dataset.zip(Dataset.range(9), Dataset.random(s)),
    "sampling": lambda s: Dataset.sample_from_datasets([Dataset.range(3)] * 2, seed=s),
}


@pytest.mark.parametrize("case", NEEDS_A_SEED)
def test_a_draw_that_is_kept_or_selected_from_needs_a_seed(case):
    build = NEEDS_A_SEED[case]
    with pytest.raises(snapreg.Unhashable, match="a seed"):
        snapreg.tf.graph_hash(build(None), version=1)
    assert snapreg.tf.graph_hash(build(1)) == snapreg.tf.graph_hash(build(1))


def test_selecting_from_an_unordered_stage_is_refused():
    with pytest.raises(snapreg.Unhashable, match=r"Remove deterministic=False from map\(\)"):
        snapreg.tf.graph_hash(Dataset.range(9).map(tf.square, 2, deterministic=False).take(3))


NEEDS_NONE = {
    "list_files and interleave": lambda: (
        files(None).interleave(lambda path: tf.data.TextLineDataset(path).skip(1), 4).batch(8)
    ),
    "a filter on the elements": lambda: shuffled(None).filter(lambda x: x > 3).repeat(2),
    "columns of a batch": lambda: (
        shuffled(None).batch(2).batch(5).map(lambda x: (x[:, 1:], tf.shape(x)[0]))
    ),
    "selection before the shuffle": lambda: Dataset.range(9).take(5).cache().shuffle(5),
    "the first of perturbed elements": lambda: noisy(None).take(5),
}


@pytest.mark.parametrize("case", NEEDS_NONE)
def test_a_draw_that_only_orders_or_perturbs_needs_no_seed(case):
    build = NEEDS_NONE[case]
    assert snapreg.tf.graph_hash(build()) == snapreg.tf.graph_hash(build())


def augment(dataset, layer):
    return dataset.map(lambda x: (x, layer(tf.ones([2, 2, 1]), training=True)))


def test_a_warm_cache_before_a_random_layer_does_not_hide_an_edit(snapshot):
    lines = tf.data.TextLineDataset("1.txt").cache()
    dataset = augment(lines, tf.keras.layers.RandomFlip(seed=1))
    values(dataset)
    Path("1.txt").write_text("edited\n")
    assert [line for line, _ in values(snapshot(dataset, version=1))] == [b"edited"]


def test_a_cache_is_refused_if_the_stages_after_it_write_to_one_variable(snapshot):
    calls = tf.Variable(0, dtype=tf.int64)

    def count(x):
        return x + calls.assign_add(1)

    with pytest.raises(snapreg.Unhashable, match="snapshot before those stages"):
        snapshot(Dataset.range(3).cache().map(count).map(count), version=1)
