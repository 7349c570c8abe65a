"""After a run: the root is moved, each backup is restored, and a new job asks for every dataset."""

from functools import partial

import snapreg
from snapreg_server.testing import Server
from tests.faults import data
from tests.support.maintenance import succeeds


def ask_again(backups, root):
    """Gives (snapshot id, flaw) for each answer."""
    moved = root.rename(root.with_name("moved"))
    try:
        return [entry for backup in backups for entry in _ask(backup, moved)]
    finally:
        moved.rename(root)


def _ask(backup, root):
    database = f"sqlite:///{backup.with_suffix('.restored')}"
    succeeds("restore", database, backup)
    with Server(database) as server, server.client() as registry:
        # The jobs that were writing then are gone.
        for claim in registry.list_snapshots(state=snapreg.WRITING):
            registry.abort(claim.id)
        for key in data.KEYS:
            directory = registry.materialize(key, root, partial(data.write, key), timeout=30)
            yield (directory.snapshot.id, data.flaw(key, directory))
        for inputs in data.CORPORA:
            rows = snapreg.rows(data.rows_of, inputs, root, registry=registry, timeout=30)
            yield (rows.snapshot.id, data.flaw_of_rows(inputs, rows))
