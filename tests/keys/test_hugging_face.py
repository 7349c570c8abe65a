import os
import sys
import types
from pathlib import Path

import pytest

import snapreg
import snapreg.hf
from tests.support import needs

datasets = needs.package("datasets")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    datasets.Dataset.from_dict({"n": [0]}).save_to_disk("raw")


# `datasets` knows an imported function by its name alone.
HELPERS = """
def add(row): return {{"n": row["n"] + {0}}}
def rows(): yield {{"n": {0}}}
"""


@pytest.mark.parametrize("way", ["map", "from_generator"])
def test_a_build_never_gets_what_datasets_cached_for_older_code(registry, monkeypatch, way):
    helpers = types.ModuleType("helpers")
    monkeypatch.setitem(sys.modules, "helpers", helpers)

    def make():
        if way == "map":
            return datasets.load_from_disk("raw").map(helpers.add)
        return datasets.Dataset.from_generator(helpers.rows)

    exec(HELPERS.format(1), vars(helpers))
    assert make()[0] == {"n": 1}
    exec(HELPERS.format(2), vars(helpers))
    assert make()[0] == {"n": 1}  # else this test shows nothing
    directory = registry.materialize("second", "root", lambda to: make().save_to_disk(to))
    assert snapreg.hf.load(directory)[0] == {"n": 2}
    assert datasets.is_caching_enabled()
    assert not list(datasets.config.HF_DATASETS_CACHE.glob("snapreg-*"))


def test_a_build_that_imports_datasets_itself_is_kept_from_its_cache_too(server, job):
    code = """
        import snapreg

        @snapreg.cached("root")
        def build(directory):
            import datasets
            print(datasets.is_caching_enabled())

        build()
        import datasets
        print(datasets.is_caching_enabled())
    """
    assert job(code, SNAPREG_ADDRESS=server.address).finish() == ["False", "True"]


def test_a_readers_caches_stay_out_of_the_snapshot(cached):
    @cached()
    def splits(directory):
        datasets.DatasetDict(train=datasets.load_from_disk("raw")).save_to_disk(directory)

    before = sorted(Path(splits()).rglob("*"))
    first, again = (snapreg.hf.load(splits()).map(lambda row: {"m": 1}) for _ in range(2))
    assert first["train"][0] == {"n": 0, "m": 1} and first.cache_files == again.cache_files
    assert sorted(Path(splits()).rglob("*")) == before
    with pytest.raises(snapreg.InvalidArgument, match="save_to_disk"):
        snapreg.hf.load(os.getcwd())


def test_a_dataset_counts_by_its_rows():
    def key(rows, name=None, chosen=(0, 1)):
        dataset = datasets.Dataset.from_dict({"n": rows})
        if name:
            dataset.save_to_disk(name)
            dataset = datasets.load_from_disk(name)
        return snapreg.make_key(dataset.select(chosen))

    assert key([1, 2]) == key([1, 2]) != key([1, 3])
    assert key([1, 2], "a") == key([1, 2], "b") != key([1, 3], "c")
    assert len({key([1, 2], "a", chosen) for chosen in ([0, 1], [1, 0], [0], [1])}) == 4
