import itertools

import pytest

import snapreg
from snapreg._common import misses
from snapreg.v1.resources_pb2 import Snapshot
from tests.support.calls import record


def snapshot(at, graph_hash="", finished=True, name="train", **fields):
    made = record(graph_hash or f"hash{at}", finalized=finished)
    return Snapshot(created_at=at, record=made, name=name, **fields)


def test_the_best_explanation_is_chosen():
    new = snapshot(9, "same")
    best_first = [
        snapshot(1, "same"),
        snapshot(2, "same", volume="elsewhere"),
        snapshot(4),
        snapshot(3),
        snapshot(5, "same", finished=False),
        snapshot(6, finished=False),
    ]
    never = [snapshot(10, "same"), new, snapshot(8, "same", labels={"part": "0"})]
    for n, best in enumerate([*best_first, None]):
        listed = sorted(never + best_first[n:], key=lambda s: -s.created_at)
        assert misses.previous(new, listed) == best


def test_an_endless_list_is_not_read_to_its_end():
    assert misses.previous(snapshot(1), itertools.repeat(snapshot(2))) is None


def test_snapshots_without_a_name_are_unrelated():
    assert misses.previous(snapshot(2, name=""), [snapshot(1, name="")]) is None


@pytest.mark.parametrize(
    ("changed", "sentence"),
    [
        (["parameters"], "The parameters changed."),
        (["input_files", "graph"], "The graph and the input files changed."),
        (["seed", "version", "element_spec"], 'The element spec, the version and "seed" changed.'),
        ([], "The graph hash changed, and no recorded ingredient says why."),
    ],
)
def test_changed_ingredients_are_named(changed, sentence):
    old = {"graph": "1", "input_files": "1"}
    new = old | dict.fromkeys(changed, "2")
    assert misses.explain(snapshot(2, ingredients=new), snapshot(1, ingredients=old)) == sentence


def test_a_snapshot_without_ingredients_blames_none():
    assert misses.differences(snapshot(2, ingredients={"graph": "1"}), snapshot(1)) == []


def test_a_miss_with_the_same_hash():
    new = snapshot(2, "h")
    assert "on another volume" in misses.explain(new, snapshot(1, "h", volume="v"))
    assert "was deleted" in misses.explain(new, snapshot(1, "h", state=snapreg.DELETED))
    assert "same key" in misses.explain(new, snapshot(1, "h", state=snapreg.FINALIZED))
