"""What users have stored must outlive an upgrade: iterator checkpoints, and hashes."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import needs

tf = needs.package("tensorflow")

import snapreg.tf
from snapreg.tf import _blocks as blocks
from snapreg.tf import _private as private
from snapreg.tf import graph_hash
from tests.tf.pipelines import read_blocks
from tests.tf.workers import together

Dataset = tf.data.Dataset


def resumed(open_dataset, taken, checkpoint):
    first = iter(open_dataset())
    for _ in range(taken):
        next(first)
    saved = tf.train.Checkpoint(first).write(str(checkpoint))
    second = iter(open_dataset())
    tf.train.Checkpoint(second).read(saved).assert_consumed()
    return second


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_iterator_resumes_from_a_checkpoint(registry, root, tmp_path, symbolic, compression):
    options = tf.data.Options()
    options.experimental_symbolic_checkpoint = symbolic

    def batches():
        numbers = Dataset.range(50_000)
        stored = snapreg.tf.snapshot(numbers, root, registry=registry, compression=compression)
        return stored.batch(1000).with_options(options)

    rest = resumed(batches, 21, tmp_path / "checkpoint")
    tf.keras.backend.clear_session()  # the reader's callback must outlive it
    assert [x for batch in rest for x in batch.numpy()] == list(range(21_000, 50_000))


def test_an_iterator_checkpoint_names_the_same_stages_as_ever(tmp_path):
    """TensorFlow files each stage's state under the names of all the stages that follow it.

    If this fails on purpose, record the new names and give the upgrade step in the changelog.
    """
    # Enough that reading ahead cannot reach the last extent.
    blocks.write(Dataset.range(3000).map(lambda n: tf.fill([1000], n)), str(tmp_path))
    options = tf.data.Options()
    options.autotune.enabled = False  # TensorFlow's own stages stay out of the names
    options.experimental_optimization.apply_default_optimizations = False
    resumed(lambda: read_blocks([str(tmp_path)]).with_options(options), 1, tmp_path / "saved")

    state = (tmp_path / "saved.data-00000-of-00001").read_text("latin-1")
    names = re.findall(r"Iterator::Root((?:::\w+(?:\[\d+\])?)+::(?:Range|TensorSlice))", state)
    assert {re.sub(r"\[\d+\]", "", name) for name in names} == {
        "::AssertCardinality::Unbatch::Prefetch::FlatMap::BatchV2::FiniteTake::Map::Range",
        "::AssertCardinality::Unbatch::Prefetch::FlatMap::Map::Unbatch::ParallelMapV2::TensorSlice",
    }


def test_a_pipeline_built_on_a_snapshot_hashes_only_its_elements(tmp_path, monkeypatch):
    def key(dataset, name, **options):
        (tmp_path / name).mkdir()
        blocks.write(dataset, str(tmp_path / name), **options)
        return graph_hash(read_blocks([str(tmp_path / name)]).map(tf.square))

    first = key(Dataset.range(5), "first")
    assert key(Dataset.range(1, 6), "other elements") != first
    assert key(Dataset.range(5), "elsewhere", compression="gzip") == first
    unbatch = private.unbatch
    monkeypatch.setattr(private, "unbatch", lambda dataset: unbatch(dataset).skip(0))
    assert key(Dataset.range(5), "read through another stage") == first


def test_blocks_with_no_recorded_sizes_are_shared_whole(tmp_path):
    (released,) = Path(__file__).parents[1].glob("released/0.2.0/root/*/data/blocks.json")
    stored = read_blocks([str(shutil.copytree(released.parent, tmp_path / "data"))] * 3)
    texts = stored.map(lambda row: row["text"])
    assert together(lambda: texts.shuffle(9).batch(2), 2) == sorted(texts.as_numpy_iterator())
