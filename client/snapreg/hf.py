"""Opens snapshots as objects of Hugging Face's `datasets`."""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from snapreg._keys.digests import digest_json
from snapreg._rows.reading import Rows
from snapreg.errors import InvalidArgument

__all__ = ["load"]


def load(data: Any) -> Any:
    """Opens data with `datasets`, which then keeps the caches of `map` out of the snapshot.

    Args:
        data: A directory that `save_to_disk` wrote, or what `snapreg.rows` returned.

    Returns:
        A `datasets.Dataset` or `DatasetDict`. It copies no data.

    Raises:
        InvalidArgument: The directory was not written by `save_to_disk`.
    """
    import datasets

    if isinstance(data, Rows):
        return _load_rows(data)
    top = Path(data.local() if hasattr(data, "local") else data).absolute()
    if not any((top / name).exists() for name in ("state.json", "dataset_dict.json")):
        raise InvalidArgument(f"{top} holds nothing that save_to_disk wrote")
    # `datasets` puts a cache beside the file that it came from, so it is given links.
    files = sorted(path for path in top.rglob("*") if path.is_file())
    identity = digest_json([(str(path), path.stat().st_mtime_ns) for path in files])
    links = Path(datasets.config.HF_DATASETS_CACHE, "snapreg", identity[:32])
    for path in files:
        link = links / path.relative_to(top)
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(path, link)
    return datasets.load_from_disk(str(links))


def _load_rows(rows: Rows) -> Any:
    """As a table on disk, or `datasets` would keep what `map` makes in memory, and pickle it all.

    Such a table pickles as one file and the calls to repeat on it. Here the file is empty and lies
    where the caches should, and the first call puts the rows in its place.
    """
    import datasets
    import pyarrow as pa

    table, identity = rows.to_arrow(), rows.snapshot.content_digest[:32]
    empty = Path(datasets.config.HF_DATASETS_CACHE, "snapreg", identity, "empty.arrow")
    if not empty.exists():
        empty.parent.mkdir(parents=True, exist_ok=True)
        draft = empty.with_name(secrets.token_hex(8))
        pa.ipc.new_stream(str(draft), pa.schema([])).close()
        draft.replace(empty)
    replays: list[Any] = [("from_batches", (_Batches(rows), table.schema), {})]
    mapped = datasets.table.MemoryMappedTable(table, str(empty), replays)
    return datasets.Dataset(mapped, fingerprint=identity)  # or it would read every row for one


class _Batches:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        yield from self._rows.to_arrow().to_batches()

    def __deepcopy__(self, memo: object) -> _Batches:
        return self
