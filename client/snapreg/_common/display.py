"""Values as people read them, for the command line and the dashboard alike."""

import re
import unicodedata
from datetime import UTC, datetime, timedelta

import humanize

from snapreg.v1.resources_pb2 import Execution, ExecutionState, Progress, Writer
from snapreg.v1.tensorflow_pb2 import DataType, TensorShapeProto

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = [("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)]
_DTYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16"}
_REGION_FLAG = "\N{WAVING BLACK FLAG}[\U000e0061-\U000e007a]{5}\N{CANCEL TAG}"  # as Scotland's
_NOT_PLAIN = re.compile(f"{_REGION_FLAG}|[^ -~]")
# Controls, format characters such as bidi overrides, lone surrogates, and line separators.
_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
_DIGEST = re.compile("([0-9a-fA-F]{12})[0-9a-fA-F]{20,}")


def printable(text: str) -> str:
    r"""Spells out, as in `\x1b`, each character that would act instead of showing."""
    return _NOT_PLAIN.sub(_visible, text)


def _visible(match: re.Match[str]) -> str:
    character = match[0]
    if _shows(character[0]):
        return character
    if character in _JOINERS:  # part of the spelling in Persian and Indic scripts, and of emoji
        around = match.string[max(0, match.start() - 1) : match.end() + 1]
        if any(_shows(neighbour) and not neighbour.isascii() for neighbour in around):
            return character
    return character.encode("unicode_escape").decode()


def _shows(character: str) -> bool:
    return unicodedata.category(character) not in _UNSEEN


def lines(text: str) -> list[str]:
    """Splits a text such as an error. Even an empty one gives one line."""
    return re.split("\r?\n", text.strip().expandtabs(4))


def short_hash(graph_hash: str) -> str:
    """Cuts only digests, since a key that somebody spelt out may differ at its very end."""
    return _DIGEST.sub(r"\1…", graph_hash)


def percent(part: int, whole: int) -> str:
    """Rounded, but "0%" means none and "100%" all."""
    rounded = (200 * part + whole) // (2 * whole)
    return f"{min(99, max(1, rounded)) if 0 < part < whole else rounded}%"


def size(count: float) -> str:
    """Bytes in decimal units: "1.5 GB"."""
    return humanize.naturalsize(count).replace("Bytes", "B").replace("Byte", "B")


def duration(microseconds: float) -> str:
    """In its two largest units: "2 h 5 min"."""
    seconds = max(0, int(microseconds // 1_000_000))
    if not seconds:
        return f"{max(0, int(microseconds // 1000))} ms" if microseconds >= 1000 else "0 s"
    parts: list[tuple[int, str]] = []
    for unit, length in _UNITS:
        count, seconds = divmod(seconds, length)
        if count or parts:
            parts.append((count, unit))
    return " ".join(f"{count:,} {unit}" for count, unit in parts[:2] if count)


def age(at: int, now: int) -> str:
    """Both in microseconds since 1970: "3 minutes ago". An unset time is "never"."""
    if not at:
        return "never"
    if now - at < 1_000_000:  # also when the clocks disagree
        return "just now"
    return f"{humanize.naturaldelta((now - at) / 1e6)} ago"


def moment(at: int) -> str:
    """Microseconds since 1970 as a date in UTC."""
    try:
        return f"{_EPOCH + timedelta(microseconds=at):%Y-%m-%d %H:%M:%S} UTC"
    except OverflowError:  # a record's timestamp is stored as it comes
        return f"{at} microseconds since 1970"


def progress(done: Progress) -> str:
    """Such as "250 of 1,000 elements (25%), 1.5 GB"; empty until the writer reports."""
    parts = []
    if total := done.total_elements:
        parts.append(f"{done.elements:,} of {total:,} elements ({percent(done.elements, total)})")
    elif done.elements:
        parts.append(f"{done.elements:,} element{'s' * (done.elements != 1)}")
    if done.bytes:
        parts.append(size(done.bytes))
    return ", ".join(parts)


def last_progress(writer: Writer, now: int) -> str:
    """A heartbeat shows only that the process runs. This shows whether its build moves."""
    return f"last progress {age(writer.progressed_at, now)}" if writer.progressed_at else ""


def liveness(execution: Execution) -> str:
    return ExecutionState.Name(execution.state).removeprefix("EXECUTION_STATE_").lower()


def dtype_name(dtype: DataType.ValueType) -> str:
    """As TensorFlow's Python spells it. A type newer than ours shows its number."""
    if dtype not in DataType.values():
        return f"dtype {dtype}"
    base, ref, _ = DataType.Name(dtype).removeprefix("DT_").lower().partition("_ref")
    return _DTYPE_ALIASES.get(base, base) + ref


def shape(dimensions: TensorShapeProto) -> str:
    """Such as "[?, 128]"."""
    if dimensions.unknown_rank:
        return "[...]"
    return f"[{', '.join('?' if dim.size < 0 else str(dim.size) for dim in dimensions.dim)}]"
