"""A client process: it runs one job after another and a watch, until the watch sees `THE_END`."""

import asyncio
import errno
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from unittest import mock

import snapreg
import snapreg.aio
from snapreg._rpc import exchange
from tests.faults.history import Seen, note, operation
from tests.faults.sabotage import BREAKS
from tests.faults.workload import Job, answer

THE_END = "the-end"


@dataclass
class Worker:
    name: str
    address: str
    root: str
    blocking: bool
    unary: bool = False  # as in other languages, with no stream
    lease: float = 1
    rest: float = 0  # mean seconds between steps
    steps: int = 40  # the most that one lane of a job takes
    sabotage: str = ""

    def run(self):
        if self.sabotage:
            BREAKS[self.sabotage][0]()
        if self.unary:
            exchange.REQUEST_BYTES = -1
        self._ended = threading.Event()
        self._stall_in = None
        threading.excepthook = lambda failure: _die(failure.exc_value)
        threading.Thread(target=self._obey, daemon=True).start()
        threading.Thread(target=asyncio.run, args=[self._watch()], daemon=True).start()
        asyncio.run(self._work())

    def _client(self, run_id):
        kind = snapreg.Client if self.blocking else snapreg.aio.Client
        return kind(self.address, run_id=run_id, lease_ttl=self.lease, timeout=4)

    def _obey(self):
        while order := os.read(0, 100):
            if order == b"listings":
                _spoil_listings(1)
            else:
                self._stall_in = order.decode()
        os._exit(1)  # the harness has gone

    def _while_writing(self, place):
        if self._stall_in == place:
            self._stall_in = None
            os.kill(os.getpid(), signal.SIGSTOP)

    async def _work(self):
        for number in itertools.takewhile(lambda _: not self._ended.is_set(), itertools.count()):
            run_id = f"{self.name}/{number}"
            chance = random.Random(run_id)
            job = Job(self._client(run_id), self.root, chance, self._while_writing)
            steps = chance.randint(self.steps // 4, self.steps)
            lanes = [self._lane(job, steps, chance) for _ in range(2)]
            if self.blocking:
                lanes = [asyncio.to_thread(asyncio.run, lane) for lane in lanes]
            await asyncio.gather(*lanes)
            await job.close()

    async def _lane(self, job, steps, chance):
        for _ in range(steps):
            if self._ended.is_set():
                return
            await job.step()
            await asyncio.sleep(chance.uniform(0, 2 * self.rest))

    async def _watch(self):
        """One unbroken sequence, though the watch is closed and resumed every so often."""
        chance = random.Random(self.name)
        state = chance.choice([None, None, "FINALIZED"])
        registry, cursor = self._client(self.name), None
        while not self._ended.is_set():
            watch = None
            with operation("watch", self.name, state=state) as entry:
                watch = await answer(registry.watch(cursor=cursor, state=state))
                entry["after"] = (cursor or watch.cursor).revision
            if watch is None:
                continue
            for _ in range(chance.randrange(1, 300)):
                snapshot = next(watch) if self.blocking else await anext(watch)
                note("event", job=self.name, saw=[Seen.of(snapshot)])
                if snapshot.record.graph_hash == THE_END:
                    self._ended.set()
                    break
            cursor = watch.cursor
            watch.close()
            await asyncio.sleep(chance.random() / 10)


def _spoil_listings(seconds):
    """As a network file system in trouble does."""
    scandir, end = os.scandir, time.monotonic() + seconds

    def failing(path):
        if time.monotonic() < end and random.random() < 0.3:  # a forked child keeps this function
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return scandir(path)

    with mock.patch.object(os, "scandir", failing):
        time.sleep(seconds)


def _die(error):
    traceback.print_exception(error)
    os._exit(1)


if __name__ == "__main__":
    Worker(**json.loads(sys.argv[1])).run()
