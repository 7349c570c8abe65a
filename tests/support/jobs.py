"""Jobs and upkeep, through the public names alone."""

import os
import secrets
from pathlib import Path

import snapreg
from snapreg.files import collection


class Jobs:
    """Each build writes a word of its own, so a reader can tell which build it was given."""

    def __init__(self, server):
        self.server = server
        self.builds = 0

    def build(self, directory):
        self.builds += 1
        Path(directory, "part").write_text(secrets.token_hex(8))

    def get(self, key, root, build=None, **options):
        """The directory, which no job pins afterwards."""
        with snapreg.Client(self.server.address) as registry:
            return registry.materialize(key, root, build or self.build, **options)

    def read(self, key, root):
        return Path(self.get(key, root), "part").read_text()


def gc(registry, root, **limits):
    return collection.collect(registry, collection.plan(registry, root, **limits))


def kinds(findings):
    return sorted(finding.outcome for finding in findings)


def overwrite(path, text):
    os.chmod(path, 0o644)
    Path(path).write_text(text)
