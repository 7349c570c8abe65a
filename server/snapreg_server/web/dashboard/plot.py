"""Lays out a memory timeline. Coordinates are percentages, from the top left."""

from collections.abc import Sequence
from typing import NamedTuple

from snapreg.v1.tensorflow_pb2 import SnapShot

Point = tuple[float, float]


class Plot(NamedTuple):
    points: list[Point]
    counts: list[tuple[float, int]]  # ticks along the bottom
    sizes: list[tuple[float, int]]  # ticks up the side
    peak: SnapShot
    peak_at: Point


def plot(samples: Sequence[SnapShot]) -> Plot:
    """`samples` are in order of action count, and there is at least one."""
    first, last = samples[0].action_count, samples[-1].action_count
    peak = max(samples, key=lambda sample: sample.size)
    least = min(0, *(sample.size for sample in samples))
    step = _step(max(peak.size, 0) - least)
    bottom = least // step * step
    top = max(-(-peak.size // step) * step, bottom + step)

    def x(count: int) -> float:
        return round(100 * (count - first) / (last - first), 2) if last > first else 50

    def y(size: int) -> float:
        return round(100 * (top - size) / (top - bottom), 2)

    across = _step(last - first)
    counts = range(-(-first // across) * across, last + 1, across)
    return Plot(
        points=[(x(sample.action_count), y(sample.size)) for sample in samples],
        counts=[(x(count), count) for count in counts],
        sizes=[(y(size), size) for size in range(bottom, top + 1, step)],
        peak=peak,
        peak_at=(x(peak.action_count), y(peak.size)),
    )


def _step(span: int) -> int:
    """The least round number that covers `span` in five steps."""
    rounds = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    return int(next(step for step in rounds if 5 * step >= span))
