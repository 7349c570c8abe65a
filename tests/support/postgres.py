"""A PostgreSQL server of the tests' own, on loopback."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import free_port


def find_binaries():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = debian[-1] if debian else shutil.which("initdb")
    return found and Path(found).parent


class Postgres:
    def __init__(self, *, fsync=False):
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="snapreg-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self._names = (f"test{n}" for n in itertools.count())
        self._options = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' "
            f"-c fsync={fsync} -c max_connections=200"
        )

    def __enter__(self):
        if self._user:
            shutil.chown(self.directory, self._user)
        self._run(
            "initdb", "--no-sync", "-A", "trust", "-U", "snapreg", "-E", "UTF8", "--no-locale"
        )
        self.start()
        return self

    def __exit__(self, *error):
        self.stop("immediate")
        shutil.rmtree(self.directory)

    def start(self):
        self._run("pg_ctl", "start", "-w", "-l", self.directory / "log", "-o", self._options)

    def stop(self, mode="fast"):
        """Mode "immediate" is a crash."""
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def url(self, name):
        return f"postgresql://snapreg@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = next(self._names)
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, sql):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(sql)

    def _run(self, program, *arguments):
        command = [find_binaries() / program, "-D", self.directory / "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL
        )
