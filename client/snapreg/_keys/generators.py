"""The global random generators, which a job may seed far from the code that draws from them.

One that was seeded counts by its state. One that was not counts for nothing, or no two jobs would
share a key: the snapshot then freezes one draw.
"""

import copy
import random
import re
import sys
from collections.abc import Collection
from typing import Any

from snapreg._keys import at_import, twister
from snapreg.errors import Unhashable

_SEEDED_EARLY = object()


def _python() -> object:
    state, follower = random.getstate(), copy.copy(at_import.unseeded)
    for _ in range(twister.MOST_ROUNDS):  # one that has gone further is taken for seeded
        if follower.getstate()[1][0:8] == state[1][0:8]:
            at_import.note_unseeded()
            return _SEEDED_EARLY if twister.was_seeded(at_import.first_state) else None
        follower.getrandbits(32 * twister.WORDS)
    return state


def _numpy() -> object:
    module: Any = sys.modules.get("numpy.random")
    if module and module.mtrand._rand._bit_generator._seed_seq is None:  # as `seed(n)` leaves it
        return module.get_state()
    return None


def _torch() -> object:
    torch = sys.modules.get("torch")
    return torch.get_rng_state() if torch and torch.initial_seed() < 2**32 else None


_UNLESS_GIVEN_A_SEED = r"pandas\.sample|sklearn\..*\.(train_test_split|shuffle|resample)"
# For each generator: the functions that draw from it, those that seed it, and its state.
_GENERATORS = {
    "random": (r"random\.[a-z]\w*", r"random\.seed", _python),
    "numpy.random": (
        r"numpy\.random\.(mtrand\.)?(?!default_rng)[a-z]\w*"
        f"|{_UNLESS_GIVEN_A_SEED}",
        r"numpy\..*\.seed",
        _numpy,
    ),
    "torch.random": (
        r"torch\.(rand\w*|bernoulli|multinomial|normal|poisson|.*\.random_split)"
        r"|torchvision\..*Random.*",
        r"torch\.(random\.)?manual_seed",
        _torch,
    ),
}


def seeded_states(used: Collection[str], passes_seed: bool, vouched: bool) -> dict[str, object]:
    """The states that decide the draws of code that uses these names of libraries.

    `passes_seed` if it has a `random_state=` argument.
    """
    used = [name for name in used if not (passes_seed and re.fullmatch(_UNLESS_GIVEN_A_SEED, name))]

    def uses(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in used)

    drawn = {
        name: state()
        for name, (draws, seeds, state) in _GENERATORS.items()
        if uses(draws) and not uses(seeds)
    }
    if drawn.get("random") is _SEEDED_EARLY:
        if not vouched:
            raise Unhashable(
                "Cannot make a key: the code draws from `random`, which was seeded before snapreg "
                "was imported. Import snapreg first, or call random.seed inside the function."
            )
        del drawn["random"]
    return {name: state for name, state in drawn.items() if state is not None}
