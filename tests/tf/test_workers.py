"""Under tf.distribute, workers get from a snapshot what they would get without it."""

from pathlib import Path

import psutil
import pytest

from tests.support import needs

tf = needs.package("tensorflow")

from tensorflow.python.distribute import input_lib

import snapreg.tf
from tests.tf.workers import share, shares, together

Dataset = tf.data.Dataset
Policy = tf.data.experimental.AutoShardPolicy
NUMBERS = list(range(1000))


@pytest.fixture
def numbers(tmp_path):
    """NUMBERS, from ten text files."""
    paths = [str(tmp_path / f"{n}.txt") for n in range(10)]
    for n, path in enumerate(paths):
        Path(path).write_text("".join(f"{100 * n + i}\n" for i in range(100)))
    return tf.data.TextLineDataset(paths).map(lambda x: tf.strings.to_number(x, tf.int64))


def with_policy(dataset, policy):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


@pytest.mark.parametrize("workers", [2, 3, 8])
def test_an_unseeded_shuffle_gives_every_element_once_in_even_shares(snapshot, numbers, workers):
    stored = snapshot(numbers)
    got = shares(lambda: stored.shuffle(1000).batch(24), workers)
    assert sorted(x for rows in got for x in rows) == NUMBERS
    assert max(map(len, got)) - min(map(len, got)) <= 1


def test_a_strategy_s_own_dataset_is_split_in_the_same_way(snapshot, numbers, caplog):
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    devices = input_lib.InputWorkers([("/device:CPU:0", ["/device:CPU:0"])])
    got = []
    for index in range(2):
        batches = input_lib.DistributedDataset(
            devices,
            strategy,
            snapshot(numbers).shuffle(1000).batch(100),
            num_replicas_in_sync=2,
            input_context=tf.distribute.InputContext(2, index, 2),
        )
        got += [int(x) for batch in batches for x in batch.numpy()]
    assert sorted(got) == NUMBERS
    assert "auto_shard_policy" not in caplog.text  # the user set none, so is warned of no change


def test_a_policy_set_before_the_snapshot_stands(snapshot, numbers):
    by_hand = [snapshot(with_policy(numbers.shard(2, i), Policy.OFF)).batch(10) for i in range(2)]
    got = [x for i in range(2) for batch in share(by_hand[i], 2, i) for x in batch.numpy()]
    assert sorted(got) == NUMBERS


@pytest.mark.parametrize("policy", [Policy.DATA, Policy.FILE, Policy.OFF])
def test_a_policy_set_after_the_snapshot_stands(snapshot, numbers, policy):
    stored = snapshot(numbers)
    first, _ = shares(lambda: with_policy(stored.batch(10), policy), 2)
    every_other_five = [x for x in NUMBERS if x % 10 < 5]
    assert first == {Policy.DATA: every_other_five, Policy.FILE: NUMBERS[:500]}.get(policy, NUMBERS)


def test_other_options_set_before_the_snapshot_stand(snapshot, numbers):
    options = tf.data.Options()
    options.threading.private_threadpool_size = 1
    stored = snapshot(numbers.with_options(options))
    assert stored.options().threading.private_threadpool_size == 1
    assert list(stored.as_numpy_iterator()) == NUMBERS


def paired(*datasets):
    return Dataset.zip(*datasets).map(lambda a, b: 10_000 * a + b)


# Each takes the snapshot and the pipeline that it replaces.
LATER_STAGES = {
    "take": lambda stored, _: stored.take(100).batch(8),
    "skip": lambda stored, _: stored.skip(100).batch(8),
    "dropped remainder": lambda stored, _: stored.batch(384, drop_remainder=True),
    "enumerate": lambda stored, _: stored.enumerate().map(lambda i, x: i - x).batch(8),
    "zip with a range": lambda stored, _: paired(stored, Dataset.range(1000)).batch(8),
    "zip with files": lambda stored, files: paired(stored, files).batch(8),
    "files, zipped with it": lambda stored, files: paired(files, stored).batch(8),
    "zip with itself, shifted": lambda stored, _: paired(stored, stored.skip(1)).batch(8),
    "zip with itself, shuffled": lambda stored, _: paired(stored, stored).shuffle(99).batch(8),
    "concatenate": lambda stored, files: stored.concatenate(files).shuffle(99).batch(8),
    "seeded shuffle, then take": lambda stored, _: stored.shuffle(99, 1).take(50).batch(8),
}


@pytest.mark.parametrize("case", LATER_STAGES)
def test_workers_together_get_what_one_gets(snapshot, numbers, case):
    stored = snapshot(numbers)

    def build():
        return LATER_STAGES[case](stored, numbers)

    assert together(build, 3) == together(build, 1)


def test_a_pipeline_that_no_split_gets_right_is_refused(snapshot, numbers):
    stored = snapshot(numbers)
    for selected in (stored.take(800), paired(stored, numbers)):
        with pytest.raises(snapreg.Misuse, match="Give the shuffle a seed"):
            share(selected.shuffle(100).batch(8), 2, 0)


def test_a_snapshot_of_a_pipeline_without_files_gives_each_worker_the_same_batches(snapshot):
    stored = snapshot(Dataset.range(100))
    assert shares(lambda: stored.batch(8), 4) == shares(lambda: Dataset.range(100).batch(8), 4)
    assert together(lambda: stored.shuffle(100).batch(8), 4) == list(range(100))


def test_more_workers_than_elements(snapshot, numbers):
    stored = snapshot(numbers.take(3))
    assert together(lambda: stored.batch(8), 8) == [0, 1, 2]


def test_one_of_eight_workers_reads_at_most_a_quarter_of_the_bytes(snapshot, numbers):
    batches = snapshot(numbers.map(lambda x: tf.fill([4096], x))).batch(8)
    for index in (0, 5):
        mine = share(batches, 8, index)
        before = psutil.Process().io_counters().read_chars
        assert sum(map(len, mine)) == 125
        size = 1000 * 4096 * 8
        assert size / 8 <= psutil.Process().io_counters().read_chars - before <= size / 4
