"""Tests that need an optional package or program skip without it, except in the full suite."""

import importlib.util
import os
import shutil

import pytest

FULL_SUITE = bool(os.environ.get("SNAPREG_TEST_ALL"))  # CI sets it


def missing(what):
    if FULL_SUITE:
        pytest.fail(f"{what} is missing, and the full suite does not skip")
    pytest.skip(f"needs {what}", allow_module_level=True)


def package(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(name)


def program(name):
    return shutil.which(name) or missing(name)


def installed(name):
    """For a slow package that only another process imports."""
    if not importlib.util.find_spec(name):
        missing(name)
