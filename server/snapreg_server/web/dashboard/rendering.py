"""The templates' environment. Whatever a template prints is escaped and made visible."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any
from urllib.parse import quote_plus

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from snapreg._common import display, limits, parts
from snapreg._common.states import state_name
from snapreg.v1.tensorflow_pb2 import DataType

Context = dict[str, Any]


def render(template: str, context: Context) -> str:
    return _environment.get_template(template).render(context)


def _visible(value: object) -> object:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return value if value.isascii() and value.isprintable() else display.printable(value)


def _url(page: str, **query: str) -> str:
    [(name, value)] = query.items()
    return f"{page}?{name}={quote_plus(value)}"


def _as_typed(text: str) -> Markup:
    """For a form's field, which must send back what it was given."""
    return Markup(re.sub("[^ -~]", lambda match: f"&#{ord(match[0])};", escape(text)))


def _dtypes(dtypes: Iterable[DataType.ValueType]) -> str:
    """Repeats are counted, since an element may have thousands of components."""
    stretches = ((display.dtype_name(dtype), len(list(same))) for dtype, same in groupby(dtypes))
    return ", ".join(
        f"{n:,} \N{MULTIPLICATION SIGN} {name}" if n > 1 else name for name, n in stretches
    )


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals.update(top="", url=_url, BATCH=limits.BATCH, WHOLE_FORMAT=parts.WHOLE_FORMAT)
_environment.filters.update(
    age=display.age,
    as_typed=_as_typed,
    dtype=display.dtype_name,
    dtypes=_dtypes,
    duration=display.duration,
    last_progress=display.last_progress,
    lines=display.lines,
    liveness=display.liveness,
    moment=display.moment,
    number="{:,}".format,
    percent=display.percent,
    picture=parts.picture,
    progress=display.progress,
    shape=display.shape,
    short_hash=display.short_hash,
    size=display.size,
    size_with_parts=parts.size_with_parts,
    state=state_name,
    tally=parts.tally,
)
