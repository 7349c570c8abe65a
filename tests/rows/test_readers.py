"""Other libraries read rows with no adapter."""

import os
import pickle

import pytest

import snapreg.hf
from tests.support import needs

needs.package("pyarrow")
import numpy as np


def squares(start):
    for n in range(start, start + 10):
        yield {"n": n, "tokens": np.full(1000, n * n, np.int32), "text": str(n)}


@pytest.mark.filterwarnings("error::UserWarning:torch.utils.data._utils")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_reads_them_in_workers(make, method):
    data = needs.package("torch.utils.data")
    rows = make(squares, [0, 10, 20], stream=True)
    workers = 2 if method == "fork" else 1  # each spawned one imports torch
    loader = data.DataLoader(
        rows, 4, shuffle=True, num_workers=workers, multiprocessing_context=method, timeout=120
    )
    batches = list(iter(loader))
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(30))
    assert all((batch["tokens"] == batch["n"][:, None] ** 2).all() for batch in batches)


def test_a_child_that_is_forked_in_mid_stream_reads_them_all(server, job, tmp_path):
    program = """
        import os, sys, time, snapreg

        def slow(n):
            time.sleep(0.2)
            yield {"n": n}

        rows = snapreg.rows(slow, range(5), sys.argv[1], stream=True)
        rows[0]
        if child := os.fork():
            len(rows)
            sys.exit(os.waitpid(child, 0)[1])
        print([row["n"] for row in rows])
    """
    lines = job(program, tmp_path / "root", SNAPREG_ADDRESS=server.address).finish()
    assert lines == ["[0, 1, 2, 3, 4]"]


def test_grain_reads_them_and_restores_its_place(make):
    grain = needs.package("grain")

    def loader():
        rows = make(squares, [0, 10, 20])
        sampler = grain.samplers.IndexSampler(len(rows), shuffle=True, num_epochs=1, seed=0)
        return iter(grain.DataLoader(data_source=rows, sampler=sampler))

    before, after = loader(), loader()
    taken = [next(before)["n"] for _ in range(7)]
    after.set_state(before.get_state())
    assert sorted(taken + [row["n"] for row in after]) == list(range(30))
    batch = grain.MapDataset.source(make(squares, [0])).batch(5)[1]
    assert batch["tokens"][:, 0].tolist() == [25, 36, 49, 64, 81]


def test_datasets_reads_them_without_a_copy_and_caches_elsewhere(make, tmp_path, monkeypatch):
    datasets = needs.package("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = make(squares, [0, 10, 20])
    before = list(os.walk(tmp_path / "root"))
    dataset = snapreg.hf.load(rows)
    assert dataset[12] == {"n": 12, "tokens": [144] * 1000, "text": "12"}
    tables = (rows.to_arrow(), dataset.data.table)
    assert len({table["tokens"].chunk(0).buffers()[-1].address for table in tables}) == 1
    pickled = pickle.dumps(dataset.select(range(5, 25)).rename_column("n", "m"))
    assert len(pickled) < 20_000 and list(pickle.loads(pickled)["m"]) == list(range(5, 25))
    mapped = dataset.map(lambda row: {"twice": 2 * row["n"]})
    assert mapped[29]["twice"] == 58
    assert mapped.cache_files[0]["filename"].startswith(str(tmp_path / "cache"))
    assert list(os.walk(tmp_path / "root")) == before


def test_a_pickle_holds_no_rows(make):
    rows = make(squares, [0, 10, 20])
    rows[0]
    assert len(pickle.dumps(rows)) < 4000 < rows.to_arrow().nbytes / 10


def test_importing_snapreg_loads_neither_arrow_nor_torch(job):
    program = "import snapreg, sys; print({'pyarrow', 'numpy', 'torch'} & {*sys.modules})"
    assert job(program).finish() == ["set()"]


def test_a_program_may_end_in_mid_stream(server, registry, job, tmp_path):
    program = """
        import sys, snapreg

        def large(n):
            return ({"x": bytes(2**20)} for _ in range(500 if n else 1))

        print(len(snapreg.rows(large, range(2), sys.argv[1], stream=True)[0]["x"]))
    """
    assert job(program, tmp_path / "root", SNAPREG_ADDRESS=server.address).finish() == ["1048576"]
    assert not list(registry.list_snapshots(state=snapreg.WRITING))
