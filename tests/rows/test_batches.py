import pytest

import snapreg
from tests.support import needs

needs.package("pyarrow")
import numpy as np

from snapreg._rows import batching, shuffling, writing


def numbered(span):
    for n in range(*span):
        yield {
            "n": n,
            "pair": np.int16([n, -n]),
            "odd": n % 2 == 1,
            "ids": [n] * 3,
            "ragged": np.full(n % 3, n),
            "about": {"half": np.float32(n / 2), "word": str(n)},
        }


@pytest.fixture(params=["by NumPy", "one by one"])
def rows(request, make, monkeypatch):
    monkeypatch.setattr(writing, "_BATCH_BYTES", 3000)
    monkeypatch.setattr(batching, "WINDOW", 40)
    monkeypatch.setattr(batching, "_GROUP", 0 if request.param == "by NumPy" else 1000)
    return make(numbered, [(0, 1), (1, 1), (1, 150), (150, 203)])


def order(rows, *arguments, **options):
    return [batch["n"].tolist() for batch in rows.batches(*arguments, **options)]


@pytest.mark.parametrize("seed", [None, 0])
def test_columns_stay_together_and_are_arrays_where_shapes_agree(rows, seed):
    for batch in rows.batches(7, seed):
        n = batch["n"]
        assert (n.dtype, batch["pair"].dtype, batch["odd"].dtype) == (np.int64, np.int16, bool)
        assert (batch["pair"] == np.stack([n, -n], 1)).all() and batch["pair"].flags.writeable
        assert (batch["odd"] == n % 2).all() and (batch["ids"] == n[:, None]).all()
        assert [each.tolist() for each in batch["ragged"]] == [[i] * (i % 3) for i in n]
        assert batch["about"]["half"].dtype == np.float32
        assert batch["about"]["word"] == [*map(str, n)]


def test_a_seed_and_an_epoch_decide_a_permutation(rows):
    assert np.concatenate(order(rows, 10)).tolist() == list(range(203))
    orders = [np.concatenate(order(rows, 10, *each)).tolist() for each in [(1, 0), (1, 1), (2, 0)]]
    assert all(sorted(each) == list(range(203)) for each in orders)
    assert len({*map(tuple, orders)}) == 3
    assert np.concatenate(order(rows, 33, 1)).tolist() == orders[0]


@pytest.mark.parametrize(("size", "world_size"), [(1, 2), (5, 4), (10, 3), (100, 3), (4, 300)])
def test_ranks_get_as_many_batches_and_share_no_row(rows, size, world_size):
    ranks = [order(rows, size, 5, 0, rank, world_size) for rank in range(world_size)]
    assert len({*map(len, ranks)}) == 1
    taken = [n for step in zip(*ranks, strict=True) for batch in step for n in batch]
    assert taken == np.concatenate(order(rows, 9, 5)).tolist()[: len(taken)]
    assert len(taken) > 203 - world_size


def test_an_epoch_resumes_at_another_world_size(rows):
    before = [order(rows, 8, 3, 1, rank, 2)[:4] for rank in range(2)]
    after = [order(rows, 5, 3, 1, rank, 3, start=4 * 8 * 2) for rank in range(3)]
    taken = [n for rank in before + after for batch in rank for n in batch]
    assert sorted(taken) == list(range(203))
    assert order(rows, 5, 3, start=500) == []


@pytest.mark.parametrize("options", [{"size": 0}, {"rank": 1}, {"world_size": 0}, {"start": -1}])
def test_bad_arguments_are_refused_at_once(make, options):
    with pytest.raises(snapreg.InvalidArgument):
        make(numbered, []).batches(**{"size": 1} | options)


@pytest.mark.parametrize("count", [4097, 65_536, 100_003])
def test_a_long_permutation_is_whole_and_well_mixed(count):
    rows = shuffling.permutation(count, 0, 0)(np.arange(count))
    assert (np.sort(rows) == np.arange(count)).all()
    for a, b in [(np.arange(count), rows), (rows[1:], rows[:-1]), (rows[1:] % 64, rows[:-1] % 64)]:
        cells = np.histogram2d(a, b, 8)[0]
        assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 100  # 49 on average


def test_permutations_never_change():
    """Checkpoints hold positions in them."""
    assert shuffling.permutation(10, 1, 2)(np.arange(5)).tolist() == [5, 6, 8, 7, 0]
    assert shuffling.permutation(10**10, 1, 2)(np.arange(2)).tolist() == [5157117867, 8787222166]
