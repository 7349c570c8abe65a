"""Tests that need an optional package or program skip without it, except in the full suite."""

import importlib
import os
import shutil

import pytest


def missing(what):
    if os.environ.get("CI") and not os.environ.get("SNAPREG_TEST_BARE"):
        pytest.fail(f"{what} is missing, and CI must not skip")
    pytest.skip(f"needs {what}", allow_module_level=True)


def package(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(name)


def program(name):
    return shutil.which(name) or missing(name)
