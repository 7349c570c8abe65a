"""Optuna's gRPC storage proxy and MLflow's server, on SQLite, doing the nearest that they have."""

import os
import random
import sys
from contextlib import contextmanager

from benchmarks.systems import common
from tests.support.processes import free_port

_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@contextmanager
def start_optuna(directory):
    port = free_port()
    code = (
        "from optuna.storages import RDBStorage, run_grpc_proxy_server as serve;"
        f"serve(RDBStorage('sqlite:///optuna.db'), host='127.0.0.1', port={port})"
    )
    with common.serving([sys.executable, "-c", code], port, directory) as process:
        yield Optuna(process.pid, port)


class Optuna:
    """A trial stands for a snapshot. It holds 500."""

    def __init__(self, pid, port):
        import optuna

        self.pids = [pid]
        self._complete = optuna.trial.TrialState.COMPLETE
        self._storage = optuna.storages.GrpcStorageProxy(host="127.0.0.1", port=port)
        self._study = self._storage.create_new_study([optuna.study.StudyDirection.MINIMIZE])
        self._trials = [self.write() for _ in range(500)]

    def lookup(self):
        assert self._storage.get_trial(random.choice(self._trials)).values

    def write(self):
        trial = self._storage.create_new_trial(self._study)
        assert self._storage.set_trial_state_values(trial, self._complete, [1.0])
        return trial


@contextmanager
def start_mlflow(directory):
    os.environ.update(_QUIET)
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--backend-store-uri=sqlite:///mlflow.db", "--workers=1"]
    with common.serving(command, port, directory) as process:
        yield Mlflow(process.pid, port)


class Mlflow:
    """A run stands for a snapshot, and is looked up by id, its fastest way. It holds 2,000."""

    def __init__(self, pid, port):
        import mlflow

        self.pids = [pid]
        self._client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
        self._experiments = [self._client.create_experiment(f"run{n}") for n in range(20)]
        self._runs = [self.write(e) for e in self._experiments for _ in range(common.RUN_SIZE)]

    def lookup(self):
        assert self._client.get_run(random.choice(self._runs)).data.tags

    def write(self, experiment="0"):
        run = self._client.create_run(experiment, tags={"hash": common.new_hash()}).info.run_id
        self._client.update_run(run, status="FINISHED")
        return run

    def list_run(self):
        assert len(self._client.search_runs([random.choice(self._experiments)])) == common.RUN_SIZE
