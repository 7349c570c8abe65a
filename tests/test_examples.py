"""The programs in examples/ do what they say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.calls import record
from tests.support.processes import free_port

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


def test_java_client(server, registry):
    for program in ("javac", "grpc_java_plugin"):
        needs.program(program)
    earlier = registry.register(record("77aa", run_id="trial3"))
    registry.register(record("88bb", run_id="another"))
    output = subprocess.check_output(
        [EXAMPLES / "java/run.sh", "trial3", "91c4", "/data/91c4"],
        env={**os.environ, "SNAPREG_ADDRESS": server.address},
        text=True,
    )
    made = registry.lookup("91c4")
    assert (made.run_id, made.record.num_elements) == ("trial3", 50_000)
    finalized = [made.id, "SNAPSHOT_STATE_FINALIZED", "/data/91c4"]
    assert [line.split() for line in output.splitlines()] == [
        ["registered", made.id, "SNAPSHOT_STATE_WRITING"],
        ["finalized", *finalized],
        ["found", *finalized],
        ["listed", *finalized],
        ["listed", earlier.id, "SNAPSHOT_STATE_WRITING"],
    ]


def test_keras_sweep(server, registry, tmp_path):
    needs.package("tensorflow")
    lines = run(server, "keras_sweep.py", tmp_path).splitlines()
    assert len(lines) == 4 and all(float(line.split()[-1]) > 0.6 for line in lines)
    (whole,) = registry.list_snapshots(name="reviews")
    assert whole.reuse_count == 3 and len(list(registry.list_snapshots())) == 1 + 8
    assert all(registry.get_run(run.id).memory for run in registry.list_runs())


def test_torchrun_tokens(server, registry, tmp_path):
    for package in ("torch", "tokenizers", "pyarrow"):
        needs.installed(package)

    def start(ranks, checkpoint, *options):
        launch = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
        launch += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        paths = [tmp_path / "root", EXAMPLES.parent / "docs", tmp_path / checkpoint]
        environment = {**os.environ, "SNAPREG_ADDRESS": server.address, "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *launch, EXAMPLES / "torchrun_tokens.py", *paths, *options]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    def steps(job):
        found = re.findall(r"row (\d+) of \d+: loss (\S+)", job.communicate()[0])
        assert job.returncode == 0
        return [int(row) for row, _ in found], [float(loss) for _, loss in found]

    first, other = start(2, "first", "--steps", "20"), start(1, "other", "--steps", "1")
    (rows, before), _ = steps(first), steps(other)
    assert rows == list(range(8, 168, 8))
    rows, after = steps(start(1, "first", "--steps", "3"))
    assert rows == [164, 168, 172] and min(after) < before[0] - 1
    built = [s for s in registry.list_snapshots() if "part_of" in s.labels]
    assert len(built) == len(list(EXAMPLES.parent.glob("docs/**/*.md")))  # each once, among all
