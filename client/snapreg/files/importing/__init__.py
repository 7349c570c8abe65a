"""Registers what is already on disk: snapreg's own directories, and TensorFlow's."""

from snapreg.files.importing._search import import_paths

__all__ = ["import_paths"]
