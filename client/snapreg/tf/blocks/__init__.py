"""Datasets as files of blocks. docs/block-format.md describes the format."""

from snapreg.tf.blocks.manifest import FORMAT
from snapreg.tf.blocks.reader import read
from snapreg.tf.blocks.storable import check_storable
from snapreg.tf.blocks.writer import Written, write

__all__ = ["FORMAT", "Written", "check_storable", "read", "write"]
