from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapreg._common import display
from snapreg._common.values import duration, moment, size

NOON_UTC = datetime(2027, 1, 2, 12, 30, tzinfo=UTC)
SPELLINGS = [
    (size, 500 * 10**9, ["500GB", "500 gb", " 500\u00a0Gb\r\n", "0.5TB", ".5 terabytes", "0,5TB"]),
    (size, 3 * 2**29, ["1.5GiB", "1,5 gib", "1536Mi", "1,610,612,736 bytes"]),
    (size, 0, ["0", "0B"]),
    (duration, timedelta(days=14), ["14d", "14 D", "2 weeks", "2w", "1 week and 7 days"]),
    (duration, timedelta(minutes=90), ["1.5h", "1h30m", "1 h 30 min", "90 minutes"]),
    (moment, datetime(2027, 1, 2).astimezone(), ["2027-01-02", "2027/1/2", "2 Jan 2027"]),
    (moment, datetime(2027, 1, 2).astimezone(), ["January 2, 2027", "2027-01-02 00:00"]),
    (moment, NOON_UTC, ["2027-01-02T12:30:00Z", "2027-01-02 12:30 UTC", "2027-01-02 13:30 +01:00"]),
    (moment, NOON_UTC, ["2027-01-02T07:30:00.000-0500"]),
]


@pytest.mark.parametrize(("parse", "expected", "texts"), SPELLINGS)
def test_spellings_agree(parse, expected, texts):
    assert [parse(text) for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (size, "500G", "GB or GiB"),
        (size, "1,500GB", "1500 or 1.500"),
        (size, "500", "with a unit"),
        (size, "-1GB", "not a size"),
        (size, "1.2.3GB", "not a number"),
        (duration, "5m", "min or months"),
        (duration, "14", "with a unit"),
        (duration, "-14d", "not a duration"),
        (duration, "9999999 years", "1,000 years"),
        (moment, "02/01/2027", "year first"),
        (moment, "2027-02-30", "not a time"),
        (moment, "5m", "min or months"),
    ],
)
def test_doubt_is_refused_with_its_cause(parse, text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


def test_a_time_may_be_relative():
    now = datetime.now().astimezone()
    assert abs(now - moment("3 days ago") - timedelta(days=3)) < timedelta(minutes=1)
    assert moment("yesterday").date() == now.date() - timedelta(days=1)


@given(st.integers(0, 10**17), st.integers(1, 4 * 10**9), st.sampled_from([str.upper, str.lower]))
def test_what_is_displayed_can_be_typed_back(count, seconds, case):
    assert size(case(display.size(count))) == pytest.approx(count, rel=0.05)
    typed = duration(case(display.duration(seconds * 10**6).replace(",", "")))
    assert typed.total_seconds() == pytest.approx(seconds, rel=0.05)
    assert moment(case(display.moment(seconds * 10**6))).timestamp() == seconds


PIECES = [
    "0",
    "1",
    "9999",
    "0001-01-01",
    "9999-12-31",
    ".",
    ",",
    ":",
    "-",
    "+",
    "/",
    "e",
    "t",
    "z",
    "m",
    "h",
    "d",
    "y",
    "gb",
    "ago",
    "jan",
    "23:59",
    "٣",
    "²",
]


@given(st.text() | st.lists(st.sampled_from([*PIECES, " "]), max_size=6).map("".join))
def test_any_text_gives_a_value_or_a_message(text):
    for parse, kind in [(size, int), (duration, timedelta), (moment, datetime)]:
        with suppress(ValueError):
            assert isinstance(parse(text), kind)
