"""Tells other registries that a job is using a root, since they cannot see its pins.

Each execution keeps one small file in the marker. A collection that finds one which its own
registry does not know deletes nothing. Like a pin, the file counts until a day of silence.
"""

import json
import math
import os
import socket
import threading
import time
import weakref
from contextlib import suppress

from snapreg._rpc import timers
from snapreg._rpc.client import RegistryClient
from snapreg._rpc.execution import Execution
from snapreg._storage.base import Root
from snapreg._storage.roots import MARKER
from snapreg.errors import NotFound
from snapreg.v1.resources_pb2 import EXECUTION_STATE_ENDED, EXECUTION_STATE_LIVE

_JOBS = f"{MARKER}/jobs"
_DAY = 86_400
_RENEW_SECONDS = 3600
_POLL_SECONDS = 10  # a restore gives the execution a new id

_announced: weakref.WeakKeyDictionary[Execution, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


def announce(registry: RegistryClient, root: Root, volume: str) -> bool:
    """Leaves the note, until the running execution ends. False if it was there already."""
    execution = registry._session.execution
    roots = _announced.setdefault(execution, set())
    if (root.uri, volume) in roots:
        return False
    roots.add((root.uri, volume))
    job = {
        "registry": registry.address,
        "run_id": registry.run_id,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "machine": _machine(),
    }
    _Note(execution, root, json.dumps(job).encode())
    return True


def _machine() -> str:
    """Equal only for processes that see each other in /proc. Empty where that cannot be told."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    except OSError:
        return ""


class _Note:
    def __init__(self, execution: Execution, root: Root, text: bytes) -> None:
        self._execution = execution
        self._root = root
        self._text = text
        self._lock = threading.Lock()
        self._id, self._written_at = "", 0
        with suppress(OSError):
            root.make_directory(_JOBS)
        self._renew()
        execution.on_end.append(self._remove)

    def _renew(self) -> None:
        now, execution = int(time.time()), self._execution
        with self._lock:
            if execution.ended:
                return
            timers.call_later(_POLL_SECONDS, self._renew)
            if execution.id not in ("", self._id) or now - self._written_at > _RENEW_SECONDS:
                old = self._id and self._path
                self._id, self._written_at = execution.id, now
                with suppress(OSError):  # a job that may only read goes on without it
                    self._root.create(self._path, self._text, durable=False)
                    if old:
                        self._root.unlink(old)

    def _remove(self) -> None:
        with self._lock, suppress(OSError):
            self._root.unlink(self._path)

    @property
    def _path(self) -> str:
        return f"{_JOBS}/{self._id}-{self._written_at}"


class OtherRegistries:
    """Looks for their jobs, for one collection. Threads may share it."""

    def __init__(self, registry: RegistryClient, root: Root) -> None:
        self._registry = registry
        self._root = root
        self._harmless: set[str] = set()
        self._stale: set[str] = set()
        # The oldest last heartbeat among this registry's own live jobs here, once `user` has run.
        self.heard_from_all_at = math.inf

    def user(self) -> str | None:
        """Describes a job of another registry that is using the root now, if there is one."""
        for name in self._root.children(_JOBS).keys() - self._harmless:
            if found := self._describe(name):
                return found
            self._harmless.add(name)
        return None

    def tidy(self) -> None:
        """Removes the notes of jobs that ended without doing so."""
        self.user()
        for name in self._stale:
            self._root.unlink(f"{_JOBS}/{name}")

    def _describe(self, name: str) -> str | None:
        execution_id, _, written_at = name.rpartition("-")
        if not written_at.isdecimal():
            return None
        if time.time() - int(written_at) > _DAY + _RENEW_SECONDS:
            self._stale.add(name)
            return None
        path = f"{_JOBS}/{name}"
        try:
            job = json.loads(self._root.read(path))
        except FileNotFoundError:
            return None
        except ValueError:  # it is being written
            return f"a job is starting to use this root, as {path} says"
        with suppress(NotFound):
            for execution in self._registry.get_run(job["run_id"]).executions:
                if execution.id == execution_id:
                    if execution.state == EXECUTION_STATE_ENDED:
                        self._stale.add(name)
                    elif execution.state == EXECUTION_STATE_LIVE:
                        self.heard_from_all_at = min(self.heard_from_all_at, execution.renewed_at)
                    return None
        if (
            job["machine"]
            and job["machine"] == _machine()
            and not os.path.exists(f"/proc/{job['pid']}")
        ):
            self._stale.add(name)
            return None
        return (
            f"run {job['run_id']!r} (pid {job['pid']} on {job['host']!r}) is using this root "
            f"through another registry, at {job['registry']}. If that job has gone, remove {path}"
        )
