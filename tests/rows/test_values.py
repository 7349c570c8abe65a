"""Values come back as they were given, or are refused by name."""

import datetime
import itertools
import pickle

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import snapreg
from tests.support import needs

pa = needs.package("pyarrow")
import numpy as np
from hypothesis.extra import numpy as arrays

from snapreg._rows import writing


def each(rows):
    yield from rows


def exact(value):
    """Equal only for values of the same types, dtypes, shapes and bits."""
    if isinstance(value, dict):
        return {key: exact(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [*map(exact, value)]
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return type(value), repr(value)


COLUMNS = {
    "numbers": [0, -(2**63), 2**63 - 1],
    "floats": [float("nan"), -0.0, 1e300],
    "flags": [True, False, None],
    "scalars": [np.float16(0.1), None, np.float16(3)],
    "unsigned": [np.uint64(2**64 - 1), np.uint64(0), np.uint64(1)],
    "numpy_flags": [np.True_, np.False_, np.True_],
    "text": ["", "naïve\0", "😀"],
    "bytes": [b"", b"a\0\0", b"\0"],
    "late": [None, None, "here"],
    "never": [None, None, None],
    "ragged": [np.int32([]), np.int32([1, 2]), np.arange(10, dtype=np.int32)[::3]],
    "ranks": [np.zeros(3), None, np.arange(6.0).reshape(2, 3).T],
    "empty": [np.zeros((0, 3), "f2"), np.array(2, "f2"), np.zeros((2, 0, 1), "f2")],
    "mask": [np.array([True, False]), np.array([], bool), np.array([[True]])],
    "complex": [np.array([1j]), np.array([2, 3j]), np.array([[1j], [2j]])],
    "dates": [np.array(["2020-01-01"], "M8[D]")] * 3,
    "big_endian": [np.array([1, 2], ">i2")] * 3,
    "lists": [[], [[]], [[1, None], None]],
    "ids": [[], [1, 2], [3]],
    "words": [["a", "", "bc"], ["d", "é"], ["ef", "g"]],
    "spans": [[], [(0, 1)], [(1, 2), (2, 5)]],
    "nested": [None, {"a": {"b": None}, "c": []}, {"c": [{"d": 1.5}], "a": {"b": np.ones(2)}}],
    "nothing": [{}, {}, None],
}
ROWS = [dict(zip(COLUMNS, values, strict=True)) for values in zip(*COLUMNS.values(), strict=True)]


@pytest.mark.parametrize("layout", ["one batch", "a batch each", "a part each"])
def test_values_come_back_as_given(make, monkeypatch, layout):
    if layout == "a batch each":
        monkeypatch.setattr(writing, "_BATCH_BYTES", 1)
    rows = make(each, [[], *([row] for row in ROWS), []] if layout == "a part each" else [ROWS])
    assert exact(list(rows)) == exact([rows[0], rows[np.int64(1)], rows[-1]]) == exact(ROWS)
    assert exact(list(pickle.loads(pickle.dumps(rows)))) == exact(ROWS)
    table = rows.to_arrow()
    table.validate(full=True)
    assert table["late"].to_pylist() == COLUMNS["late"]
    assert table["lists"].to_pylist() == COLUMNS["lists"]
    assert [v and v["shape"] for v in table["ranks"].to_pylist()] == [[3], None, [3, 2]]
    assert [v["shape"] for v in table["complex"].to_pylist()] == [[1], [2], [2, 1]]
    (batch,) = rows.batches(3)
    for name in ("ragged", "ranks", "empty", "mask", "complex", "text", "spans", "scalars"):
        assert exact(batch[name]) == exact(COLUMNS[name])
    assert batch["bytes"] == COLUMNS["bytes"]
    assert exact(batch["big_endian"]) == exact(np.array([[1, 2]] * 3, ">i2"))


def optional(values):
    return st.none() | values


# Strategies that each give the values of one column.
KINDS = st.recursive(
    st.sampled_from([st.integers(-(2**63), 2**63 - 1), st.booleans(), st.text(), st.binary()])
    | st.sampled_from(["u1", "i2", "f4", "?", "c8", ">u4"]).map(
        lambda dtype: arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
    ),
    lambda inner: (
        inner.map(lambda kind: st.lists(optional(kind), max_size=3))
        | st.dictionaries(st.sampled_from("abc"), inner.map(optional)).map(st.fixed_dictionaries)
    ),
    max_leaves=4,
)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(KINDS.flatmap(lambda kind: st.lists(st.lists(optional(kind), max_size=4), max_size=3)))
def test_any_column_comes_back_as_given(make, monkeypatch, inputs):
    monkeypatch.setattr(writing, "_BATCH_BYTES", 24)
    rows = make(lambda data: ({"x": x} for x in pickle.loads(data)), map(pickle.dumps, inputs))
    assert exact([row["x"] for row in rows]) == exact([*itertools.chain(*inputs)])
    rows.to_arrow().validate(full=True)
    assert rows.to_arrow().num_rows == len(rows)


def test_a_generator_may_fill_the_same_objects_again(make):
    def refill(as_arrow):
        row = {"x": np.zeros(1, np.int64)}
        for number in range(3):
            row["x"][0] = number
            yield pa.record_batch(row) if as_arrow else row

    assert [row["x"].item() for row in make(refill, [False])] == [0, 1, 2]
    assert [row["x"] for row in make(refill, [True])] == [0, 1, 2]


@pytest.mark.parametrize("buffer", [[0], {0: 0}, np.zeros(1)], ids=type)
def test_inputs_that_are_one_buffer_filled_again_are_refused(make, buffer):
    def refill(copy):
        for number in range(3):
            buffer[0] = number
            yield ("name", buffer.copy() if copy else buffer)

    def first(pair):
        return {"x": pair[1][0]}

    with pytest.raises(snapreg.InvalidArgument, match="number 0 changed"):
        make(first, refill(copy=False))
    assert [row["x"] for row in make(first, refill(copy=True))] == [0, 1, 2]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("together", [True, False], ids=["in a part", "across parts"])
def test_empty_lists_are_arrays_in_batches_as_the_others_are(make, monkeypatch, together, seed):
    monkeypatch.setattr(writing, "_BATCH_BYTES", 1)
    given = [{"x": x, "in": {"x": x}, "never": []} for x in ([], [1, 2], [])]
    rows = make(each, [given] if together else [[], *([row] for row in given)])
    for batch in rows.batches(1, seed):
        assert batch["x"].dtype == batch["in"]["x"].dtype == np.int64
        assert batch["never"] == [[]]
    assert [x.dtype for x in next(rows.batches(3, seed))["x"]] == [np.int64] * 3
    assert exact(list(rows)) == exact(given)


def test_dictionaries_are_decoded_at_any_depth(make, monkeypatch):
    monkeypatch.setattr(writing, "_SMALL_BYTES", 0)

    def row(word):
        return {
            "list": [word],
            "large": [[word]],
            "pair": [word] * 2,
            "in": {"w": word},
            "map": [("k", word)],
        }

    def batches(words):
        coded = pa.dictionary(pa.int8(), pa.string())
        kinds = pa.list_(coded), pa.large_list(pa.list_(coded)), pa.list_(coded, 2)
        kinds += pa.struct({"w": coded}), pa.map_(pa.string(), coded)
        schema = pa.schema(zip(row(""), kinds, strict=True))
        return (pa.RecordBatch.from_pylist([row("x"), row(word)], schema)[1:] for word in words)

    assert list(make(batches, ["ab"])) == [row("a"), row("b")]


def test_a_row_is_the_readers_own_and_views_are_read_only(make):
    rows = make(lambda n: {"x": np.arange(n)}, [1, 2])
    rows[0]["x"][0] = 7
    assert rows[0]["x"][0] == 0
    assert not any(view.flags.writeable for view in next(rows.batches(2))["x"])


@pytest.mark.parametrize("index", ["x", slice(1), [0]])
def test_an_index_that_is_no_number_is_pointed_elsewhere(make, index):
    with pytest.raises(TypeError, match="to_arrow"):
        make(lambda n: {"x": n}, [1])[index]


def test_arrow_batches_keep_their_types(make):
    table = pa.table(
        {
            "n": pa.array([1, 2, None, 4], pa.int16()),
            "ids": pa.array([[0], [1], [], [2, 3]], pa.list_(pa.int32())),
            "pair": pa.array([[0, 0], [1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "word": pa.array(["x", "a", "b", "a"]).dictionary_encode(),
            "day": [datetime.date(2020, 1, day) for day in (1, 2, 3, 4)],
        }
    )
    rows = make(lambda start: [table.slice(start, 1), *table.slice(start + 1).to_batches()], [1])
    assert rows.to_arrow().to_pylist() == table.slice(1).to_pylist()
    assert exact(rows[2]) == exact(
        {
            "n": 4,
            "ids": np.int32([2, 3]),
            "pair": np.float32([5, 6]),
            "word": "a",
            "day": datetime.date(2020, 1, 4),
        }
    )
    assert next(rows.batches(3))["pair"].shape == (3, 2)


def test_rows_keep_their_values_on_a_way_through_arrow(make):
    first = make(each, [ROWS])
    again = make(lambda start: first.to_arrow().slice(start), [0, 1])
    assert exact(list(again)) == exact(ROWS + ROWS[1:])


def test_a_column_that_was_cast_is_not_read_as_its_old_type(make):
    def widen(rows):
        table = rows.to_arrow()
        return table.cast(pa.schema([table.field("x").with_type(pa.large_list(pa.float64()))]))

    first = make(each, [[{"x": np.float32([1, 2])}]])
    assert exact(make(widen, [first])[0]) == exact({"x": np.float64([1, 2])})


def test_arrow_tensors_keep_their_shape(make):
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    rows = make(lambda x: pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}), [images])
    assert exact(rows[1]["x"]) == exact(images[1])
    assert exact(next(rows.batches(2))["x"]) == exact(images)


def test_arrow_tensors_may_be_permuted_or_missing(make):
    def tensors(_):
        lists = pa.array([None, range(6)], pa.list_(pa.int8(), 6))
        kind = pa.fixed_shape_tensor(pa.int8(), [1, 2, 3], permutation=[2, 0, 1])
        return pa.table({"x": pa.ExtensionArray.from_storage(kind, lists), "y": lists})

    missing, row = make(tensors, [0])
    assert missing == {"x": None, "y": None}
    assert exact(row["x"]) == exact(np.int8([[[0, 3]], [[1, 4]], [[2, 5]]]))
    assert exact(row["y"]) == exact(np.arange(6, dtype=np.int8))


@pytest.mark.parametrize("inputs", [[], [[], []]])
def test_there_may_be_no_rows(make, inputs, caplog):
    rows = make(each, inputs)
    assert ("was given no inputs" in caplog.text) == (not inputs)
    assert (len(rows), list(rows), list(rows.batches(2, seed=0))) == (0, [], [])
    assert rows.to_arrow().num_rows == 0
    with pytest.raises(IndexError):
        rows[0]


@pytest.mark.parametrize("together", [True, False], ids=["in a part", "across parts"])
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": 1}, {"x": 1.0}, "column 'x' holds a float, where other rows hold an int"),
        ({"x": 1}, {"x": True}, "column 'x' holds a bool"),
        ({"x": [1]}, {"x": np.ones(1, int)}, "column 'x' holds an array of int64"),
        ({"x": np.int32([1])}, {"x": np.int64([1])}, "'x' holds an array of int64.*int32"),
        ({"x": {"y": ["a"]}}, {"x": {"y": [b"a"]}}, "column 'x.y' holds bytes"),
        ({"x": 1}, {"x": 1, "y": 2}, "has 'y', which other rows lack"),
        ({"x": 1, "y": 2}, {"x": 1}, "lacks 'y'"),
        ({"x": 1}, {"y": 1}, "has 'y'"),
    ],
)
def test_rows_that_disagree_name_the_input_and_the_column(make, together, first, second, message):
    inputs = {"one": [] if together else [first], "two": [first, second] if together else [second]}
    with pytest.raises(snapreg.Unstorable, match=f"input 'two'.*{message}"):
        make(lambda name: inputs[name], ["one", "two"])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([{"x": {1, 2}}], "'x' holds a set"),
        ([{"x": [2**64]}], "'x' holds an int that does not fit"),
        ([{"x": "\ud800"}], "'x' holds text that is not valid Unicode"),
        ([{"x": np.array(["a"])}], "'x' holds an array of <U1"),
        ([{1: 2}], "has the key 1"),
        ([{}], "has no columns"),
        ([(1, 2)], "is of type tuple"),
        (None, "is of type NoneType"),
    ],
)
def test_what_cannot_be_stored_is_refused(make, result, message):
    with pytest.raises(snapreg.Unstorable, match=f"input 7.*{message}"):
        make(lambda _: result, [7])


def test_a_data_frame_is_refused_by_its_own_name(make):
    pandas = needs.package("pandas")
    with pytest.raises(snapreg.Unstorable, match="is of type DataFrame"):
        make(lambda n: pandas.DataFrame({"n": [n]}), [7])


def test_an_error_in_the_function_names_its_input(make, caplog):
    with pytest.raises(ZeroDivisionError) as caught:
        make(lambda n: {"x": 1 / (n - 42)}, [41, 42])
    assert "the input 42" in caplog.text + "".join(getattr(caught.value, "__notes__", []))


@pytest.mark.parametrize("inputs", ["corpus.txt", {1, 2}])
def test_inputs_must_have_an_order(make, inputs):
    with pytest.raises(snapreg.InvalidArgument, match="inputs"):
        make(each, inputs)
