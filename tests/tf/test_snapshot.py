"""`snapreg.tf.snapshot` and `load`, against each way in which TensorFlow's own version fails."""

import collections
import json
import os
import socket
from pathlib import Path

import pytest

import snapreg
from snapreg._datasets import inspection
from tests.support import needs

tf = needs.package("tensorflow")

import snapreg.tf
from snapreg._rpc import default
from snapreg.tf import _recipes as recipes
from tests.tf.pipelines import elements, random_pipeline

Dataset = tf.data.Dataset
Pair = collections.namedtuple("Pair", ["z", "a"])


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 0)


def values(dataset):
    return [element.numpy() for element in dataset]


def copies(registry):
    return list(registry.list_snapshots(state="finalized"))


def test_end_to_end(server, registry, root, tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "input")) as writer:
        for n in range(20):
            example = tf.train.Example()
            example.features.feature["ids"].int64_list.value.extend(range(n % 4))
            example.features.feature["y"].float_list.value.append(n)
            writer.write(example.SerializeToString())
    features = {"y": tf.io.FixedLenFeature([], tf.float32), "ids": tf.io.VarLenFeature(tf.int64)}

    def pipeline():
        records = tf.data.TFRecordDataset(str(tmp_path / "input"))
        return records.map(lambda record: tf.io.parse_single_example(record, features))

    other = server.client(run_id="other")
    written = snapreg.tf.snapshot(pipeline(), root, registry=registry, name="examples")
    reused = snapreg.tf.snapshot(pipeline(), root, registry=other)
    loaded = snapreg.tf.load(snapreg.tf.graph_hash(pipeline()), root, registry=other)
    for dataset in (written, reused, loaded):
        assert elements(dataset) == elements(pipeline())
        assert (dataset.element_spec, dataset.cardinality()) == (pipeline().element_spec, 20)

    (found,) = registry.list_snapshots(feature="ids", read_by="other", name="examples")
    assert (found.record.num_elements, found.metadata.cardinality, found.reuse_count) == (20, 20, 2)
    assert list(found.record.dtype) == [tf.variant.as_datatype_enum, tf.float32.as_datatype_enum]
    assert found.features["ids"].dtype == tf.int64.as_datatype_enum
    assert found.metadata.element_spec and found.content_digest
    assert set(found.ingredients) >= {"graph", "element_spec", "version", "input_files"}


def test_four_jobs_compute_each_element_once(server, registry, job, tmp_path):
    code = """
        import hashlib, sys, time, tensorflow as tf, snapreg.tf

        def slow(x):
            computed.append(x)
            time.sleep(0.04)
            return x * x

        def part(start, stop):
            square = lambda x: tf.numpy_function(slow, [x], tf.int64)
            return tf.data.Dataset.range(start, stop).map(square)

        for dataset in (part(0, 30), [part(n, n + 25) for n in range(100, 300, 25)]):
            computed = []
            print("ready"), input()
            read = snapreg.tf.snapshot(dataset, sys.argv[1], ignore="computed")
            print(len(computed), *(int(x) for x in read))
    """
    jobs = [job(code, tmp_path / "root", SNAPREG_ADDRESS=server.address) for _ in range(4)]

    def step(numbers):
        assert [each.hear() for each in jobs] == ["ready"] * 4
        for each in jobs:
            each.say()
        lines = [[int(word) for word in each.hear().split()] for each in jobs]
        assert [line[1:] for line in lines] == [[n * n for n in numbers]] * 4
        return sorted(line[0] for line in lines)

    assert step(range(30)) == [0, 0, 0, 30]
    assert len(list(tmp_path.glob("root/*/data"))) == 1
    shares = step(range(100, 300))
    assert sum(shares) == 200 and shares[-2] > 0
    assert len(list(tmp_path.glob("root/*/data"))) == len(list(registry.list_snapshots())) == 9


def test_a_killed_writer_and_a_full_disk_leave_the_next_job_whole_data(
    server, registry, job, snapshot, tmp_path
):
    # The repeat keeps it in one part, which is larger than the limit.
    code = """
        import os, resource, signal, sys, tensorflow as tf, snapreg, snapreg.tf
        dataset = tf.data.Dataset.range(2000).map(lambda x: tf.fill([1000], x)).repeat(1)
        registry = snapreg.Client(sys.argv[1], lease_ttl=1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))
        try:
            snapreg.tf.snapshot(dataset, sys.argv[2], registry=registry)
        except tf.errors.OpError as error:
            print("File too large" in error.message, os.listdir(sys.argv[2]))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # now the same write kills it
        snapreg.tf.snapshot(dataset, sys.argv[2], registry=registry)
    """
    writer = job(code, server.address, tmp_path / "root")
    assert writer.hear() == "True ['.snapreg-volume']" and writer.wait() < 0
    read = snapshot(Dataset.range(2000).map(lambda x: tf.fill([1000], x)).repeat(1))
    assert [row[-1] for row in values(read)] == list(range(2000))
    attempts = list(registry.list_snapshots())
    assert [s.state for s in attempts] == [snapreg.FINALIZED, snapreg.ABANDONED, snapreg.ABANDONED]
    assert len({s.record.graph_hash for s in attempts}) == 1


@pytest.mark.parametrize("bad", [1, 99])
def test_an_error_never_finalizes_or_hangs(registry, snapshot, bad):
    def checked(x):
        tf.debugging.assert_none_equal(x, tf.constant(bad, tf.int64), message="bad element")
        return x

    with pytest.raises(tf.errors.InvalidArgumentError, match="bad element"):
        snapshot(Dataset.range(100).map(checked).prefetch(50))
    failed, *earlier_parts = registry.list_snapshots()
    assert failed.state == snapreg.ABANDONED
    assert sum(part.record.num_elements for part in earlier_parts) <= bad


@pytest.mark.parametrize("harm", ["delete", "empty", "truncate"])
def test_damage_raises_in_mid_read_and_is_rebuilt_for_the_next_job(registry, snapshot, harm):
    opened = snapshot(Dataset.range(1000))
    (path,) = Path(copies(registry)[0].uri).glob("*.tfrecord")
    path.unlink() if harm == "delete" else os.truncate(path, 0 if harm == "empty" else 4000)
    with pytest.raises(tf.errors.OpError):
        values(opened)
    assert values(snapshot(Dataset.range(1000))) == list(range(1000))


def test_load_refuses_what_is_missing_or_damaged(registry, snapshot, tmp_path):
    snapshot(Dataset.range(5))
    (found,) = copies(registry)
    next(Path(found.uri).glob("*.tfrecord")).unlink()
    for error in (snapreg.Damaged, snapreg.NotFound):
        with pytest.raises(error):
            snapreg.tf.load(found.record.graph_hash, tmp_path / "root", registry=registry)


def test_a_changed_or_new_input_file_rebuilds_only_its_own_part(registry, snapshot, tmp_path):
    def read(**texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.txt").write_text(text)
        paths = sorted(map(str, tmp_path.glob("*.txt")))
        return values(snapshot([tf.data.TextLineDataset(path) for path in paths]))

    assert read(a="1", c="3") == [b"1", b"3"]
    assert read(b="2") == [b"1", b"2", b"3"] and len(copies(registry)) == 3
    assert read(a="one") == [b"one", b"2", b"3"] and len(copies(registry)) == 4


def test_tuning_and_partial_reads_cost_no_rebuild(registry, snapshot):
    assert values(snapshot(Dataset.range(50).map(lambda x: x + 1)).take(2)) == [1, 2]
    built = len(list(registry.list_snapshots()))
    tuned = Dataset.range(50).map(lambda x: x + 1, num_parallel_calls=4).prefetch(3)
    assert values(snapshot(tuned)) == list(range(1, 51))
    assert len(list(registry.list_snapshots())) == built


def test_keras_s_images_keep_their_class_names_and_share_a_key_when_in_one_order(
    snapshot, tmp_path
):
    for n in range(6):
        image = tf.io.encode_png(tf.fill([2, 2, 3], tf.constant(n, tf.uint8)))
        tf.io.write_file(str(tmp_path / "images" / ["cat", "dog"][n % 2] / f"{n}.png"), image)

    def images(global_seed, shuffle):
        tf.keras.utils.set_random_seed(global_seed)
        try:
            return tf.keras.utils.image_dataset_from_directory(
                tmp_path / "images", image_size=(2, 2), seed=123, shuffle=shuffle
            )
        finally:
            tf.random.set_seed(None)

    stored = snapshot(images(1, True))
    assert (stored.class_names, len(stored.file_paths)) == (["cat", "dog"], 6)
    for shuffle in (False, True):  # TensorFlow mixes the global seed into the shuffle's own
        same_key = snapreg.tf.graph_hash(images(1, shuffle)) == snapreg.tf.graph_hash(
            images(2, shuffle)
        )
        same_data = elements(images(1, shuffle)) == elements(images(2, shuffle))
        assert same_key == same_data == (not shuffle)


def test_a_snapshot_of_a_snapshot_needs_no_arguments_and_follows_its_data(registry, root, snapshot):
    def doubled(numbers):
        first = snapreg.tf.snapshot(numbers, root, registry=registry)
        return values(snapshot(first.map(lambda x: 2 * x), "second"))

    assert doubled(Dataset.range(3)) == [0, 2, 4]
    assert doubled(Dataset.range(1, 4)) == [2, 4, 6]
    second, first = (registry.get_snapshot(s.id).snapshot for s in copies(registry)[:2])
    assert list(second.inputs) == [first.id]


def test_structure_and_large_elements_survive_compression(snapshot):
    element = {"z": Pair(tf.range(300_000), "text"), "a": 1.5}
    (read,) = snapshot(Dataset.from_tensors(element), compression="gzip")
    assert list(read) == ["z", "a"] and type(read["z"]) is Pair and read["z"].z[-1] == 299_999


@pytest.mark.parametrize("seed", range(25))
def test_reading_back_equals_the_source(snapshot, seed, monkeypatch):
    monkeypatch.setattr(recipes, "_ROWS_IN_A_PART", 2)
    assert elements(snapshot(random_pipeline(seed))) == elements(random_pipeline(seed))


def test_bad_input_is_refused_before_any_claim(registry, snapshot):
    def numbers(start):
        spec = tf.TensorSpec([], tf.int32)
        rows = (row for row in [start])  # the hash cannot look into a generator
        return Dataset.from_generator(lambda: iter(rows), output_signature=spec)

    for error, dataset, options in [
        (snapreg.Unstorable, Dataset.range(3).repeat(), {}),
        (snapreg.Unhashable, numbers(0), {}),
        (snapreg.InvalidArgument, [numbers(0), numbers(1)], {"version": 1}),
        (snapreg.InvalidArgument, [Dataset.range(3), Dataset.from_tensors("a")], {}),
        (snapreg.InvalidArgument, [], {}),
        (TypeError, [1, 2], {}),
    ]:
        with pytest.raises(error):
            snapshot(dataset, **options)
    assert list(registry.list_runs()) == []


def test_workers_get_disjoint_and_complete_shards(server, snapshot):
    shards = [
        values(snapshot(Dataset.range(40).shuffle(40), registry=server.client()).shard(3, worker))
        for worker in range(3)
    ]
    assert sorted(x for shard in shards for x in shard) == list(range(40))


@pytest.mark.parametrize("first", ["wrote", "reused"])
def test_workers_with_different_draws_are_told_to_set_a_seed(server, snapshot, first, monkeypatch):
    def worker(root, run="training", seed=None):
        monkeypatch.setattr(socket, "gethostname", lambda: root)
        dataset = Dataset.range(40).shuffle(40, seed=seed)
        return values(snapshot(dataset, root, registry=server.client(run_id=run)))

    if first == "reused":
        worker("node0", run="earlier")
    worker("node0")
    with pytest.raises(snapreg.Diverged, match="Set a seed"):
        worker("node1")
    worker("node1", run="another training")
    assert worker("node0", seed=1) == worker("node1", seed=1)


def test_the_workers_of_a_cluster_share_a_run_by_default(database, monkeypatch):
    def run_of(index):
        config = {"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": index}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))
        return snapreg.Client(run_id=default._run_id()).run_id

    assert run_of(0) == run_of(1)
    monkeypatch.setenv("SNAPREG_RUN_ID", "chosen")
    assert run_of(0) == "chosen"
