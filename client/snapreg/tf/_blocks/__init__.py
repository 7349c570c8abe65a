"""Datasets as files of blocks. docs/block-format.md describes the format."""

from snapreg.tf._blocks.manifest import FORMAT
from snapreg.tf._blocks.reader import read
from snapreg.tf._blocks.storable import check_storable
from snapreg.tf._blocks.streaming import stream
from snapreg.tf._blocks.writer import Written, check_compression, write

__all__ = ["FORMAT", "Written", "check_compression", "check_storable", "read", "stream", "write"]
