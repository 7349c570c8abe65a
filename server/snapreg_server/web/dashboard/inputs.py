"""A page's query string, held to the same limits as a gRPC request."""

import re
from collections.abc import Mapping
from urllib.parse import urlencode

from snapreg._common import limits
from snapreg.errors import InvalidArgument

PAGE_SIZE = 50
_PAGES_BACK = 50  # their tokens must fit in one input


class Inputs:
    def __init__(self, query: Mapping[str, str]) -> None:
        self._query = query
        self._read: dict[str, str] = {}

    def text(self, name: str, most: int = limits.TEXT_BYTES) -> str:
        value = self._query.get(name, "")
        if len(value.encode()) > most:
            raise InvalidArgument(f"{name}: is over the limit of {most:,} bytes")
        if "\0" in value:
            raise InvalidArgument(f"{name}: must not contain NUL")
        self._read[name] = value
        return value

    def required(self, name: str, most: int) -> str:
        if not (value := self.text(name, most)):
            raise InvalidArgument(f"{name}: must not be empty")
        return value

    def page(self, name: str) -> str:
        """Where a list starts. The input also holds where its earlier pages did, to lead back."""
        return self.text(name).rpartition(".")[2]

    def count(self, name: str) -> int:
        value = self.page(name) or "0"
        if not re.fullmatch("[0-9]{1,9}", value):
            raise InvalidArgument(f"{name}: must be a whole number of at most nine digits")
        return int(value)

    def __getitem__(self, name: str) -> str:
        return self._read[name]

    def changed(self, name: str, value: object) -> str:
        """A link to the same page, with one input changed."""
        return "?" + urlencode({k: v for k, v in {**self._read, name: value}.items() if v})

    def onward(self, name: str, start: object) -> str:
        trail = [*filter(None, self[name].split(".")), str(start)]
        return self.changed(name, ".".join(trail[-_PAGES_BACK:]))

    def back(self, name: str) -> str:
        return self.changed(name, self[name].rpartition(".")[0])
