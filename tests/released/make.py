"""Saves what this version stores, once for each release: python -m tests.released.make ROOT

ROOT is a new directory to work in. Its name ends up in the data, so choose a neutral one.
"""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from google.protobuf.json_format import MessageToDict

from snapreg_server.testing import Server
from tests.support.calls import done, record
from tests.support.processes import server_command


def contents(registry):
    """All that a registry holds, less what depends on the time of asking."""
    snapshots = [registry.get_snapshot(s.id, files=True) for s in registry.list_snapshots()]
    found = {
        "snapshots": [each.snapshot for each in snapshots],
        "readers": [reader for each in snapshots for reader in each.readers],
        "runs": [registry.get_run(run) for run in ("reader", "writer")],
        "handles": registry.list_handles(),
        "labelled": registry.list_snapshots(labels={"split": "train"}),
    }
    return {name: [MessageToDict(message) for message in each] for name, each in found.items()}


def dataset():
    import tensorflow as tf

    return tf.data.Dataset.range(5).map(lambda n: {"tokens": tf.range(n), "text": tf.as_string(n)})


def divided():
    import tensorflow as tf

    return tf.data.Dataset.range(150_000).map(lambda n: tf.cast(n // 1000, tf.uint8))


def rows_of(number):
    import numpy as np

    for _ in range(number):
        yield {"matrix": np.eye(number, dtype="float32"), "about": {"text": "é", "ids": [number]}}


def write_words(directory):
    Path(directory, "words.txt").write_text("to be or not")


def fill(server, root):
    import snapreg.tf

    with server.client(run_id="writer") as registry:
        registry.materialize("words", root, write_words, name="words", labels={"split": "train"})
        snapreg.tf.snapshot(dataset(), root, registry=registry, name="tokens")
        snapreg.tf.snapshot(divided(), root, registry=registry, name="divided", compression="gzip")
        snapreg.rows(rows_of, range(3), root, registry=registry, name="rows")
        *_, invalid, deleted = registry.register_many(
            [record("writing"), done("twice"), done("twice"), done("invalid"), done("deleted")]
        )
        registry.invalidate(invalid.id)
        registry.delete(deleted.id)
        registry.claim("abandoned")
        registry.put_handles([snapreg.ResourceHandleProto(name="w", hash_code=2**63 + 1)])
        registry.report_memory([snapreg.SnapShot(action_count=1, size=2**30)])
    with server.client(run_id="reader") as registry:
        registry.materialize("words", root, write_words)


def main(root):
    target = Path(__file__).parent / version("snapreg")
    target.mkdir()
    database = target / "snapreg.db"
    with mock.patch("socket.gethostname", return_value="node1"), Server(str(database)) as server:
        fill(server, root)
        (target / "contents.json").write_text(json.dumps(contents(server.client()), indent=1))
        backup = server_command("backup", "--database", database, target / "backup.db")
        subprocess.run(backup, check=True)
    (target / "snapreg.db-lock").unlink(missing_ok=True)
    shutil.move(root, target / "root")
    contract = ["buf", "build", "protos", "--exclude-source-info", "-o", target / "contract.binpb"]
    subprocess.run(contract, check=True)


if __name__ == "__main__":
    main(sys.argv[1])
