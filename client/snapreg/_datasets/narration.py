"""What a job says while it gets datasets: why it must build, and what it is doing."""

from collections.abc import Mapping
from dataclasses import replace

from snapreg._datasets import explaining, layout, progress
from snapreg._datasets.building import Recipe
from snapreg._keys.keys import Key
from snapreg._rpc.claims import writer_of
from snapreg._rpc.client import RegistryClient
from snapreg.v1.resources_pb2 import Snapshot


class Narrator:
    def __init__(self, registry: RegistryClient, further: Mapping[str, Key]) -> None:
        """`further` has the key to ask for in place of each whose snapshot read other files."""
        self._registry, self._further = registry, further
        self._waiting = progress.Display()
        self.tally: progress.Tally | None = None  # one line for many datasets
        self.subject: Recipe | None = None  # what to explain, if not the first that is built
        self.has_explained = False  # one line says why, however many are built

    def waiting(self, recipe: Recipe, holder: Snapshot) -> None:
        doing = f"waiting for {writer_of(holder)} to build"
        self._waiting.show(f"{doing} {recipe.title}", holder.writer.progress)
        if self.tally:
            self.tally.show(doing)

    def close(self) -> None:
        """Ends the line of a wait."""
        self._waiting.close()

    def explain(self, recipe: Recipe, volume: str, claimed_at: int = 0) -> None:
        if not self.has_explained:
            self.has_explained, recipe = True, self.subject or recipe
            while further := self._further.get(layout.graph_hash_of(recipe.key)):
                recipe = replace(recipe, key=further)
            explaining.explain(self._registry, recipe, volume, claimed_at)

    def building(self) -> None:
        if self.tally:
            self.tally.show("building")
