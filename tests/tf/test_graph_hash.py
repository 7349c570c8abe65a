import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs

tf = needs.package("tensorflow")

from snapreg.errors import InputsChanged, Unhashable
from snapreg.tf._hashing import HashedPipeline, graph_hash
from tests.tf import hash_pairs as pairs
from tests.tf.hash_pairs import numbers, spread, text, words
from tests.tf.pipelines import elements, random_pipeline

Dataset = tf.data.Dataset


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def other_process(tmp_path_factory):
    """The directory in which another process hashed the whole table, and its hashes."""
    directory = tmp_path_factory.mktemp("pairs")
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", "from tests.tf import hash_pairs; hash_pairs.print_hashes()"],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "random", "NO_GCE_CHECK": "true"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return directory, json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", pairs.CASES)
def test_pair(name, other_process, monkeypatch):
    directory, their_hashes = other_process
    monkeypatch.chdir(directory)
    hashes, data = [], []
    for side in (0, 1):
        dataset, arguments = pairs.build(name, side)
        pipeline = HashedPipeline(dataset, **arguments)
        hashes.append(pipeline.key)
        if name not in pairs.MAY_DIFFER:
            data.append(elements(pipeline.first_pass()))
            # Within one process, TensorFlow never loads a vocabulary file a second time.
            if (name, side) != ("vocabulary file", 1):
                assert elements(dataset) == data[side]
        pipeline.key.check_inputs()

    assert hashes == their_hashes[name]
    assert (hashes[0] == hashes[1]) == (name in pairs.SAME)
    if data:
        assert (data[0] == data[1]) == (name in pairs.SAME)


def test_equal_hashes_mean_equal_data():
    data_by_hash, changed = {}, 0
    for seed in range(30):
        variants = [{}, {"tuning": seed}, {"mutation": seed}]
        datasets = [random_pipeline(seed, **variant) for variant in variants]
        hashes = [graph_hash(dataset) for dataset in datasets]
        data = [elements(dataset) for dataset in datasets]
        for key, given in zip(hashes, data, strict=True):
            assert data_by_hash.setdefault(key, given) == given, f"seed {seed}"
        assert hashes[0] == hashes[1], f"seed {seed}"
        changed += data[0] != data[2]
    assert changed >= 10  # else the mutations prove little


def dense_table():
    table = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "deleted")
    return words().map(table.lookup)


def captured_iterator():
    iterator = iter(numbers())
    return numbers().map(lambda _: iterator.get_next())


def counter():
    variable = tf.Variable(0)
    return numbers().map(lambda _: variable.assign_add(1))


REFUSED = [
    ("Timestamp", "version", lambda: numbers().map(lambda _: tf.timestamp())),
    ("AssignAddVariableOp", "version", counter),
    ("DenseHashTable", "version", dense_table),
    ("IteratorGetNext|iterator", "version", captured_iterator),
    ("CacheDataset", "version", lambda: numbers().cache("cache")),
    ("SnapshotDatasetV2", "version", lambda: numbers().snapshot("snapshots")),
    ("MatchingFiles", "sources", lambda: words().map(lambda x: tf.io.matching_files(x + "*"))),
    (
        "SqlDataset",
        "sources",
        lambda: tf.data.experimental.SqlDataset("sqlite", "a.db", "select 1", (tf.int32,)),
    ),
]


@pytest.mark.parametrize(("op", "needed", "build"), REFUSED)
def test_refuses_what_it_cannot_see(op, needed, build):
    dataset = build()
    arguments = {"version": "1", "sources": [text("source.txt")]}
    right = {needed: arguments.pop(needed)}
    for wrong in ({}, arguments, {"sources": []}):
        with pytest.raises(Unhashable, match=f"({op}).* Pass {needed}="):
            graph_hash(dataset, **wrong)
    assert len(graph_hash(dataset, **right)) == 64


def test_refuses_a_callback_whose_state_it_cannot_see():
    rows = (letter for letter in "abc")
    dataset, _ = pairs.generated(lambda: rows)
    with pytest.raises(Unhashable, match=r"<lambda> -> variable rows is a builtins\.generator"):
        graph_hash(dataset)
    assert graph_hash(dataset, version=1) != graph_hash(dataset, ignore="rows")


def test_a_file_url_with_a_host_is_read_as_tensorflow_reads_it():
    dataset = tf.data.TextLineDataset(f"file://localhost{Path(text('a.txt')).absolute()}")
    key, before = graph_hash(dataset), elements(dataset)
    text("a.txt", 1)
    assert elements(dataset) != before and graph_hash(dataset) != key


def test_refuses_a_graph_that_tensorflow_cannot_give():
    initializer = tf.lookup.KeyValueTensorInitializer(["a"], [1])
    table = tf.lookup.StaticHashTable(initializer, -1, experimental_is_anonymous=True)
    with pytest.raises(Unhashable, match="anonymous lookup table"):
        graph_hash(words().map(table.lookup), version="1")
    with pytest.raises(Unhashable, match="not list"):
        graph_hash([1])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize("calls", [None, tf.data.AUTOTUNE])
@pytest.mark.parametrize("nested", [False, True])
def test_default_cycle_length_follows_the_cores(calls, nested):
    def interleave(_=None):
        return Dataset.range(4).interleave(spread, num_parallel_calls=calls)

    cores, data_by_hash = os.sched_getaffinity(0), {}
    try:
        for allowed in (cores, {min(cores)}):
            os.sched_setaffinity(0, allowed)
            dataset = Dataset.range(1).flat_map(interleave) if nested else interleave()
            data = elements(dataset)
            assert data_by_hash.setdefault(graph_hash(dataset), data) == data
    finally:
        os.sched_setaffinity(0, cores)


def test_the_first_pass_is_the_same_after_iterating():
    fresh, used = (numbers().shuffle(12, seed=1) for _ in range(2))
    assert elements(used) != elements(used)
    pipeline = HashedPipeline(used)
    assert pipeline.key == graph_hash(fresh)
    assert elements(pipeline.first_pass()) == elements(pipeline.first_pass()) == elements(fresh)


@pytest.mark.parametrize(
    ("build", "old", "new"),
    [
        (lambda s: tf.data.TextLineDataset(text("a.txt", s, "{}")).cache(), [b"0"], [b"1"]),
        (pairs.vocabulary_file, [0, 1], [1, 0]),
    ],
)
def test_the_first_pass_ignores_what_was_read_before_a_file_changed(build, old, new):
    stale = build(0)
    assert [x.numpy() for x in stale][:2] == old
    rewritten = build(1)
    assert [x.numpy() for x in stale][:2] == old
    pipeline = HashedPipeline(stale)
    assert pipeline.key == graph_hash(rewritten)
    assert [x.numpy() for x in pipeline.first_pass()][:2] == new


def test_ingredients_show_what_differs():
    def differing(one, other):
        return {
            name for name, digest in one.ingredients.items() if other.ingredients[name] != digest
        }

    for case, ingredients in [
        ("range", {"graph"}),
        ("renamed dict key", {"element_spec"}),
        ("text file", {"input_files", "file d/b.txt"}),
        ("version alone", {"version"}),
        ("generator's global", {"global SPLIT"}),
    ]:
        assert differing(pairs.hash_side(case, 0), pairs.hash_side(case, 1)) == ingredients


def test_relative_paths_differ_between_directories(monkeypatch):
    hashes = set()
    for directory in (Path("one").absolute(), Path("two").absolute()):
        directory.mkdir()
        monkeypatch.chdir(directory)
        hashes.add(graph_hash(tf.data.TextLineDataset(text("a.txt", len(hashes)))))
    assert len(hashes) == 2


def test_changed_files_fail_the_check():
    key = graph_hash(pairs.pattern_matched_late(0))
    copy = pickle.loads(pickle.dumps(key))
    text("d/c.txt")
    with pytest.raises(InputsChanged, match=r"c\.txt' was added"):
        copy.check_inputs()

    key = graph_hash(tf.data.TextLineDataset("late.txt").ignore_errors())
    text("late.txt")
    with pytest.raises(InputsChanged, match=r"late\.txt' was added"):
        key.check_inputs()


def test_storage_without_times_is_refused():
    with tf.io.gfile.GFile("ram://hashing/a.txt", "w") as file:
        file.write("a")
    with pytest.raises(Unhashable, match="no modification time"):
        graph_hash(tf.data.TextLineDataset("ram://hashing/a.txt"))
    with pytest.raises(Unhashable, match="nowhere"):
        graph_hash(tf.data.TextLineDataset("nowhere://a.txt"))


def test_changed_variables_and_tables_fail_the_check():
    variable = tf.Variable(1)
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1)
    dataset = words().map(lambda word: table.lookup(word) + variable)
    for change in (lambda: variable.assign(2), lambda: table.insert("a", 3)):
        key = graph_hash(dataset)
        assert pickle.loads(pickle.dumps(key)) == key
        change()
        with pytest.raises(InputsChanged, match="variable or lookup table"):
            key.check_inputs()


def test_a_vouched_for_pipeline_may_change_its_own_variable():
    pipeline = HashedPipeline(counter(), version="1")
    assert [int(x) for x in pipeline.first_pass()] == list(range(1, 13))
    pipeline.key.check_inputs()
    with pytest.raises(InputsChanged):  # a second pass would count on from 13
        pipeline.first_pass()


def test_an_iterator_that_a_lost_build_has_read_is_not_written_short():
    rows = iter("abc")
    dataset, arguments = pairs.generated(lambda: rows)
    pipeline = HashedPipeline(dataset, **arguments)
    assert next(iter(pipeline.first_pass())) == b"a"
    with pytest.raises(InputsChanged, match="used up an iterator"):
        pipeline.first_pass()


def test_a_deep_pipeline():
    dataset = tf.data.TextLineDataset(text("a.txt"))
    for _ in range(1000):  # 2,000 stages, past Python's recursion limit
        dataset = Dataset.zip(dataset.take(9))
    assert graph_hash(dataset) != graph_hash(dataset.take(9))


FEATURES = {
    "ids": tf.io.VarLenFeature(tf.int64),
    "tags": tf.io.VarLenFeature(tf.string),
    "scores": tf.io.RaggedFeature(tf.float32),
}
LABEL = {"label": tf.io.FixedLenFeature([], tf.int64)}


@pytest.mark.parametrize(
    "parse",
    [
        lambda ds: ds.map(lambda x: tf.io.parse_single_example(x, FEATURES | LABEL)),
        lambda ds: ds.batch(2).map(lambda x: tf.io.parse_example(x, FEATURES | LABEL)),
        lambda ds: ds.batch(2).apply(tf.data.experimental.parse_example_dataset(FEATURES | LABEL)),
        lambda ds: ds.map(lambda x: tf.io.parse_single_sequence_example(x, FEATURES | LABEL)),
        lambda ds: ds.map(lambda x: tf.io.parse_single_sequence_example(x, LABEL, FEATURES)),
    ],
)
def test_var_len_features(parse):
    dataset = parse(words())
    features = HashedPipeline(dataset).var_len_features
    assert {name: tf.as_dtype(feature.dtype) for name, feature in features.items()} == {
        name: feature.dtype for name, feature in FEATURES.items()
    }


def test_var_len_features_name_their_tensors():
    (feature,) = HashedPipeline(pairs.parsed(0)).var_len_features.values()
    assert feature.DESCRIPTOR.full_name == "tensorflow.VarLenFeatureProto"
    assert feature.values_output_tensor_name.endswith("ParseExampleV2:sparse_values:0")
    assert feature.indices_output_tensor_name.endswith("ParseExampleV2:sparse_indices:0")
    assert feature.shapes_output_tensor_name.endswith("ParseExampleV2:sparse_shapes:0")
    assert HashedPipeline(numbers()).var_len_features == {}
