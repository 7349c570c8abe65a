"""The programs in examples/ do what they say."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def run(server, name, *arguments):
    environment = {**os.environ, "SNAPREG_ADDRESS": server.address}
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.check_output(command, env=environment, text=True)


def test_word_counts(server, registry, tmp_path):
    text = tmp_path / "text"
    text.write_text("Some words, some more")
    outputs = [run(server, "word_counts.py", tmp_path / "root", text) for _ in range(2)]
    text.write_text("other other")
    outputs.append(run(server, "word_counts.py", tmp_path / "root", text))
    assert [output.split(")")[0] for output in outputs] == ["[('some', 2"] * 2 + ["[('other', 2"]
    assert [snapshot.reuse_count for snapshot in registry.list_snapshots()] == [0, 1]


def test_keras_sweep(server, registry, tmp_path):
    needs.package("tensorflow")
    lines = run(server, "keras_sweep.py", tmp_path).splitlines()
    assert len(lines) == 4 and all(float(line.split()[-1]) > 0.6 for line in lines)
    assert [snapshot.reuse_count for snapshot in registry.list_snapshots()] == [3] * 8
    assert all(registry.get_run(run.id).memory for run in registry.list_runs())
