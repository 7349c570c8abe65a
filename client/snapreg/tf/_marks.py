"""The name on the last stage of a snapshot's reader, by which any later graph knows it."""

from typing import Literal, NamedTuple, cast

Split = Literal["files", "elements", "chosen"]

_PREFIX = "snapreg_snapshot"


class Mark(NamedTuple):
    digest: str  # of the elements
    size: int | None  # their number, if workers can be given even shares of them
    split: Split  # how tf.distribute splits the original, or that its user chose a policy

    def name(self) -> str:
        return f"{_PREFIX}_{self.digest}_{self.size}_{self.split}"

    @classmethod
    def parse(cls, name: str) -> "Mark | None":
        if not name.startswith(_PREFIX):
            return None
        digest, size, split = name.split("_")[-3:]
        return cls(digest, int(size) if size.isdigit() else None, cast(Split, split))
