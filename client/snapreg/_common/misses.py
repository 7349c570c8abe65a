"""Why a job built a snapshot instead of reusing an earlier one of the same name."""

from collections.abc import Iterable, Mapping
from itertools import islice

from snapreg.v1 import resources_pb2 as pb

PART_LABEL = "part"  # the parts of one dataset share a name, and this label holds their index
LOOK_BACK = 100

_WORDS = {
    "graph": "the graph",
    "element_spec": "the element spec",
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
_KINDS = (
    *("function", "class", "module", "library", "argument", "default", "global", "variable"),
    *("attribute", "import", "environment", "file", "listing", "pattern", "seed"),
    *("path", "size", "code", "subclasses"),
)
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
    one with the same key, then one with the same graph hash, and then the newest.
    """
    if not snapshot.name:
        return None
    comparable = (
        other
        for other in islice(of_its_name, LOOK_BACK)
        if other.created_at < snapshot.created_at and part_labels(other) == part_labels(snapshot)
    )

    def rank(other: pb.Snapshot) -> tuple[int, ...]:
        same_hash = other.record.graph_hash == snapshot.record.graph_hash
        same_key = same_hash and other.volume == snapshot.volume
        return other.record.finalized, same_key, same_hash, other.created_at

    return max(comparable, key=rank, default=None)


def differences(snapshot: pb.Snapshot, earlier: pb.Snapshot) -> list[str]:
    """The names of the ingredients that differ; none if either snapshot recorded none."""
    new, old = snapshot.ingredients, earlier.ingredients
    if not new or not old:
        return []
    names = [*_WORDS, *sorted({*new, *old} - _WORDS.keys())]
    return [name for name in names if new.get(name) != old.get(name)]


def differing(new: Mapping[str, str], old: Mapping[str, str]) -> str:
    """The ingredients that differ between two keys, for an error."""
    names = sorted(name for name in {*new, *old} if new.get(name) != old.get(name))
    return ", ".join(map(_words, names[:_MOST_WORDS]))


def explain(snapshot: pb.Snapshot, earlier: pb.Snapshot) -> str:
    """One sentence. It may hold users' text, so print it through `display.printable`."""
    if snapshot.record.graph_hash == earlier.record.graph_hash:
        if snapshot.volume != earlier.volume:
            return "Nothing changed, but the earlier snapshot is on another volume."
        if fate := _FATES.get(earlier.state):
            return f"Nothing changed, but the earlier snapshot {fate}."
        return "Nothing changed: both snapshots have the same key."
    names = differences(snapshot, earlier)
    if any(name.startswith(("file ", "listing ", "pattern ")) for name in names):
        names = [name for name in names if name not in ("input_files", "reads")]
    if len(names) > 1:  # whatever else changed has changed the parts
        names = [name for name in names if name != "parts"]
    words = [_words(name) for name in names]
    if len(words) > _MOST_WORDS:
        words[_MOST_WORDS - 1 :] = [f"{len(words) - _MOST_WORDS + 1} more"]
    if not words:
        return "The graph hash changed, and no recorded ingredient says why."
    listed = " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
    return f"{listed[0].upper()}{listed[1:]} changed."


def _words(ingredient: str) -> str:
    kind, _, name = ingredient.partition(" ")
    if kind in _KINDS and name:
        return f'the {kind.replace("environment", "environment variable")} "{name}"'
    return _WORDS.get(ingredient, f'"{ingredient}"')
