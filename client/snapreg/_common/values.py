"""Sizes, durations and dates as people type them. Each parser raises ValueError, and says why."""

import re
import unicodedata
from contextlib import suppress
from datetime import datetime, timedelta
from fractions import Fraction

_LONGEST = 100
_AMOUNT = r"([0-9][0-9.,]*|\.[0-9]+) ?([a-z]*)"
_PREFIXES = {"k": "kilo", "m": "mega", "g": "giga", "t": "tera", "p": "peta"}
_BYTES = {
    **dict.fromkeys(["b", "byte", "bytes"], 1),
    **{
        name: base**power
        for power, (letter, word) in enumerate(_PREFIXES.items(), 1)
        for base, names in [
            (1000, [f"{letter}b", f"{word}byte", f"{word}bytes"]),
            (1024, [f"{letter}ib", f"{letter}i"]),
        ]
        for name in names
    },
}
_SECONDS = {
    name: seconds
    for names, seconds in [
        ("s sec secs second seconds", 1),
        ("min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w wk wks week weeks", 7 * 86_400),
        ("mo month months", 30 * 86_400),
        ("y yr yrs year years", 365 * 86_400),
    ]
    for name in names.split()
}
_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"]
_TIMES = ["", *(f" %H:%M{s}{zone}" for s in ("", ":%S", ":%S.%f") for zone in ("", "%z"))]


def size(text: str) -> int:
    """Bytes, from such as "500GB" or "1.5 GiB"."""
    match = re.fullmatch(_AMOUNT, _plain(text))
    number, unit = (_number(match[1]), match[2]) if match else (None, "")
    if unit in _PREFIXES:
        raise ValueError(f"{text!r} is ambiguous: write {unit.upper()}B or {unit.upper()}iB")
    if number is None or (unit not in _BYTES and (number or unit)):
        raise ValueError(f"{text!r} is not a size with a unit, such as 500GB or 1.5TiB")
    return int(number * _BYTES.get(unit, 1))


def duration(text: str) -> timedelta:
    """From such as "14d", "2 weeks" or "1h 30min"."""
    plain = re.sub("(?<=[a-z])(, | and )", " ", _plain(text))
    seconds = Fraction()
    parts = re.findall(_AMOUNT, plain)
    units = {unit for _, unit in parts}
    if "m" in units and not {_SECONDS.get(unit) for unit in units} & {1, 3600}:
        raise ValueError(f"{text!r} is ambiguous: write min or months")
    if plain == "0":
        return timedelta()
    if not parts or re.sub(_AMOUNT, "", plain).strip() or units - {*_SECONDS, "m"}:
        raise ValueError(f"{text!r} is not a duration with a unit, such as 14d or 2 weeks")
    for number, unit in parts:
        seconds += _number(number) * _SECONDS["min" if unit == "m" else unit]
    if seconds > 1000 * _SECONDS["year"]:
        raise ValueError(f"{text!r} is more than 1,000 years")
    return timedelta(seconds=float(seconds))


def moment(text: str) -> datetime:
    """From a date, with or without a time, or from a duration ago. No zone means local time."""
    plain = _plain(text)
    now = datetime.now()
    if plain in ("today", "yesterday"):
        day = now.replace(hour=0, minute=0, second=0, microsecond=0)
        return (day - timedelta(days=plain == "yesterday")).astimezone()
    if re.match(r"\d\d?[-/.]\d\d?[-/.]\d", plain):
        raise ValueError(f"{text!r} is ambiguous: put the year first, as in 2027-01-02")
    spelled = re.sub(r"(?<=\d)t(?=\d)", " ", plain.replace(",", ""))
    spelled = re.sub(r" ?(z|utc)$", "+0000", spelled).replace(" +", "+").replace(" -", "-")
    for form in (day + time for day in _DAYS for time in _TIMES):
        with suppress(ValueError, OverflowError):
            return datetime.strptime(spelled, form).astimezone()
    try:
        return now.astimezone() - duration(plain.removesuffix(" ago"))
    except ValueError as error:
        if "ambiguous" in str(error):
            raise
        raise ValueError(f"{text!r} is not a time, such as 2027-01-02, 2 Jan 2027 or 3d") from None


def label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError(f"{text!r} is not NAME=VALUE")
    return name, value


def snapshot_id(text: str) -> str:
    digits = text.strip().lower()
    if not re.fullmatch("[0-9a-f]{4,32}", digits):
        raise ValueError(f"{text!r} is not a snapshot's id: give 4 to 32 of its hex digits")
    return digits


def _plain(text: str) -> str:
    if len(text) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST} characters")
    return " ".join(unicodedata.normalize("NFKC", text).lstrip("\ufeff").lower().split())


def _number(text: str) -> Fraction:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        whole, decimal = text.replace(",", ""), text.replace(",", ".")
        raise ValueError(f"{text!r} is ambiguous: write {whole} or {decimal}")
    grouped = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text)
    try:
        return Fraction(text.replace(",", "" if grouped else "."))
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None
