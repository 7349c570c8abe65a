"""Registers what is already on disk: snapreg's own directories, and TensorFlow's."""

from snapreg.files.importing.search import import_paths

__all__ = ["import_paths"]
