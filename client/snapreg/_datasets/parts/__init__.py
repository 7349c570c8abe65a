"""Datasets in parts: divided among jobs, resumed after a kill, and readable while they are built.

Each part is an ordinary snapshot with a key of its own. The whole is a snapshot that lists them,
and has them as its `inputs`. Nothing here knows what a part's files mean.

    spans = parts.cut(files)                    # ranges of indexes, decided by the files' names

    def part(index):                            # called once, when that part's turn comes
        mine = files[spans[index].start : spans[index].stop]
        return Recipe(key_of(mine), partial(write, mine), describe=describe)

    plan = parts.Plan(len(spans), part, name="tokens")
    whole = parts.get(registry, root, plan, timeout, on_unavailable)
    for directory in whole.parts:               # Directories, in order
        read(directory.local())

    stream = parts.Stream(registry, root, plan, timeout, on_unavailable)    # returns at once
    for directory in stream:                    # waits for each; ends only if the whole is sound
        read(directory.local())
    stream.whole()                              # waits for all

A part's key must cover all that decides that part, and nothing of the other parts. Its `describe`
should set `format`, `record.num_elements` and, if its files' bytes may vary, `content_digest`.
Those, its id, key, path and files are all that `whole.parts[i].snapshot` holds. Anything else
belongs in the part's files, or on the whole through `Plan.describe`.

`parts.load(registry, root, graph_hash)` finds a whole without a plan, and `parts.parts_of` opens a
`Directory` for which `parts.is_whole(directory.snapshot)` holds. `parts.check_agreement` raises
`Diverged` if another process of this run holds other data for a whole's key.
"""

from snapreg._datasets.parts.agreement import check_agreement
from snapreg._datasets.parts.assembling import get
from snapreg._datasets.parts.cutting import cut
from snapreg._datasets.parts.plans import Plan, Whole, load, parts_of
from snapreg._datasets.parts.streaming import Stream
from snapreg._datasets.wholes import is_whole

__all__ = [
    "Plan",
    "Stream",
    "Whole",
    "check_agreement",
    "cut",
    "get",
    "is_whole",
    "load",
    "parts_of",
]
