"""A pipeline is divided by itself where that changes nothing, and can be read while it is built."""

import logging
import os
import threading
from pathlib import Path

import fsspec
import pytest

from tests.support import needs

tf = needs.package("tensorflow")

import snapreg.tf
from snapreg.tf import _recipes as recipes
from snapreg.tf._cutting import NotDivided
from snapreg.tf._hashing import HashedPipeline
from snapreg.tf._recipes import divide
from tests.support.s3 import gateway
from tests.tf.pipelines import elements
from tests.tf.workers import shares

Dataset = tf.data.Dataset
PATHS = [f"{n}.txt" for n in range(5)]


@pytest.fixture(autouse=True)
def five_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n, path in enumerate(PATHS):
        Path(path).write_text(f"{n}\n" * n)


@pytest.fixture
def tiny_parts(monkeypatch):
    monkeypatch.setattr(recipes, "_ROWS_IN_A_PART", 1)


def values(dataset):
    return list(dataset.as_numpy_iterator())


def lines():
    return tf.data.TextLineDataset(PATHS)


def rows():
    return Dataset.from_tensor_slices({"x": tf.eye(7), "name": [b"a\0", b""] * 3 + [b"c"]})


def digits():
    return Dataset.from_tensor_slices(list("1x2y3"))


def python(function, **options):
    return lambda x: tf.ensure_shape(tf.numpy_function(function, [x], tf.int64, **options), [])


def through_a_table():
    pairs = tf.lookup.KeyValueTensorInitializer(["1", "2"], [5, 6])
    return lines().map(tf.lookup.StaticHashTable(pairs, -1).lookup)


DIVIDED = {
    "files": lines,
    "fixed-length records": lambda: tf.data.FixedLengthRecordDataset(PATHS, 2),
    "a range, downwards": lambda: Dataset.range(9, -3, -2, output_type=tf.int32).map(abs, 2),
    "slices": lambda: rows().map(lambda row: row).filter(lambda row: row["name"] != ""),
    "batches": lambda: rows().batch(2).map(lambda batch: batch["x"]).prefetch(1),
    "whole batches of batches": lambda: rows().map(lambda row: row).batch(2, True).batch(2),
    "zip and enumerate": lambda: Dataset.zip(rows().skip(1), rows()).enumerate(3).map(lambda *x: x),
    "a seeded listing": lambda: Dataset.list_files("*.txt", seed=1).map(tf.io.read_file),
    "a shard of a shuffle": lambda: rows().shuffle(3, 1).shard(2, 1).take(3).map(lambda x: x),
    "errors, ignored": lambda: Dataset.range(-2, 3).map(lambda x: 6 // x).ignore_errors(),
    "errors after a selection": lambda: digits().skip(2).map(tf.strings.to_number).ignore_errors(),
    "a table and a cache": lambda: through_a_table().cache(),
    "stateless Python": lambda: Dataset.range(4).map(python(abs, stateful=False)),
}


@pytest.mark.parametrize("case", DIVIDED)
def test_the_parts_together_are_the_pipeline(case, tiny_parts):
    build = DIVIDED[case]
    pipeline = HashedPipeline(build())
    cut, spans = divide(pipeline)
    parts = [pipeline.copy(cut.graph(span.start, span.stop)) for span in spans]
    assert len(parts) > 1
    assert [element for part in parts for element in elements(part)] == elements(build())


UNDIVIDED = {
    r"batch\(\) does not": lambda: lines().batch(2),
    r"take\(\) does not": lambda: lines().take(2),
    r"zip\(\) does not": lambda: lines().enumerate(),
    r"scan\(\) does not": lambda: rows().scan(0, lambda n, _: (n + 1, n)),
    r"interleave\(\) mixes": lambda: tf.data.TextLineDataset(PATHS, num_parallel_reads=2),
    "has no seed": lambda: Dataset.list_files("*.txt").map(tf.io.read_file),
    "seeded draws": lambda: rows().map(lambda _: tf.random.uniform([], seed=1)),
    "stateful=False": lambda: Dataset.range(4).map(python(abs)),
    "computes nothing": rows,
    "too little work": lambda: Dataset.range(99_999).map(abs),
    "ignore_errors": lambda: digits().map(tf.strings.to_number).take(2).enumerate().ignore_errors(),
    "read twice": lambda: Dataset.zip((digits().shuffle(5, 1),) * 2).map(tf.add),
}


@pytest.mark.parametrize("reason", UNDIVIDED)
def test_a_stage_that_looks_beyond_one_element_prevents_the_cut(reason):
    with pytest.raises(NotDivided, match=reason):
        divide(HashedPipeline(UNDIVIDED[reason]()))


def test_the_number_of_parts_follows_the_work():
    def count(dataset, function):
        return len(divide(HashedPipeline(dataset.map(function)))[1])

    assert count(Dataset.range(150_000), abs) == 3
    assert count(Dataset.range(99), python(abs, stateful=False)) == 16
    assert count(Dataset.from_tensor_slices(tf.ones([99, 2, 2])), lambda x: x @ x) == 16
    for n in range(40):
        Path(f"{n}.txt").write_text("small")
    files = tf.data.TextLineDataset([f"{n}.txt" for n in range(40)])
    assert count(files, tf.strings.upper) == 16
    assert count(files, tf.io.decode_jpeg) == 40
    os.truncate("0.txt", 80 << 20)
    assert count(files, tf.strings.upper) == 20


def test_equal_inputs_get_unseeded_draws_of_their_own(snapshot, tiny_parts):
    def noise(count):
        def draw(_):
            return tf.random.uniform([], dtype=tf.float64)

        return values(snapshot(Dataset.from_tensor_slices([0] * count).map(draw)))

    train, validation = noise(3), noise(2)
    assert len({*train, *validation}) == 5
    assert noise(3) == train


def test_the_log_names_that_stage(snapshot, caplog):
    with caplog.at_level(logging.INFO, "snapreg"):
        snapshot(lines().batch(2), name="pairs")
    assert "'pairs' is one part, because batch()" in caplog.text


def test_the_hash_names_the_whole_and_an_edit_rebuilds_one_part(registry, root):
    def stored():
        read = snapreg.tf.snapshot(lines(), root, registry=registry, name="lines")
        key = snapreg.tf.graph_hash(lines())
        assert values(read) == values(snapreg.tf.load(key, root, registry=registry))
        assert values(read) == values(lines())
        whole = registry.lookup(key, volume=next(registry.list_snapshots(graph_hash=key)).volume)
        assert (whole.name, whole.record.num_elements) == ("lines", read.cardinality())
        return set(registry.get_snapshot(whole.id).snapshot.inputs)

    before = stored()
    Path("2.txt").write_text("edited\n")
    assert len(before) == 5 and len(stored() - before) == 1


@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_storage_options_reach_the_store(registry, root, monkeypatch):
    options = {"registry": registry, "storage_options": fsspec.config.conf["s3"]}
    dataset = tf.data.TextLineDataset(PATHS[1:3])
    with gateway(lambda request: (403, "")) as refusing:
        monkeypatch.setitem(fsspec.config.conf, "s3", refusing)
        stored = snapreg.tf.snapshot(dataset, root, **options)
        loaded = snapreg.tf.load(snapreg.tf.graph_hash(dataset), root, **options)
        assert values(stored) == values(loaded) == values(dataset)


class Gate:
    """Holds a build up at one element."""

    def __init__(self, at, error=None):
        self.at, self.error, self.open = at, error, threading.Event()

    def __call__(self, x):
        if x == self.at:
            assert self.open.wait(60)
            if self.error:
                raise self.error
        return x

    def __snapreg_key__(self):
        return self.at


def test_a_stream_gives_the_first_parts_before_the_last_is_built(registry, root, tmp_path):
    def stream():
        numbers = Dataset.range(4).map(python(gate, stateful=False))
        return snapreg.tf.snapshot(numbers, root, registry=registry, stream=True)

    gate = Gate(3)
    cold = iter(stream())
    assert [next(cold) for _ in range(2)] == [0, 1]
    gate.open.set()
    saved = tf.train.Checkpoint(cold).write(str(tmp_path / "checkpoint"))
    assert list(cold) == [2, 3]
    warm = iter(stream())
    tf.train.Checkpoint(warm).read(saved)
    assert list(warm) == [2, 3]


@pytest.mark.parametrize("divided", [True, False])
def test_a_stream_whose_build_fails_does_not_end_and_says_why(snapshot, divided, caplog):
    gate = Gate(3, ValueError("a bad record"))
    numbers = Dataset.range(4).map(python(gate, stateful=not divided))
    stream = snapshot(numbers, stream=True)
    gate.open.set()
    cause = "Building the snapshot failed: ValueError: a bad record"
    with pytest.raises(tf.errors.OpError, match=cause) as raised:
        values(stream)
    assert "Traceback" not in raised.value.message and caplog.messages.count(cause) == 1


def test_a_stream_is_shared_and_hashed_as_the_finished_snapshot_is(snapshot):
    cold, by_hand = (
        snapshot(lines(), stream=True),
        snapshot([lines(), lines().take(1)], stream=True),
    )
    assert shares(lambda: cold.batch(3), 3) == shares(lambda: snapshot(lines()).batch(3), 3)
    assert snapreg.tf.graph_hash(cold) == snapreg.tf.graph_hash(snapshot(lines()))
    assert values(by_hand) == [*values(lines()), b"1"]


def test_a_job_may_exit_while_its_stream_is_being_built(server, registry, job, tmp_path):
    code = """
        import sys, tensorflow as tf, snapreg.tf
        numbers = tf.data.Dataset.range(3).flat_map(lambda n: tf.data.Dataset.range(1 + n * 10**12))
        print(int(next(iter(snapreg.tf.snapshot(numbers.map(abs), sys.argv[1], stream=True)))))
    """
    assert job(code, tmp_path / "root", SNAPREG_ADDRESS=server.address).finish() == ["0"]
    assert not list(registry.list_snapshots(state="writing"))


@pytest.mark.parametrize("make", [lines, lambda: lines().shuffle(9, seed=1), lambda: [lines()]])
def test_a_run_rebuilds_once(snapshot, server, registry, make):
    old = values(snapshot(make()))
    before = {s.id for s in registry.list_snapshots()}
    for _ in range(2):
        rank = server.client(run_id="run")
        assert values(snapshot(make(), registry=rank, rebuild=True)) == old
    assert {s.id for s in registry.list_snapshots(state=snapreg.INVALID)} == before
    assert len(list(registry.list_snapshots(state=snapreg.FINALIZED))) == len(before)


def test_a_miss_gets_one_line_that_names_its_cause(snapshot, reasons):
    def get(dataset):
        snapshot(dataset, name="name")
        return reasons()

    assert get(lines()) == []
    Path("1.txt").write_text("edited")
    Path("3.txt").write_text("edited")
    assert get(lines()) == ['The file "1.txt" and the file "3.txt" changed.']
    assert get(lines().shuffle(9, seed=1)) == ["The graph changed."]
    assert get(lines().shuffle(9, seed=2)) == ["A shuffle's seed changed."]
    assert get(lines().shuffle(8, seed=2)) == ["The graph changed."]
