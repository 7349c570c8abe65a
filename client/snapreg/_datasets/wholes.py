"""What a dataset in parts stores: a list of its parts, each a snapshot in the same root."""

import json
import os
from collections.abc import Sequence

from snapreg._common.parts import WHOLE_FORMAT
from snapreg._datasets import layout
from snapreg._storage.base import Root
from snapreg.errors import Damaged
from snapreg.v1.resources_pb2 import Snapshot

PARTS = "parts.json"


def is_whole(snapshot: Snapshot) -> bool:
    return snapshot.format == WHOLE_FORMAT and layout.is_ours(snapshot)


def write(directory: str, parts: Sequence[Snapshot]) -> None:
    """Takes the parts with their file lists, so that reuse need not ask the registry for them."""
    listed = [
        {
            "path": part.path,
            "key": part.record.graph_hash,
            "format": part.format,
            "elements": part.record.num_elements,
            "content_digest": part.content_digest,
            "files": [[f.path, f.size, f.checksum, f.stamp] for f in part.files],
        }
        for part in parts
    ]
    with open(os.path.join(directory, PARTS), "w") as file:
        file.write(json.dumps({"format": WHOLE_FORMAT, "parts": listed}))


def read(root: Root, whole: Snapshot) -> list[Snapshot]:
    """The parts in order, with their file lists."""
    inputs, parts = set(whole.inputs), []
    try:
        for listed in json.loads(root.read(f"{whole.path}/{PARTS}"))["parts"]:
            part = Snapshot(
                path=listed["path"],
                uri=f"{root.uri}/{listed['path']}",
                volume=whole.volume,
                format=listed["format"],
                content_digest=listed["content_digest"],
                finalized_at=whole.finalized_at,
            )
            part.record.graph_hash, part.record.num_elements = listed["key"], listed["elements"]
            for path, size, checksum, stamp in listed["files"]:
                part.files.add(path=path, size=size, checksum=checksum, stamp=stamp)
            part.id = _id_of(part, inputs)
            if not layout.is_ours(part):
                raise ValueError(f"{part.path!r} is no snapshot's directory")
            parts.append(part)
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"{PARTS!r} is missing or damaged ({error})") from error
    return parts


def _id_of(part: Snapshot, inputs: set[str]) -> str:
    """In a copy of a root, it is not the id in its directory's name."""
    own = part.path.removesuffix(f"/{layout.DATA}")[-32:]
    if own not in inputs and (adopted := layout.adopted_id(own, part.volume)) in inputs:
        return adopted
    return own
