import itertools

import pytest

import snapreg
from snapreg._common import misses
from snapreg._keys.digests import digest_json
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


def reason(*history):
    """For the last of these sets of ingredients, given the others."""
    *earlier, new = (snapshot(at, ingredients=each) for at, each in enumerate(history, 1))
    return misses.explain(new, misses.previous(new, reversed(earlier)))


def test_a_sweep_blames_each_edit_and_then_a_new_parameter():
    history = [{"argument n": str(n), "file a": "1", "function f": "1"} for n in range(10)]
    for edit, sentence in [
        ({"file a": "2"}, 'The file "a" changed.'),
        ({"file a": "3", "function f": "2"}, 'The file "a" and the function "f" changed.'),
    ]:
        for n in (3, 9, 0, 5, 1, 2, 8, 7, 6, 4):
            history.append(history[n] | edit)
            assert reason(*history) == sentence
    assert reason(*history, history[-1] | {"argument n": "10"}) == 'The argument "n" changed.'


def test_what_only_follows_from_an_edit_is_not_blamed():
    old = {"argument path": "1", "file a": "1", "input_files": "1", "function f": "1"}
    new = {"argument path": "2", "file b": "1", "input_files": "2", "function f": "1"}
    assert reason(old, new) == 'The argument "path" changed.'
    calls_more = old | {"function f": "2", "function g": "1", "library numpy": "1"}
    assert reason(old, calls_more) == 'The function "f" changed.'


def test_files_are_not_blamed_for_becoming_too_many_to_name():
    named = {f"file {n}": "1" for n in range(100)} | {"input_files": "1"}
    assert reason(named, {"input_files": "2"}) == "The input files changed."


@pytest.mark.parametrize(
    ("old", "new", "sentence"),
    [
        ("a1", "a1 b1", 'The file "b" was added.'),
        ("", "b1", 'The file "b" was added.'),
        ("a1 b1 c1", "a1", 'The file "b" and the file "c" were removed.'),
        (
            "a1 b1",
            "a2 c1",
            'The file "a" changed; the file "c" was added; the file "b" was removed.',
        ),
    ],
)
def test_a_file_is_said_to_be_added_or_removed(old, new, sentence):
    def key(files):
        named = {f"file {name}": digest for name, digest in files.split()}
        return named | {"input_files": digest_json([*named.items()])}

    assert reason(key(old), key(new)) == sentence


def test_a_file_that_the_build_read_is_not_called_added():
    old = {"file a": "1", "input_files": "1"}
    assert reason(old, old | {"reads": "1", "file b": "2"}) == 'The file "b" changed.'
