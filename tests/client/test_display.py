import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapreg._common import display
from snapreg.v1.resources_pb2 import Progress
from snapreg.v1.tensorflow_pb2 import DT_BFLOAT16, DT_FLOAT, DT_HALF_REF, TensorShapeProto

SECOND = 1_000_000


def test_what_would_act_is_spelt_out():
    assert display.printable("a\x1b[2J\x9b\r\n\t\x7f") == r"a\x1b[2J\x9b\r\n\t\x7f"
    assert display.printable("\u202e\u2066\u2028\udc80") == r"\u202e\u2066\u2028\udc80"
    assert display.printable("données 画像 שלום C:\\x") == "données 画像 שלום C:\\x"


def test_joiners_that_belong_to_the_spelling_stay():
    scotland = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
    for text in [
        "\u062f\u0627\u062f\u0647\u200c\u0647\u0627",
        "CSV\u200c\u0647\u0627",
        "\U0001f469\u200d\U0001f52c",
        scotland,
    ]:
        assert display.printable(text) == text
    assert display.printable("tr\u200dain\u200c\u200c") == r"tr\u200dain\u200c\u200c"
    assert display.printable("a\U000e0067") == r"a\U000e0067"


def test_percentages_are_rounded_but_never_to_none_or_all():
    shares = [(0, 3), (1, 1000), (2, 3), (999, 1000), (3, 3)]
    assert [display.percent(*share) for share in shares] == ["0%", "1%", "67%", "99%", "100%"]


@given(st.text(st.characters()))
def test_printable_text_is_one_line_of_utf8(text):
    shown = display.printable(text)
    assert len(shown.splitlines()) <= 1
    assert not set(shown.encode()) & set(range(32))
    assert display.printable(shown) == shown


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0 s"), (0.25, "250 ms"), (59.9, "59 s"), (3601, "1 h"), (7500, "2 h 5 min")],
)
def test_durations(seconds, text):
    assert display.duration(seconds * SECOND) == text


def test_times():
    assert display.age(0, SECOND) == "never"
    assert display.age(9 * SECOND, SECOND) == "just now"
    assert display.age(SECOND, 181 * SECOND) == "3 minutes ago"
    assert display.moment(86_400 * SECOND) == "1970-01-02 00:00:00 UTC"


def test_sizes_and_progress():
    assert [display.size(n) for n in (0, 1, 1500, 2.5e12)] == ["0 B", "1 B", "1.5 kB", "2.5 TB"]
    assert display.progress(Progress()) == ""
    assert display.progress(Progress(elements=1, bytes=5)) == "1 element, 5 B"
    nearly = Progress(elements=999, total_elements=1000)
    assert display.progress(nearly) == "999 of 1,000 elements (99%)"


def test_dtypes_and_shapes():
    names = [display.dtype_name(n) for n in (DT_FLOAT, DT_BFLOAT16, DT_HALF_REF, 99)]
    assert names == ["float32", "bfloat16", "float16_ref", "dtype 99"]
    assert display.shape(TensorShapeProto(dim=[{"size": -1}, {"size": 3}])) == "[?, 3]"
    assert display.shape(TensorShapeProto(unknown_rank=True)) == "[...]"
