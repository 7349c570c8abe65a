"""A quick run of tests/tf/differential.py."""

from collections import Counter

from tests.support import needs

needs.package("tensorflow")

from tests.tf import differential


def test_random_pipelines_get_from_a_snapshot_what_they_get_without(
    registry, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    counts = sum((differential.check(seed, registry, "root") for seed in range(21)), Counter())
    # Or the run proves little.
    assert counts["of those, divided"] >= 4
    assert counts["mutations with other data and another hash"] >= 4
    assert counts["splits with every element once"] >= 4
