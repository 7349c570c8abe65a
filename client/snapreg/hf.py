"""Opens snapshots as objects of Hugging Face's `datasets`."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from snapreg._keys.digests import digest_json
from snapreg.errors import InvalidArgument

__all__ = ["load"]


def load(data: Any) -> Any:
    """Opens data with `datasets`, which then keeps the caches of `map` out of the snapshot.

    Args:
        data: A directory that `save_to_disk` wrote, or rows: any object with `to_arrow()`.

    Returns:
        A `datasets.Dataset` or `DatasetDict`. It copies no data.

    Raises:
        InvalidArgument: The directory was not written by `save_to_disk`.
    """
    import datasets

    if hasattr(data, "to_arrow"):
        # Without a fingerprint, `datasets` would read every row to make one.
        return datasets.Dataset(data.to_arrow(), fingerprint=secrets.token_hex(8))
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
