"""A permutation that is computed for each position, and so needs no list of all rows."""

import hashlib
from collections.abc import Callable

import numpy as np

_SORTED = 4096  # so few are better shuffled by sorting random numbers
_ROUNDS = 3


def permutation(count: int, seed: int, epoch: int) -> Callable[[np.ndarray], np.ndarray]:
    """From positions to rows. It never changes between releases, or a resumed epoch would."""

    def random(length: int, purpose: object) -> np.ndarray:
        digest = hashlib.shake_128(f"{seed} {epoch} {purpose}".encode()).digest(8 * length)
        return np.asarray(np.frombuffer(digest, "<u8") >> np.uint64(1), np.int64)

    if count <= _SORTED:
        return np.argsort(random(count, "order"), kind="stable").take
    # A Feistel network on a grid: each step moves every row or column by a random amount.
    bits = count.bit_length() // 2
    width, height = 1 << bits, -(-count >> bits)
    rounds = [
        (random(height, 2 * n) % width, random(width, 2 * n + 1) % height) for n in range(_ROUNDS)
    ]

    def shuffle(positions: np.ndarray) -> np.ndarray:
        x, y = positions & (width - 1), positions >> bits
        for across, down in rounds:
            x ^= across.take(y)
            y += down.take(x)
            y -= height * (y >= height)
        rows: np.ndarray = y << bits | x
        # The grid has a few cells too many. Going on from those keeps it a permutation.
        if (beyond := np.flatnonzero(rows >= count)).size:
            rows[beyond] = shuffle(rows[beyond])
        return rows

    return shuffle
