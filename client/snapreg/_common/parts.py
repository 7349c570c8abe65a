"""How the registry's entries show that a dataset is in parts."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Literal, NamedTuple

from snapreg._common import limits
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE, Build, Snapshot, UnfinishedDataset

WHOLE_FORMAT = "snapreg-parts/1"  # its `inputs` are its parts
PART_OF_LABEL = "part_of"  # on each part of a whole: the whole's name
PLAN_LABEL = "part_plan"  # on each part: "ID/COUNT", the same for all parts of one whole
PARTS_BYTES_LABEL = "parts_bytes"  # on a whole, whose own files only list its parts

_PLACE = re.compile(r"([0-9]{1,4}) ([0-9a-f]{1,64}/([0-9]{1,4}))")


class Place(NamedTuple):
    """Where a part lies in its dataset."""

    plan: str
    number: int  # from 0
    total: int


class Cell(NamedTuple):
    """Neighbouring parts, in a picture of a dataset."""

    numbers: range
    state: Literal["done", "partly done", "building", "free"]
    builds: list[Build]


def is_part(snapshot: Snapshot) -> bool:
    """Lists for people leave these out."""
    return PART_OF_LABEL in snapshot.labels


def place(labels: Mapping[str, str]) -> Place | None:
    if PLAN_LABEL not in labels or PART_OF_LABEL not in labels:
        return None
    match = _PLACE.fullmatch(f"{labels.get('part')} {labels[PLAN_LABEL]}")
    if match and int(match[1]) < int(match[3]) <= limits.INPUTS:
        return Place(match[2], int(match[1]), int(match[3]))
    return None


def picture(dataset: UnfinishedDataset, most_cells: int) -> Iterator[Cell]:
    done, count = int.from_bytes(dataset.done, "little"), dataset.part_count
    building = [(place(build.snapshot.labels), build) for build in _live_builds(dataset)]
    cells = min(count, most_cells)
    for start, stop in pairwise(count * n // cells for n in range(cells + 1)):
        numbers = range(start, stop)
        ready = (done >> start & (1 << len(numbers)) - 1).bit_count()
        if builds := [build for where, build in building if where and where.number in numbers]:
            yield Cell(numbers, "building", builds)
        elif ready:
            yield Cell(numbers, "done" if ready == len(numbers) else "partly done", [])
        else:
            yield Cell(numbers, "free", [])


def tally(dataset: UnfinishedDataset) -> str:
    """Such as "7 of 12 parts done, 2 being built, 3 free"."""
    done, building = int.from_bytes(dataset.done).bit_count(), len(_live_builds(dataset))
    free = max(0, dataset.part_count - done - building)
    return f"{done:,} of {dataset.part_count:,} parts done, {building:,} being built, {free:,} free"


def _live_builds(dataset: UnfinishedDataset) -> list[Build]:
    """A lapsed writer's part is free: the next job to ask takes it over."""
    return [build for build in dataset.builds if build.execution.state == EXECUTION_STATE_LIVE]


def size_with_parts(snapshot: Snapshot) -> int:
    """For people. Sums use `total_bytes`, since wholes may share parts."""
    text = snapshot.labels.get(PARTS_BYTES_LABEL, "") if snapshot.format == WHOLE_FORMAT else ""
    return snapshot.total_bytes + (int(text) if text.isdecimal() and len(text) < 19 else 0)
