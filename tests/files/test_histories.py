"""Anything may happen to roots and to the registry, in any order.

A job gets exactly what one build of its key wrote, and never what was retired. A collection takes
nothing healthy, unless a limit chose it or its key has had a later answer. Each build writes a word
of its own, and leaves that as a name beside its data, so that its directory can always be told.

SNAPREG_TEST_HISTORIES sets the number of histories.
"""

import itertools
import os
import random
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import snapreg
from snapreg._datasets import inspection, retirement, volumes
from snapreg.files.importing import import_paths
from snapreg.files.verification import verify
from snapreg_server.store import copies, restore
from snapreg_server.store.dialects import dialect_for
from snapreg_server.testing import Server
from tests.support.jobs import gc, overwrite

HISTORIES = int(os.environ.get("SNAPREG_TEST_HISTORIES", "6"))
STEPS = 70
WEIGHTS = {
    "job": 12, "copy": 1.5, "move": 1, "hide": 1.5, "unhide": 2, "edit": 1, "add": 1, "remove": 1,
    "back_up": 1.5, "restore": 1, "import_": 2, "invalidate": 2, "verify": 3, "collect": 4,
}  # fmt: skip


@dataclass
class Place:
    path: Path
    retired: set = field(default_factory=set)  # here, which no restore may undo


def word_of(directory):
    return next((mark.name.removeprefix("word ") for mark in directory.glob("word *")), "?")


def is_whole(directory):
    files = [directory / "data" / name for name in ("one", "two")]
    return all(file.exists() and file.read_text() == word_of(directory) for file in files)


def directories(place):
    return sorted((p for p in place.path.iterdir() if p.name[0] != "."), key=word_of)


class World:
    def __init__(self, seed, top, stack):
        self.chance = random.Random(seed)
        self.stack = stack
        self.paths = (top / str(number) for number in itertools.count())
        self.places = [Place(next(self.paths))]
        self.words = []
        self.retired = set()  # as far as the registry knows, and so in every copy
        self.ever_retired = set()
        self.hidden, self.backups = [], []
        self.serve(next(self.paths))
        self.job(self.places[0])

    def serve(self, database):
        self.database = dialect_for(str(database))
        self.server = self.stack.enter_context(Server(str(database)))
        self.operator = self.server.client()

    def step(self):
        (action,) = self.chance.choices(list(WEIGHTS), WEIGHTS.values())
        place = self.chance.choice(self.places)
        print(action, place.path.name)
        getattr(self, action)(place)

    def job(self, place, key=None):
        key = key or self.chance.choice("abc")

        def build(directory):
            self.words.append(word := f"{key}{len(self.words):07}")
            for name in ("one", "two"):
                Path(directory, name).write_text(word)
            Path(directory).with_name(f"word {word}").touch()

        with snapreg.Client(self.server.address) as registry:
            directory = registry.materialize(key, place.path, build)
            found = {path.name: path.read_text() for path in Path(directory).iterdir()}
        word = word_of(Path(directory).parent)
        print("  gets", word)
        assert found == {"one": word, "two": word} and word[0] == key, "wrong data"
        assert word not in self.retired | place.retired, "retired data"
        return word, directory.snapshot

    def invalidate(self, place):
        word, snapshot = self.job(place)
        self.operator.invalidate(snapshot.id)
        for words in (self.retired, self.ever_retired, place.retired):
            words.add(word)
        self.job(place, word[0])  # it marks the directory, if the operator saw another copy

    def copy(self, place):
        if len(self.places) < 3:
            how = self.chance.choice([shutil.copy, shutil.copy2])  # without and with the times
            path = shutil.copytree(place.path, next(self.paths), True, copy_function=how)
            self.places.append(Place(path, set(place.retired)))

    def move(self, place):
        place.path = place.path.rename(next(self.paths))

    def hide(self, place):
        if directory := self.any_of(place, "."):
            self.hidden.append((place, directory.name, directory.rename(next(self.paths))))

    def unhide(self, _):
        if self.hidden:
            place, name, path = self.hidden.pop(0)
            path.rename(place.path / name)

    def edit(self, place):
        if file := self.any_of(place, "data/*"):
            overwrite(file, "edited!!")

    def add(self, place):
        if directory := self.any_of(place, "data", "view-*"):
            (directory / "cache-0123456789abcdef.arrow").write_text("a reader's")

    def remove(self, place):
        if file := self.any_of(place, "data/*", "view-*/*"):
            file.unlink()

    def any_of(self, place, *patterns):
        found = [
            path
            for directory in directories(place)
            for pattern in patterns
            for path in ([directory] if pattern == "." else sorted(directory.glob(pattern)))
        ]
        return self.chance.choice(found) if found else None

    def back_up(self, _):
        self.backups.append((path := next(self.paths), set(self.retired)))
        copies.back_up(self.database, path)

    def restore(self, _):
        if self.backups:
            backup, retired = self.chance.choice(self.backups)
            self.server.stop()
            database = next(self.paths)
            restore.restore(dialect_for(str(backup)), dialect_for(str(database)))
            self.serve(database)
            self.server.advance(3600)  # deleting waits for jobs to pin again
            self.retired = set(retired)

    def import_(self, place):
        import_paths(self.operator, place.path)

    def verify(self, place):
        verify(self.operator, place.path, deep=self.chance.random() < 0.5)

    def collect(self, place):
        limits = {"max_size": 40} if self.chance.random() < 0.25 else {}
        everywhere = [d for each in self.places for d in directories(each)]
        healthy = {d: word_of(d) for d in everywhere if is_whole(d)}
        findings = {Path(f.uri): f for f in gc(self.operator, place.path, **limits)}
        for directory, word in healthy.items():
            if not is_whole(directory):
                assert directory.parent == place.path, "deleted in another root"
                detail = findings[directory].detail
                print("  deletes", word, detail)
                of_its_key = [d for d, w in healthy.items() if w[0] == word[0] and w != word]
                assert (
                    (limits and detail.startswith("least recently used"))
                    or (
                        detail.startswith("duplicate")
                        and place.path in {d.parent for d in of_its_key}
                    )
                    # Whoever retires a key's answer asks for a build, not for an earlier answer.
                    or any(other[0] == word[0] and other >= word for other in self.ever_retired)
                ), "healthy data deleted"


def live_through(seed, top):
    top.mkdir()
    with ExitStack() as stack:
        world = World(seed, top, stack)
        for _ in range(STEPS):
            world.step()


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 0)


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_a_history(seed, tmp_path):
    live_through(seed, tmp_path / "world")


def trust_one_view_of_a_root(patch):
    """What one process fails to see is retired, wherever it looked."""
    patch.setattr(volumes, "was_never_here", lambda root, snapshot: False)
    patch.setattr(retirement, "may_come_back", lambda snapshot: False)


def keep_retirement_in_the_registry_alone(patch):
    patch.setattr(retirement, "mark_retired", lambda root, snapshot: None)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (trust_one_view_of_a_root, "healthy data deleted"),
        (keep_retirement_in_the_registry_alone, "retired data"),
    ],
)
def test_the_histories_catch_a_safeguard_taken_out(tmp_path, monkeypatch, fault, complaint):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=f"^{complaint}"):
        for seed in range(30):
            live_through(seed, tmp_path / str(seed))
