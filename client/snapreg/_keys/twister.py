"""Tells from its state whether Python's generator was given a seed, which it does not record.

Left alone, Python seeds the Mersenne Twister with 624 random words. A shorter seed is repeated to
fill them. Both the draws and the seeding can be run backwards, to see whether words repeat.
"""

import functools
from collections.abc import Sequence

WORDS = 624
MOST_ROUNDS = 300  # of 624 numbers each
_TOP, _ALL = 2**31, 2**32 - 1
_SAMPLE = range(4, 100)  # enough words to go round a seed of any usual length


@functools.lru_cache(maxsize=1)
def was_seeded(state: tuple[int, ...]) -> bool:
    """`state` is the second item of `random.getstate()`."""
    words = list(state[:WORDS])
    if words[0] == _TOP:  # as seeding leaves it, before any draw
        return _repeats_a_seed(words)
    for _ in range(MOST_ROUNDS):
        _undo_round(words)
        if _repeats_a_seed(words):
            return True
    return False


def _undo_round(words: list[int]) -> None:
    """Turns the words into those of 624 draws earlier."""

    def joined(index: int) -> int:
        """The top bit of the earlier word at this index, and the other bits of the next."""
        shifted = words[index] ^ words[(index + 397) % WORDS]
        return ((shifted ^ 0x9908B0DF) << 1 | 1) if shifted & _TOP else shifted << 1

    for index in reversed(range(WORDS)):
        words[index] = joined(index) & _TOP | joined(index - 1) & (_TOP - 1)


def _repeats_a_seed(words: Sequence[int]) -> bool:
    def spread(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & _ALL

    def before_second_pass(index: int) -> int:
        return (words[index] + index & _ALL) ^ spread(words[index - 1], 1566083941)

    start = [19650218]
    for index in range(1, _SAMPLE.stop):
        start.append(spread(start[-1], 1812433253) + index & _ALL)
    seed = {
        before_second_pass(i) - (start[i] ^ spread(before_second_pass(i - 1), 1664525)) & _ALL
        for i in _SAMPLE
    }
    return len(seed) < len(_SAMPLE) - 8
