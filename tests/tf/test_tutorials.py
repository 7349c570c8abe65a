"""The counts that docs/tensorflow.md gives for tests/tf/tutorials.py."""

from collections import Counter

import pytest

from tests.support import needs

needs.package("tensorflow")

from tests.tf import tutorials


@pytest.fixture
def no_autograph():
    """These pipelines run as their users would run them."""


def test_few_tutorial_pipelines_need_an_argument_and_most_can_be_divided(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutorials.write_inputs()
    found = tutorials.examine().values()
    assert Counter(needed for needed, _, _ in found) == {"": 27, "a seed": 2, "version=": 1}
    assert sum(isinstance(parts, int) for _, _, parts in found) == 12
    assert sum("too little work" in str(parts) for _, _, parts in found) == 5
