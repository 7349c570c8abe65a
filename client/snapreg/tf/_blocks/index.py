"""What a reader needs to know of a dataset's directories, from their manifests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from snapreg._common import parallel
from snapreg._keys.digests import digest_json
from snapreg._storage.base import Root
from snapreg.tf._blocks import records
from snapreg.tf._blocks.extents import TEXTS, block_starts, extents
from snapreg.tf._blocks.manifest import Manifest, describe

DTYPES = tf.int64, tf.string, tf.int64  # of `Index.arrays`


@dataclass(frozen=True)
class Index:
    directories: Sequence[Root]
    manifests: Sequence[Manifest]
    spec: Any

    @classmethod
    def of(cls, directories: Sequence[Root], spec: Any = None) -> Index:
        """Raises Damaged for a bad manifest, and ValueError if the element specs differ."""
        remote = {each.uri: each for each in directories if each.local_path("") is None}
        records.remote_directories |= remote
        # Threads only slow local reads down.
        manifests = parallel.each(Manifest.load, directories, 16 if remote else 1)
        spec = manifests[0].spec() if spec is None else spec
        checked = {describe(spec)["element_spec"]}
        for directory, manifest in zip(directories, manifests, strict=True):
            # Equal specs can be encoded differently, as with another name for a namedtuple class.
            if manifest.element_spec not in checked and manifest.spec() != spec:
                raise ValueError(
                    f"{directory.uri} holds elements of {manifest.spec()}, not {spec}."
                )
            checked.add(manifest.element_spec)
        return cls(directories, manifests, spec)

    @property
    def count(self) -> int:
        return sum(manifest.num_elements for manifest in self.manifests)

    @property
    def has_sizes(self) -> bool:
        return all("bytes" in file for manifest in self.manifests for file in manifest.files)

    def identity(self) -> tuple[str, int | None]:
        """The `digest` and `size` of its mark."""
        digest = digest_json([manifest.digest for manifest in self.manifests])
        return digest, self.count if self.has_sizes else None

    def arrays(self) -> list[Any]:
        """Vectors: the elements before each block, the extents' texts, and their numbers."""
        table = extents(self.directories, self.manifests)
        return [
            np.array(block_starts(self.manifests), np.int64),
            np.array([text for extent in table for text in extent[:TEXTS]], object),
            np.array([number for extent in table for number in extent[TEXTS:]], np.int64),
        ]
