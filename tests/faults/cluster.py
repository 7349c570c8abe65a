"""The processes under test: a database, servers behind proxies, and workers."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import snapreg
from snapreg._datasets import volumes
from snapreg._storage.roots import open_root
from snapreg_server.store import snapshots
from snapreg_server.store.dialects import dialect_for
from tests.faults.checker import Evidence
from tests.faults.history import Recorder
from tests.faults.proxy import Proxy
from tests.faults.worker import THE_END
from tests.support.calls import done
from tests.support.clocks import postgres_clock
from tests.support.postgres import Postgres
from tests.support.processes import ServerProcess

_PROJECT = Path(__file__).parents[2]
_ANY_PORT = "127.0.0.1:0"


class Replica(ServerProcess):
    """Clients reach it through its proxy, whose port outlasts a restart."""

    def __init__(self, database, log, clock_error, sabotage):
        super().__init__(database)
        self.proxy = Proxy()
        self._log = log
        self._module = ["tests.faults.server", clock_error, sabotage]

    def launch(self):
        options = ["--database", self.database, "--listen", _ANY_PORT, "--http", _ANY_PORT]
        self.process = _python(
            *self._module, "serve", *options, stdout=subprocess.PIPE, stderr=self._log
        )

    def ready(self):
        super().ready()
        self.proxy.upstream = int(self.address.rpartition(":")[2])

    def kill(self):
        self.proxy.upstream = None
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


class Cluster(ExitStack):
    def __init__(self, database, directory, seed, sabotage="", small_disk=None):
        super().__init__()
        self.seed = seed
        self.workers = []
        self.postgres = None
        self.backups = []
        self.directory = self.storage = directory
        self.small_disk = small_disk
        if small_disk:
            self.storage = Path(tempfile.mkdtemp(dir=small_disk))
            self.callback(shutil.rmtree, self.storage)
        self.root = self.storage / "root"
        self._kind = database
        self._clock_error = directory / "clock-error"
        self._sabotage = sabotage
        self._numbers = itertools.count()
        self._options = {}
        self._mishaps = []
        # Named like one of snapreg's, but unknown to the registry.
        self._stranger = self.root / f"data0-{'0' * 32}" / "data" / "part0"

    def start(self):
        self._processes = self.enter_context(ExitStack())
        self._log = self._processes.enter_context((self.directory / "stderr.log").open("a"))
        self._recorder = self._processes.enter_context(
            closing(Recorder(self.directory / "history.jsonl"))
        )
        self.url = f"sqlite:///{self.storage}/snapreg.db"
        self.set_clock(0)
        if self._kind == "postgres":
            self.postgres = self._processes.enter_context(Postgres(fsync=True))
            self.url = self.postgres.new_database()
            self.set_clock = postgres_clock(self.url)
        count = 2 if self.postgres else 1
        self.replicas = [
            Replica(self.url, self._log, self._clock_error, self._sabotage) for _ in range(count)
        ]
        for replica in self.replicas:
            replica.launch()
            self._processes.callback(replica.proxy.close)
            self._processes.callback(replica.kill)
        volumes.current(open_root(self.root), create=True)
        self._stranger.parent.mkdir(parents=True)
        self._stranger.touch()
        for replica in self.replicas:
            replica.ready()
        self.address = ",".join(replica.proxy.address for replica in self.replicas)
        self.registry = self._processes.enter_context(snapreg.Client(self.address, timeout=60))
        self._processes.callback(lambda: [self._reap(worker) for worker in self.workers])

    def set_clock(self, seconds):
        """Makes the database's wall clock wrong by that much."""
        (new := self._clock_error.with_suffix(".new")).write_text(str(seconds))
        new.replace(self._clock_error)

    def add_worker(self, **options):
        name = f"seed{self.seed}-worker{next(self._numbers)}"
        given = {"name": name, "address": self.address, "root": str(self.root), **options}
        worker = _python(
            "tests.faults.worker",
            json.dumps(given | {"sabotage": self._sabotage}),
            stdin=subprocess.PIPE,
            stdout=self._recorder.pipe,
            stderr=self._log,
        )
        self._options[worker] = options
        self.workers.append(worker)
        return worker

    def unary_workers(self):
        return [worker for worker in self.workers if self._options[worker].get("unary")]

    def replace_worker(self, worker):
        """Kills it, and starts another like it."""
        self.expect_running(worker)
        self._reap(worker)
        self.workers.remove(worker)
        self.add_worker(**self._options.pop(worker))

    def history_bytes(self):
        return self._recorder.path.stat().st_size

    def expect_running(self, process):
        if process.poll() is not None:
            self._mishaps.append(f"{process.args[2:]} exited by itself: {process.returncode}")

    def finish(self):
        """Lets the workers end, stops everything, and gives what there is to check."""
        deadline = time.monotonic() + 60
        while any(w.poll() is None for w in self.workers) and time.monotonic() < deadline:
            self.registry.register(done(THE_END, run_id="harness"), volume=os.urandom(8).hex())
            time.sleep(0.3)
        for worker in self.workers:
            if (status := worker.poll()) != 0:
                self._mishaps.append(f"{worker.args[2:]} {'failed' if status else 'hung'}")
            self._reap(worker)
        stored = list(self.registry.list_snapshots())
        for replica in self.replicas:
            self.expect_running(replica.process)
            replica.kill()
        # From the table, since Watch is itself on trial.
        with closing(dialect_for(self.url).connect(writer=False)) as connection:
            rows = connection.execute("SELECT body FROM events ORDER BY revision").fetchall()
        log = [event for (body,) in rows for event in snapshots.unpack(bytes(body))]
        self._processes.close()
        return Evidence(self._recorder.entries(), log, stored, self._stranger, self._mishaps)

    def _reap(self, worker):
        worker.kill()
        worker.wait()
        worker.stdin.close()


def _python(module, *arguments, **streams):
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.Popen(command, cwd=_PROJECT, text=True, **streams)
