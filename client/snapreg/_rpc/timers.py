"""One thread that keeps time for the whole process, however many clients it has.

Each callback gets a short-lived thread, so a server that hangs delays no other client's heartbeat.
"""

import heapq
import os
import threading
import time
from collections.abc import Callable


class Timer:
    def __init__(self, due: float, callback: Callable[[], object]) -> None:
        self.due = due
        self.callback: Callable[[], object] | None = callback

    def __lt__(self, other: Timer) -> bool:
        return self.due < other.due

    def cancel(self) -> None:
        self.callback = None


class _Scheduler:
    def __init__(self) -> None:
        self._timers: list[Timer] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, timer: Timer) -> None:
        with self._changed:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="snapreg-timers", daemon=True
                )
                self._thread.start()
            heapq.heappush(self._timers, timer)
            self._changed.notify()

    def _run(self) -> None:
        while True:
            if callback := self._next().callback:
                try:
                    threading.Thread(target=callback, name="snapreg-timer", daemon=True).start()
                except RuntimeError:  # no thread is to be had, and a lease must still be renewed
                    callback()
            del callback  # or it would keep a closed client alive

    def _next(self) -> Timer:
        with self._changed:
            while True:
                left = self._timers[0].due - time.monotonic() if self._timers else 3600
                if left <= 0:
                    return heapq.heappop(self._timers)
                self._changed.wait(min(left, 3600))


_scheduler = _Scheduler()


def call_later(seconds: float, callback: Callable[[], object]) -> Timer:
    timer = Timer(time.monotonic() + seconds, callback)
    _scheduler.add(timer)
    return timer


def _forget_the_parents_timers() -> None:
    global _scheduler
    _scheduler = _Scheduler()


os.register_at_fork(after_in_child=_forget_the_parents_timers)
