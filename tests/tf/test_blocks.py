"""What is written comes back the same, and a failed write never looks finished."""

import collections
import errno
import json
import os
import re
from pathlib import Path

import pytest

from tests.support import needs

tf = needs.package("tensorflow")

import numpy as np
import psutil

from snapreg.errors import Damaged, Unstorable
from snapreg.tf import _blocks as blocks
from snapreg.tf import _private as private
from tests.tf.pipelines import read_blocks

Dataset = tf.data.Dataset
Pair = collections.namedtuple("Pair", ["right", "left"])
DTYPES = [
    *("bool", "complex64", "complex128", "bfloat16", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]


def every_dtype():
    values = {name: tf.cast([[0, 1], [2, 100], [7, 0]], name) for name in DTYPES}
    return Dataset.from_tensor_slices(values)


def nested(i):
    return {
        "z": Pair(i, (tf.as_string(i), None)),
        "a": {"y": tf.range(i % 5), "x": [i, i]},
        "e": (),
    }


def unknown_rank():
    values = [np.float32(1), np.ones((2, 0), np.float32), np.full((1, 2, 3), np.nan, np.float32)]
    return Dataset.from_generator(lambda: iter(values), output_signature=tf.TensorSpec(None))


def sparse(i):
    return tf.sparse.from_dense(tf.eye(i)), tf.SparseTensor([[1]], [tf.as_string(i)], [4])


RAGGED = [[[1, 2], []], [], [[3], [4, 5, 6], [7]]]
CASES = {
    "scalars": lambda: Dataset.range(1300),
    "one-tuple": lambda: Dataset.range(3).map(lambda i: (i,)),
    "nested": lambda: Dataset.range(600).map(nested),
    "fixed with None": lambda: Dataset.range(3).map(lambda i: {"b": None, "a": Pair(i, -i)}),
    "every dtype": every_dtype,
    "every dtype beside a string": lambda: every_dtype().map(lambda x: (x, "text")),
    "every dtype, varying shape": lambda: every_dtype().batch(2),
    "strings": lambda: Dataset.from_tensor_slices([b"", b"\0\xff\0", b"x" * 9_000_000, b""]),
    "string matrices": lambda: Dataset.from_tensor_slices([[["a", ""]], [["é", "c"]]]),
    "no values": lambda: Dataset.from_tensor_slices(tf.zeros([3, 0, 2])),
    "unknown rank": unknown_rank,
    "ragged": lambda: Dataset.from_tensor_slices(tf.ragged.constant(RAGGED)),
    "ragged rank 0": lambda: Dataset.from_tensor_slices(tf.ragged.constant([["a"], [], ["b", ""]])),
    "ragged int32 splits": lambda: Dataset.from_tensors(
        tf.ragged.constant(RAGGED, row_splits_dtype=tf.int32)
    ),
    "ragged uniform": lambda: Dataset.from_tensors(
        tf.RaggedTensor.from_uniform_row_length(
            tf.RaggedTensor.from_row_lengths(tf.ones([3, 5]), [1, 0, 2, 0]), 2
        )
    ),
    "sparse": lambda: Dataset.range(4).map(sparse),
    "empty": lambda: Dataset.range(0),
    "empty, found late": lambda: Dataset.range(5).filter(lambda i: i < 0).map(nested),
}


def plain(value):
    """A value in a form that == compares exactly: container types, key order and bits."""
    if isinstance(value, dict):
        return [(key, plain(child)) for key, child in value.items()]
    if isinstance(value, tuple):
        return type(value).__name__, [plain(child) for child in value]
    if isinstance(value, tf.RaggedTensor):
        return value.shape.as_list(), plain((value.flat_values, *value.nested_row_splits))
    if isinstance(value, tf.SparseTensor):
        return plain((value.indices, value.values, value.dense_shape))
    if isinstance(value, tf.Tensor):
        array = np.asarray(value.numpy(), object if value.dtype == tf.string else None)
        content = array.tolist() if value.dtype == tf.string else array.tobytes()
        return value.dtype, array.shape, content
    return value


def elements(dataset):
    return [plain(element) for element in dataset]


@pytest.mark.parametrize("case", CASES)
def test_round_trip(case, tmp_path):
    dataset = CASES[case]()
    expected = elements(dataset)
    written = blocks.write(dataset, str(tmp_path))
    result = read_blocks([str(tmp_path)])
    assert plain(result.element_spec) == plain(dataset.element_spec)
    assert written.num_elements == result.cardinality() == len(expected)
    assert elements(result) == expected


def test_given_spec_keeps_its_classes(tmp_path):
    dataset = Dataset.range(2).map(lambda i: collections.OrderedDict(z=Pair(i, "a"), a=i))
    blocks.write(dataset, str(tmp_path))
    element = next(iter(read_blocks([str(tmp_path)], dataset.element_spec)))
    assert type(element) is collections.OrderedDict
    assert type(element["z"]) is Pair
    assert plain(element) == plain(next(iter(dataset)))


@pytest.mark.parametrize("case", ["ragged", "ragged rank 0", "sparse"])
def test_composites_can_be_batched_afterwards(case, tmp_path):
    dataset = CASES[case]()
    blocks.write(dataset, str(tmp_path))
    assert elements(read_blocks([str(tmp_path)]).batch(2)) == elements(dataset.batch(2))


@pytest.mark.parametrize("shape", [[50_000_000], [None]])
def test_50_mb_elements(shape, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, 50_000_000, np.uint8)
    dataset = Dataset.from_generator(
        lambda: (values, values[::-1]), output_signature=tf.TensorSpec(shape, tf.uint8)
    )
    blocks.write(dataset, str(tmp_path))
    first, second = read_blocks([str(tmp_path)]).as_numpy_iterator()
    assert np.array_equal(first, values)
    assert np.array_equal(second, values[::-1])


def test_memory_is_bounded_when_huge_elements_follow_tiny_ones(tmp_path):
    sizes = Dataset.from_tensor_slices([1] * 3000 + [2_000_000] * 70)
    dataset = sizes.map(lambda size: tf.fill([size], size))  # 560 MB
    process = psutil.Process()
    resident = [process.memory_info().rss]
    totals = [0]

    def progress(_, total):
        totals.append(total)
        resident.append(process.memory_info().rss)

    blocks.write(dataset, str(tmp_path), progress=progress)
    for _ in read_blocks([str(tmp_path)]).skip(3000):
        resident.append(process.memory_info().rss)
    for file in tmp_path.iterdir():
        file.unlink()
    assert max(np.diff(totals)) < 9_000_000
    assert totals[-1] > 560_000_000
    assert max(resident) - resident[0] < 300_000_000


def test_parts_are_read_in_list_order(tmp_path):
    parts = [Dataset.range(10, 700), Dataset.range(0), Dataset.range(10)]
    directories = [tmp_path / name for name in ("a [1]*", "b::c", "é")]
    for part, directory, compression in zip(parts, directories, ["gzip", None, None], strict=True):
        directory.mkdir()
        blocks.write(part, str(directory), compression=compression)
    result = read_blocks([str(directories[0]), str(directories[1]), f"file://{directories[2]}"])
    assert list(result.as_numpy_iterator()) == [*range(10, 700), *range(10)]
    many = read_blocks([str(directories[2])] * 1000)
    assert next(many.batch(20_000).as_numpy_iterator()).tolist() == [*range(10)] * 1000


def test_another_spec_is_refused(tmp_path):
    blocks.write(Dataset.range(3), str(tmp_path))
    with pytest.raises(ValueError, match="holds elements of"):
        read_blocks([str(tmp_path)], tf.TensorSpec([], tf.int32))


def test_digest_depends_on_the_elements_alone(tmp_path_factory):
    def digest(dataset, **options):
        return blocks.write(dataset, str(tmp_path_factory.mktemp("d")), **options).digest

    def texts(*numbers):
        return Dataset.range(*numbers).map(tf.as_string, tf.data.AUTOTUNE, deterministic=True)

    unordered = tf.data.Options()
    unordered.deterministic = False
    first = digest(texts(2000))
    assert digest(texts(2000), compression="GZIP") == first
    assert digest(texts(700).concatenate(texts(700, 2000)).with_options(unordered)) == first
    others = [texts(1999), texts(1999, -1, -1), texts(1999).concatenate(texts(1))]
    assert len({first, *map(digest, others)}) == 4


def test_compression_shrinks_the_files(tmp_path):
    blocks.write(Dataset.from_tensors(tf.zeros([250_000])), str(tmp_path), compression="gzip")
    assert (tmp_path / "00000.tfrecord").stat().st_size < 20_000
    with pytest.raises(ValueError, match="gzip"):
        blocks.write(Dataset.range(1), str(tmp_path), compression="snappy")


def test_dtypes_are_those_that_tensorflow_records():
    dataset = Dataset.from_tensors({"b": tf.ragged.constant(RAGGED), "a": 1.0, "c": None})
    expected = [tf.float32.as_datatype_enum, tf.variant.as_datatype_enum]
    assert private.runtime_dtypes(dataset.element_spec) == expected


def test_spec_encoding_is_what_tensorflow_saves(tmp_path):
    dataset = Dataset.from_tensors({"a": (1, tf.ragged.constant(RAGGED))})
    dataset.save(str(tmp_path))
    saved = (tmp_path / "dataset_spec.pb").read_bytes()
    assert private.decode_spec(saved) == dataset.element_spec
    assert private.encode_spec(dataset.element_spec) == saved


UNSTORABLE = {
    "repeat": (lambda: Dataset.range(3).repeat(), "infinite"),
    "hidden repeat": (
        lambda: Dataset.range(1).concatenate(Dataset.range(3).repeat().filter(lambda i: i > 0)),
        "infinite",
    ),
    "windows": (lambda: Dataset.range(4).window(2), "DatasetSpec"),
    "optional": (lambda: Dataset.range(1).map(tf.experimental.Optional.from_value), "Optional"),
    "quantized": (lambda: Dataset.from_tensors(tf.constant(1, tf.qint8)), "qint8"),
    "int keys": (lambda: Dataset.from_tensors({1: 1}), "string keys"),
    "4 GB": (lambda: Dataset.range(1).map(lambda i: tf.fill([2**29], i)), "2 GB"),
    "a list": (lambda: [1, 2], "not list"),
}


@pytest.mark.parametrize("case", UNSTORABLE)
def test_unstorable_is_refused_before_any_work(case, tmp_path):
    make, message = UNSTORABLE[case]
    with pytest.raises(Unstorable, match=message):
        blocks.write(make(), str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_an_ended_repeat_is_storable(tmp_path_factory):
    endless = Dataset.range(3).repeat().filter(lambda i: i > 0)
    for ended in (endless.take(1), endless.take_while(lambda i: i < 2)):
        assert blocks.write(ended, str(tmp_path_factory.mktemp("d"))).num_elements == 1
    blocks.check_storable(Dataset.zip((endless, Dataset.range(2))))


def fail_at_last(error):
    def check(i):
        if i == 599:
            raise error
        return i

    return lambda i: tf.ensure_shape(tf.numpy_function(check, [i], tf.int64), [])


@pytest.mark.parametrize("error", [ValueError("broken"), StopIteration("broken")])
@pytest.mark.parametrize("step", ["map", "parallel map", "filter", "flat_map"])
def test_an_error_at_the_last_element_is_not_the_end(step, error, tmp_path):
    fail = fail_at_last(error)  # TensorFlow turns StopIteration into OutOfRangeError
    source = Dataset.range(598, 600).filter(lambda _: True)  # of unknown cardinality
    dataset = {
        "map": lambda: source.map(fail),
        "parallel map": lambda: source.map(fail, 2),
        "filter": lambda: source.filter(lambda i: fail(i) >= 0).prefetch(4),
        "flat_map": lambda: source.flat_map(lambda i: Dataset.from_tensors(fail(i))).prefetch(4),
    }[step]()
    with pytest.raises(tf.errors.OpError, match="broken"):
        blocks.write(dataset, str(tmp_path))
    with pytest.raises(Damaged, match="missing"):
        read_blocks([str(tmp_path)])


def test_an_input_shorter_than_it_claims_is_refused(tmp_path):
    Dataset.range(10).save(str(tmp_path / "saved"), shard_func=lambda i: i % 2)
    max((tmp_path / "saved").rglob("*.snapshot")).write_bytes(b"")
    with pytest.raises(Unstorable, match="cardinality is 10, but it gave 5"):
        blocks.write(Dataset.load(str(tmp_path / "saved")), str(tmp_path))


def test_progress_counts_up_and_can_stop_the_write(tmp_path):
    seen = []

    def progress(count, size):
        seen.append((count, size))
        if len(seen) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        blocks.write(Dataset.range(10**12), str(tmp_path), progress=progress)
    assert [count for count, _ in seen] == [512, 1024]
    assert 1024 * 8 <= seen[1][1] < 1024 * 9
    assert not (tmp_path / "blocks.json").exists()


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("count", [3, 100_000])  # found on closing the file, and in mid-write
def test_a_full_disk_raises(count, compression, tmp_path):
    (tmp_path / "00000.tfrecord").symlink_to("/dev/full")
    with pytest.raises(tf.errors.ResourceExhaustedError, match=os.strerror(errno.ENOSPC)):
        blocks.write(Dataset.range(count), str(tmp_path), compression=compression)
    assert not (tmp_path / "blocks.json").exists()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_the_documented_reader_works(compression, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "block-format.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    dataset = Dataset.range(600).map(lambda i: (i, tf.range(i % 4), tf.as_string(i)))
    blocks.write(dataset, str(tmp_path), compression=compression)
    assert elements(names["read_columns"](str(tmp_path))) == elements(dataset)
    for field in json.loads((tmp_path / "blocks.json").read_text()):
        assert f"| `{field}` |" in page
