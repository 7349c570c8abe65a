"""What users have stored must outlive an upgrade: iterator checkpoints, and hashes.

If one of these fails on purpose, record the new value and give the upgrade step in the changelog.
"""

import re
import shutil
from pathlib import Path

from tests.support import needs

tf = needs.package("tensorflow")

from snapreg.tf import _blocks as blocks
from snapreg.tf._hashing.graph import Graph

Dataset = tf.data.Dataset


def test_an_iterator_checkpoint_resumes_and_names_the_same_stages_as_ever(tmp_path):
    """TensorFlow files each stage's state under the names of all the stages that follow it."""
    # Enough blocks that reading ahead cannot reach the end of the file.
    blocks.write(Dataset.range(512 * 20), str(tmp_path))
    options = tf.data.Options()
    options.autotune.enabled = False  # TensorFlow's own stages stay out of the names
    options.experimental_optimization.apply_default_optimizations = False
    first, second = (iter(blocks.read([str(tmp_path)]).with_options(options)) for _ in range(2))
    next(first)
    saved = tf.train.Checkpoint(first).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(second).read(saved).assert_consumed()
    assert next(second) == 1

    state = Path(f"{saved}.data-00000-of-00001").read_text("latin-1")
    names = re.findall(r"Iterator::Root((?:::\w+(?:\[\d+\])?)+::TFRecord)", state)
    assert {re.sub(r"\[\d+\]", "", name) for name in names} == {
        "::AssertCardinality::Unbatch::Map::Prefetch::Map::Prefetch::FlatMap::Zip::Concatenate"
        "::IgnoreErrors::Zip::BatchV2::FlatMap::TFRecord"
    }


def test_a_pipeline_built_on_a_snapshot_hashes_the_same_stages_as_ever(tmp_path):
    (released,) = Path(__file__).parents[1].glob("released/0.2.0/root/*/data/blocks.json")
    directory = shutil.copytree(released.parent, tmp_path / "data")
    graph = Graph(blocks.read([str(directory)]))
    stages = [node.op.removesuffix("Dataset") for node in graph.nodes() if "Dataset" in node.op]
    assert " ".join(stages) == (
        "TensorSlice FlatMap Prefetch Map Prefetch Map Unbatch Map AssertCardinality Options "
        "TensorSlice Range Tensor Tensor Repeat Range FlatMap BatchDatasetV2 Zip "
        "ExperimentalIgnoreErrors Concatenate Zip TFRecord"
    )
