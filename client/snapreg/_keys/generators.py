"""The global random generators, which a job may seed far from the code that draws from them.

One that was seeded counts by its state. One that was not counts for nothing, or no two jobs would
share a key: the snapshot then freezes one draw.
"""

import os
import random
import re
import sys
from collections.abc import Collection
from typing import Any

# Python's generator does not say whether it was seeded, only whether it has moved since this.
_unseeded = [random.getstate()]
os.register_at_fork(after_in_child=lambda: _unseeded.append(random.getstate()))


def _python() -> object:
    state = random.getstate()
    return None if state in _unseeded else state


def _numpy() -> object:
    module: Any = sys.modules.get("numpy.random")
    if module and module.mtrand._rand._bit_generator._seed_seq is None:  # as `seed(n)` leaves it
        return module.get_state()
    return None


def _torch() -> object:
    torch = sys.modules.get("torch")
    return torch.get_rng_state() if torch and torch.initial_seed() < 2**32 else None


# For each generator: the functions that draw from it, those that seed it, and its state.
_GENERATORS = {
    "random": (r"random\.[a-z]\w*", r"random\.seed", _python),
    "numpy.random": (
        r"numpy\.random\.(mtrand\.)?(?!default_rng)[a-z]\w*",
        r"numpy\..*\.seed",
        _numpy,
    ),
    "torch.random": (
        r"torch\.(rand\w*|bernoulli|multinomial|normal|poisson)|torchvision\..*Random.*",
        r"torch\.(random\.)?manual_seed",
        _torch,
    ),
}


def seeded_states(used: Collection[str]) -> dict[str, object]:
    """The states that decide the draws of code that uses these names of libraries."""

    def uses(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in used)

    drawn = {
        name: state()
        for name, (draws, seeds, state) in _GENERATORS.items()
        if uses(draws) and not uses(seeds)
    }
    return {name: state for name, state in drawn.items() if state is not None}
