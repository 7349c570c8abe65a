"""The file that says what a directory of blocks holds. It is written last."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from snapreg._storage.base import Root
from snapreg.errors import Damaged, Error
from snapreg.tf import _private as private
from snapreg.tf._blocks.columns import columns_of

FORMAT = "snapreg-blocks/1"
_NAME = "blocks.json"


@dataclass(frozen=True)
class Manifest:
    """docs/block-format.md describes the fields."""

    id: str
    compression: str
    num_elements: int
    digest: str
    files: list[dict[str, Any]]
    columns: list[dict[str, Any]]
    element_spec: str
    dict_keys: list[list[str]]

    def spec(self) -> Any:
        spec = private.decode_spec(base64.b64decode(self.element_spec))
        return _order_dicts(spec, iter(self.dict_keys))

    def save(self, directory: str) -> None:
        fields = {"format": FORMAT, **asdict(self)}
        text = json.dumps({**fields, "checksum": _checksum(fields)}, indent=1)
        Path(directory, _NAME).write_text(text)

    @classmethod
    def load(cls, directory: Root) -> Manifest:
        location = f"{directory.uri}/{_NAME}"
        try:
            fields = json.loads(directory.read(_NAME))
        except FileNotFoundError as error:
            raise Damaged(f"{location} is missing.") from error
        except ValueError as error:
            raise Damaged(f"{location} is damaged: it is not JSON.") from error
        # Every version keeps this checksum, so that damage is never taken for a newer format.
        if not isinstance(fields, dict) or fields.pop("checksum", None) != _checksum(fields):
            raise Damaged(f"{location} is damaged: its checksum does not match.")
        if (found := fields.pop("format")) != FORMAT:
            raise Error(
                f"{directory.uri} is in format {found!r}, but this snapreg reads {FORMAT!r}. "
                "Upgrade snapreg."
            )
        return cls(**fields)


def describe(spec: Any) -> dict[str, Any]:
    """The fields of a manifest that follow from the element spec."""
    return {
        "columns": [{"dtype": c.dtype.name, "stacked": c.stacked} for c in columns_of(spec)],
        "element_spec": base64.b64encode(private.encode_spec(spec)).decode(),
        "dict_keys": list(_dict_keys(spec)),
    }


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _dict_keys(spec: Any) -> Iterator[list[str]]:
    """The keys of each dict, depth first. TensorFlow's encoding forgets their order."""
    if isinstance(spec, Mapping):
        yield list(spec)
        spec = tuple(spec.values())
    if isinstance(spec, tuple):
        for child in spec:
            yield from _dict_keys(child)


def _order_dicts(spec: Any, keys: Iterator[list[str]]) -> Any:
    if isinstance(spec, Mapping):
        return {key: _order_dicts(spec[key], keys) for key in next(keys)}
    if isinstance(spec, tuple):
        children = [_order_dicts(child, keys) for child in spec]
        return type(spec)(*children) if hasattr(spec, "_fields") else tuple(children)
    return spec
