"""Why a job built a snapshot instead of reusing an earlier one of the same name."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import islice

from snapreg._common import display
from snapreg.v1 import resources_pb2 as pb

PART_LABEL = "part"  # the parts of one dataset share a name, and this label holds their index
LOOK_BACK = 100

_WORDS = {
    "graph": "the graph",
    "element_spec": "the element spec",
    "shuffle_seed": "a shuffle's seed",
    "version": "the version",
    "input_files": "the input files",
    "parameters": "the parameters",
    "called": "the function to call",
    "inputs": "the inputs",
    "parts": "the parts",
    "reads": "the files that the build read",
    "Python": "the release of Python",
}
# The other ingredients of a key are named by a kind, a space, and what is of that kind.
_KINDS = {
    **{kind: kind for kind in ("function", "class", "module", "import", "code", "file")},
    **{kind: kind for kind in ("argument", "default", "global", "variable", "attribute")},
    **{kind: f"{kind} of" for kind in ("listing", "size", "seed", "subclasses")},
    "environment": "environment variable",
    "library": "version of the library",
    "pattern": "matches of",
    "path": "presence of",
    "link": "target of",
    "commits": "commits to",
    "object": "object",
    "objects": "matches of",
}
_READ_KINDS = (
    *("file", "listing", "pattern", "path", "size", "link", "environment", "code"),
    *("commits", "object", "objects"),
)
_SUMS = ("input_files", "reads", "parts")  # each is a digest of many others
_NO_FILES = hashlib.sha256(b"[]").hexdigest()  # the "input_files" of a key that has none
_MOST_WORDS = 6
_FATES = {
    pb.SNAPSHOT_STATE_WRITING: "has not finished",
    pb.SNAPSHOT_STATE_ABANDONED: "was abandoned",
    pb.SNAPSHOT_STATE_INVALID: "was invalidated",
    pb.SNAPSHOT_STATE_DELETED: "was deleted",
}


def part_labels(snapshot: pb.Snapshot) -> dict[str, str]:
    """The label filter that narrows a list of its name to the same part."""
    return {PART_LABEL: snapshot.labels[PART_LABEL]} if PART_LABEL in snapshot.labels else {}


def previous(snapshot: pb.Snapshot, of_its_name: Iterable[pb.Snapshot]) -> pb.Snapshot | None:
    """The earlier snapshot that best explains a miss, among the first 100 given, newest first.

    One that finished beats one that did not, since only that could have been reused. Next comes
    one with the same key, then one with the same graph hash, and then the closest.
    """
    if not snapshot.name:
        return None
    comparable = [
        other
        for other in islice(of_its_name, LOOK_BACK)
        if other.created_at < snapshot.created_at and part_labels(other) == part_labels(snapshot)
    ]
    mine = dict(snapshot.ingredients)
    differ = {other.created_at: _unequal(mine, dict(other.ingredients)) for other in comparable}

    @cache
    def first_seen(name: str) -> float:
        """When this ingredient first had the value that it has now."""
        return min((at for at, names in differ.items() if name not in names), default=math.inf)

    def rank(other: pb.Snapshot) -> tuple[float, ...]:
        same_hash = other.record.graph_hash == snapshot.record.graph_hash
        same_key = same_hash and other.volume == snapshot.volume
        # After an edit in a sweep, a job differs from its own last run by the edit, and from
        # another job's new run by a parameter. Blame the one whose present value is the newer.
        names = differ[other.created_at]
        news = min(map(first_seen, names), default=0) if other.ingredients else 0
        return other.record.finalized, same_key, same_hash, news, -len(names), other.created_at

    return max(comparable, key=rank, default=None)


def _unequal(new: Mapping[str, str], old: Mapping[str, str]) -> set[str]:
    return {name for name, _ in new.items() ^ old.items()}


def differences(snapshot: pb.Snapshot, earlier: pb.Snapshot) -> list[str]:
    """The names of the ingredients that differ; none if either snapshot recorded none."""
    new, old = dict(snapshot.ingredients), dict(earlier.ingredients)
    names = _unequal(new, old) if new and old else set()
    return [*(name for name in _WORDS if name in names), *sorted(names - _WORDS.keys())]


def _causes(snapshot: pb.Snapshot, earlier: pb.Snapshot) -> list[str]:
    """The differences, less those that only follow from others."""
    names = differences(snapshot, earlier)
    both = snapshot.ingredients.keys() & earlier.ingredients.keys()
    files = [name for name in names if _kind(name) == "file"]
    if len(files) > _MOST_WORDS and not (_names_files(snapshot) and _names_files(earlier)):
        names = [name for name in names if name not in files]  # one has too many to name them
    if any(_kind(name) in _READ_KINDS for name in names):
        names = [name for name in names if name not in ("input_files", "reads")]
    # Edited code and values lead to other code, values and files, which therefore come and go.
    if any(name in both and name not in _SUMS and _kind(name) not in _READ_KINDS for name in names):
        names = [name for name in names if name in both or name == "version"]
    return [name for name in names if name != "parts"] or names


def _names_files(snapshot: pb.Snapshot) -> bool:
    return any(_kind(name) == "file" for name in snapshot.ingredients)


def _kind(ingredient: str) -> str:
    return ingredient.partition(" ")[0]


def differing(new: Mapping[str, str], old: Mapping[str, str]) -> str:
    """The ingredients that differ between two keys, for an error."""
    return ", ".join(map(_words, sorted(_unequal(new, old))[:_MOST_WORDS]))


def explain(snapshot: pb.Snapshot, earlier: pb.Snapshot) -> str:
    """One sentence. It may hold users' text, so print it through `display.printable`."""
    if snapshot.record.graph_hash == earlier.record.graph_hash:
        if snapshot.volume != earlier.volume:
            return "Nothing changed, but the earlier snapshot is on another volume."
        if earlier.state == pb.SNAPSHOT_STATE_INVALID and earlier.recoverable:
            return (
                f"Nothing changed, but the earlier snapshot was found damaged{_because(earlier)}."
            )
        if fate := _FATES.get(earlier.state):
            return f"Nothing changed, but the earlier snapshot {fate}{_because(earlier)}."
        return "Nothing changed: both snapshots have the same key."
    names = _causes(snapshot, earlier)
    if not names:
        return "The graph hash changed, and no recorded ingredient says why."
    added, removed = _files_only_in(snapshot, earlier), _files_only_in(earlier, snapshot)
    clauses = []
    for verbs, chosen in [
        (
            ("changed", "changed"),
            [name for name in names if name not in added and name not in removed],
        ),
        (("was added", "were added"), [name for name in names if name in added]),
        (("was removed", "were removed"), [name for name in names if name in removed]),
    ]:
        if chosen:
            clauses.append(f"{_listed(chosen)} {verbs[len(chosen) > 1]}")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _files_only_in(snapshot: pb.Snapshot, other: pb.Snapshot) -> set[str]:
    """Empty unless both name all their input files. Of a build's reads, only some are named."""
    mine, theirs = snapshot.ingredients, other.ingredients
    is_comparable = _names_files(other) or theirs.get("input_files") == _NO_FILES
    if not is_comparable or "reads" in mine or "reads" in theirs:
        return set()
    return {name for name in mine.keys() - theirs.keys() if _kind(name) == "file"}


def _listed(names: list[str]) -> str:
    words = [_words(name) for name in names]
    if len(words) > _MOST_WORDS:
        words[_MOST_WORDS - 1 :] = [f"{len(words) - _MOST_WORDS + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _because(snapshot: pb.Snapshot) -> str:
    """Nothing if the reason is the registry's default, which only repeats the state."""
    reason = display.lines(snapshot.reason)[0].rstrip(".")
    return "" if reason in ("", "aborted", "invalidated", "deleted") else f": {reason:.200}"


def _words(ingredient: str) -> str:
    kind, _, name = ingredient.partition(" ")
    if kind in _KINDS and name:
        return f'the {_KINDS[kind]} "{name}"'
    return _WORDS.get(ingredient, f'"{ingredient}"')
