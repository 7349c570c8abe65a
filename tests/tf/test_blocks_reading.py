"""The reader gives whole data or an error, on disk and on S3, to one worker or to several."""

import hashlib
import json
import threading
import uuid

import fsspec.asyn
import pytest

from tests.support import needs

tf = needs.package("tensorflow")

from tensorflow.python.distribute.input_ops import auto_shard_dataset
from tensorflow.python.framework import config

from snapreg.errors import Damaged, Error
from snapreg.tf import _blocks as blocks
from snapreg.tf import graph_hash
from snapreg.tf._blocks import writer
from tests.tf.pipelines import read_blocks

Dataset = tf.data.Dataset
COUNT = 6 * 512  # three files of two blocks
NUMBERS = list(range(COUNT))


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path, monkeypatch):
    """A function that writes a dataset to a new directory, in small files."""
    monkeypatch.setattr(writer, "_FILE_BYTES", 8000)
    monkeypatch.setattr(writer, "_COMPRESSED_FILE_BYTES", 8000)
    root = request.getfixturevalue("s3_bucket") if request.param == "s3" else str(tmp_path)

    def write(dataset, **options):
        name = uuid.uuid4().hex
        (tmp_path / name).mkdir()
        blocks.write(dataset, str(tmp_path / name), **options)
        if request.param == "s3":
            for file in (tmp_path / name).iterdir():
                put(f"{root}/{name}/{file.name}", file.read_bytes())
        return f"{root}/{name}"

    return write


def get(location):
    with fsspec.open(location, "rb") as file:
        return file.read()


def put(location, content):
    filesystem, path = fsspec.core.url_to_fs(location)
    if content is None:
        filesystem.rm_file(path)
    else:
        filesystem.pipe_file(path, content)


def flat(batches):
    return [number for batch in batches.as_numpy_iterator() for number in batch.tolist()]


def record_ends(content):
    ends = [0]
    while ends[-1] < len(content):
        ends.append(ends[-1] + 16 + int.from_bytes(content[ends[-1] :][:8], "little"))
    return ends


def flip(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def damaged_versions(content, sibling, stranger):
    middle = record_ends(content)[2]
    return {
        "deleted": None,
        "emptied": b"",
        "cut between blocks": content[:middle],
        "cut between records": content[: record_ends(content)[3]],
        "cut inside a record": content[:-100],
        "bit flipped in the data": flip(content, len(content) - 100),
        "bit flipped in a length": flip(content, middle + 6),
        "blocks out of order": content[middle:] + content[:middle],
        "swapped with a sibling": sibling,
        "swapped with another dataset's": stranger,
    }


def assert_raises_after_only_right_data(dataset, name, what):
    """The error names the file and the remedy."""
    seen = []
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"verify ROOT --deep.*{name}"):
        for batch in dataset.batch(512):
            seen += batch.numpy().tolist()
        pytest.fail(f"{what}: no error")
    assert seen == NUMBERS[: len(seen)], what


@pytest.mark.parametrize("name", ["00001.tfrecord", "00002.tfrecord"])
def test_damage_after_opening_raises(store, name):
    directory, other = store(Dataset.range(COUNT)), store(Dataset.range(1, COUNT + 1))
    dataset = read_blocks([directory])
    assert flat(dataset.batch(512)) == NUMBERS
    location = f"{directory}/{name}"
    versions = damaged_versions(
        get(location), get(f"{directory}/00000.tfrecord"), get(f"{other}/{name}")
    )
    for what, content in versions.items():
        put(location, content)
        assert_raises_after_only_right_data(dataset, name, what)


def test_tuning_after_a_snapshot_does_not_change_the_hash(tmp_path):
    blocks.write(Dataset.range(10), str(tmp_path))
    dataset = read_blocks([str(tmp_path)])
    tuned = dataset.map(tf.square, num_parallel_calls=2).prefetch(4)
    assert graph_hash(tuned) == graph_hash(dataset.map(tf.square))


def test_damage_to_a_compressed_file_raises(store):
    directory = store(Dataset.range(COUNT), compression="gzip")
    dataset = read_blocks([directory])
    assert flat(dataset.batch(512)) == NUMBERS
    location = f"{directory}/00002.tfrecord"
    content = get(location)
    for what, version in {"empty": b"", "cut": content[:-200], "flip": flip(content, 500)}.items():
        put(location, version)
        assert_raises_after_only_right_data(dataset, "00002.tfrecord", what)


def test_truncation_of_the_open_file_raises(tmp_path):
    blocks.write(Dataset.range(3000).map(lambda n: tf.fill([1000], n)), str(tmp_path))
    batches = iter(read_blocks([str(tmp_path)]).batch(8))
    next(batches)
    path = tmp_path / "00000.tfrecord"
    with path.open("r+b") as file:
        file.truncate(record_ends(path.read_bytes())[-3])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"damaged.*00000\.tfrecord"):
        list(batches)


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_an_iterator_can_be_collected_on_the_io_thread(store):
    iterators = [iter(read_blocks([store(Dataset.range(8 * COUNT))]))]
    next(iterators[0])  # the files after the first are now being fetched
    collected = threading.Event()
    fsspec.asyn.get_loop().call_soon_threadsafe(lambda: (iterators.clear(), collected.set()))
    assert collected.wait(20)


def test_a_damaged_manifest_is_refused(store):
    directory = store(Dataset.range(3))
    location = f"{directory}/blocks.json"
    content = get(location)
    newer_by_accident = content.replace(b"blocks/1", b"blocks/3")
    shorter = content.replace(b'"num_elements": 3', b'"num_elements": 2')
    for version in (None, b"", b"[]", b"\xff", content[:-9], shorter, newer_by_accident):
        put(location, version)
        with pytest.raises(Damaged, match=r"blocks\.json"):
            read_blocks([directory])


def test_a_newer_format_is_refused_but_not_called_damaged(tmp_path):
    fields = {"format": "snapreg-blocks/2", "new": 1}
    checksum = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    (tmp_path / "blocks.json").write_text(json.dumps({**fields, "checksum": checksum}))
    with pytest.raises(Error, match=r"snapreg-blocks/2.*Upgrade") as raised:
        read_blocks([str(tmp_path)])
    assert not isinstance(raised.value, Damaged)


def test_varying_elements_and_empty_parts(store):
    rows = [[b"a\0", b""], [], [b"\0" * 20_000]] * 3
    dataset = Dataset.from_tensor_slices(tf.ragged.constant(rows))
    result = read_blocks([store(dataset.take(0)), store(dataset), store(dataset.take(1))])
    assert [row.numpy().tolist() for row in result] == [*rows, rows[0]]


@pytest.mark.parametrize("count", [10, COUNT])  # fewer files than workers, and as many
def test_workers_get_disjoint_and_complete_data(store, count):
    dataset = read_blocks([store(Dataset.range(count))])
    for index in range(3):
        assert flat(dataset.shard(3, index).batch(512)) == NUMBERS[index:count:3]

    # This is the rewrite that tf.distribute applies in each worker.
    pipeline = dataset.map(lambda i: -i).batch(4 if count == 10 else 256).prefetch(1)
    automatic = tf.data.Options()
    automatic.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.AUTO
    for variant in (pipeline, pipeline.with_options(automatic)):
        shares = [flat(auto_shard_dataset(variant, 3, index)) for index in range(3)]
        assert all(shares)
        assert sorted(-number for share in shares for number in share) == NUMBERS[:count]

    shuffled = [auto_shard_dataset(dataset.shuffle(99, seed=1).batch(4), 3, i) for i in range(3)]
    assert sorted(number for share in shuffled for number in flat(share)) == NUMBERS[:count]


def test_blocks_are_read_under_op_determinism(store):
    config.enable_op_determinism()
    try:
        assert list(read_blocks([store(Dataset.range(COUNT))]).as_numpy_iterator()) == NUMBERS
    finally:
        config.disable_op_determinism()


def test_a_thread_may_write_after_the_main_thread_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_FLUSH_BYTES", 8000)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as Python then sets it
    assert blocks.write(Dataset.range(COUNT), str(tmp_path)).num_elements == COUNT


def test_a_flush_that_fails_during_a_write_leaves_no_manifest(tmp_path, monkeypatch):
    def fail(path):
        raise OSError("the disk failed")

    monkeypatch.setattr(writer, "_FLUSH_BYTES", 8000)
    monkeypatch.setattr(writer, "fsync", fail)
    with pytest.raises(OSError, match="the disk failed"):
        blocks.write(Dataset.range(COUNT), str(tmp_path))
    assert not (tmp_path / "blocks.json").exists()
