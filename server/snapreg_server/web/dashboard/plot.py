"""Lays out a memory timeline. Coordinates are percentages, from the top left."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from snapreg.v1.resources_pb2 import Timeline
from snapreg.v1.tensorflow_pb2 import SnapShot

Point = tuple[float, float]

_LONGEST_LABEL = 5


class Plot(NamedTuple):
    lines: list[tuple[str, list[Point]]]  # each with its process's name
    counts: list[tuple[float, str]]  # ticks along the bottom
    sizes: list[tuple[float, int]]  # ticks up the side
    peak: SnapShot
    peak_at: Point


def plot(samples: Sequence[SnapShot], processes: Sequence[Timeline]) -> Plot:
    """`samples` are the whole run's, in order of action count, and there is at least one."""
    first, last = samples[0].action_count, samples[-1].action_count
    peak = max(samples, key=lambda sample: sample.size)
    lines = [(each.process, each.samples) for each in processes if each.samples]
    drawn: Sequence[tuple[str, Sequence[SnapShot]]] = lines or [("", samples)]
    least = min(0, *(sample.size for _, line in drawn for sample in line), peak.size)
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
        lines=[(name, [(x(s.action_count), y(s.size)) for s in line]) for name, line in drawn],
        counts=list(zip(map(x, counts), _labels(counts), strict=True)),
        sizes=[(y(size), size) for size in range(bottom, top + 1, step)],
        peak=peak,
        peak_at=(x(peak.action_count), y(peak.size)),
    )


def _labels(counts: range) -> list[str]:
    """Short enough for a phone: "1.5M", or where that cannot tell them apart, "+200"."""
    short = [_compact(count) for count in counts]
    if all(len(label) <= _LONGEST_LABEL for label in short):
        return short
    offsets = [f"+{_compact(count - counts[0])}" for count in counts[2:]]
    return [f"{counts[0]:,}", "", *offsets][: len(counts)]  # the first takes the room of two


def _compact(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 6)
    return f"{Decimal(count).scaleb(-3 * power).normalize():f}{' kMGTPE'[power]}".strip()


def _step(span: int) -> int:
    """The least round number that covers `span` in five steps."""
    rounds = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    return int(next(step for step in rounds if 5 * step >= span))
