"""What was so when the job imported snapreg. The rest of this package is loaded much later."""

import os
import random
import time

TIME = time.time_ns()

# Python's generator does not say whether it was seeded. If not, its state follows from this one.
unseeded = random.Random()
first_state: tuple[int, ...]  # the job may have seeded it even earlier


def note_unseeded() -> None:
    unseeded.setstate(random.getstate())


def _note_first() -> None:
    global first_state
    first_state = random.getstate()[1]
    note_unseeded()


_note_first()
os.register_at_fork(after_in_child=_note_first)  # Python has just seeded it afresh
