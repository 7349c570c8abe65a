"""What was so when the job imported snapreg. The rest of this package is loaded much later."""

import os
import random
import time

TIME = time.time_ns()

# Python's generator does not say whether it was seeded. If not, its state follows from this one.
unseeded = random.Random()


def note_unseeded() -> None:
    unseeded.setstate(random.getstate())


note_unseeded()
os.register_at_fork(after_in_child=note_unseeded)  # Python has just seeded it afresh
