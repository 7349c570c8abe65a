"""A snapshot's own directory. docs/formats.md describes it."""

import hashlib
import json
import re
from collections.abc import Iterable

from snapreg._common import limits
from snapreg._storage.base import Root
from snapreg._storage.sealed import DATA as DATA
from snapreg._storage.sealed import DESCRIPTION as DESCRIPTION
from snapreg._storage.sealed import DIRECTORY as DIRECTORY
from snapreg._storage.sealed import VIEW as VIEW
from snapreg.errors import Damaged, Error
from snapreg.v1.resources_pb2 import File, Snapshot

LAYOUT = "snapreg-directory/1"
READS = "reads.json"  # what its build read, if its key holds code
# Marks: empty files beside the data.
COMPLETE = "COMPLETE"  # the registry finalized it, and no collection has begun
DELETING = "DELETING"  # a collection has begun; it counts only while COMPLETE is missing
RETIRED = "RETIRED"  # somebody invalidated it
SUSPECT = "SUSPECT"  # a file had other contents, so sizes and stamps prove nothing
CHECKED = "CHECKED-"  # and a digest of stamps: the files had their checksums with those stamps
MARK = re.compile(f"{COMPLETE}|{DELETING}|{RETIRED}|{SUSPECT}|{CHECKED}[0-9a-f]+")
UNREGISTERED = "unregistered-"
UNREGISTERED_NOTE = "it belongs to a job that went on without the registry"

_DIGESTED = "sha256:"


def graph_hash_of(key: str) -> str:
    """A key stands for itself if the registry can store it, and is replaced by a digest if not."""
    if not isinstance(key, str):
        raise TypeError(f"a key is a string, not {type(key).__name__}; see snapreg.make_key")
    data = key.encode(errors="surrogatepass")
    if 0 < len(data) <= limits.KEY_BYTES and key.isprintable() and not key.startswith(_DIGESTED):
        return str(key)
    return _DIGESTED + hashlib.sha256(data).hexdigest()


def directory_of(snapshot: Snapshot) -> str:
    """Where `materialize` puts an attempt. The hash's start is only there to help people."""
    named = DIRECTORY.fullmatch(snapshot.path.removesuffix(f"/{DATA}"))
    if named and snapshot.id == adopted_id(named["id"], snapshot.volume):
        return named[0]
    return f"{re.sub('[^0-9A-Za-z]', '_', snapshot.record.graph_hash[:24])}-{snapshot.id}"


def adopted_id(own_id: str, volume: str) -> str:
    """The id that import gives a directory whose own is abandoned, or is on another volume."""
    return hashlib.sha256(f"{own_id} {volume}".encode()).hexdigest()[:32]


def data_of(snapshot: Snapshot) -> str:
    return f"{directory_of(snapshot)}/{DATA}"


def is_ours(snapshot: Snapshot) -> bool:
    """Whether a finished snapshot was made by `materialize`, not imported or merely registered."""
    return snapshot.path == data_of(snapshot)


def describe(root: Root, snapshot: Snapshot) -> None:
    from google.protobuf.json_format import MessageToDict

    fields = MessageToDict(snapshot, preserving_proto_field_name=True)
    text = json.dumps({"layout": LAYOUT, "snapshot": fields})
    root.create(f"{directory_of(snapshot)}/{DESCRIPTION}", text.encode())


def description(root: Root, directory: str) -> Snapshot:
    """What a directory says of itself, file list included."""
    from google.protobuf.json_format import ParseDict, ParseError

    path = f"{directory}/{DESCRIPTION}"
    try:
        fields = json.loads(root.read(path))
        if (layout := fields["layout"]) != LAYOUT:
            raise Error(
                f"{root.uri}/{path} has layout {layout!r}, not {LAYOUT!r}. Upgrade snapreg."
            )
        # protobuf writes standard base64, but reads it as URL-safe, of which Python 3.15 warns.
        match fields["snapshot"]:
            case {"metadata": {"element_spec": str(spec)} as metadata}:
                metadata["element_spec"] = spec.replace("+", "-").replace("/", "_")
        snapshot = ParseDict(fields["snapshot"], Snapshot(), ignore_unknown_fields=True)
    except (
        FileNotFoundError,
        ValueError,
        LookupError,
        TypeError,
        ParseError,
        RecursionError,
        SystemError,  # protobuf's, for a field name that is not valid Unicode
    ) as error:
        raise Damaged(f"{root.uri}/{path} is missing or damaged ({error})") from error
    if directory_of(snapshot) != directory or not is_ours(snapshot):
        raise Damaged(f"{root.uri}/{path} describes another directory")
    return snapshot


def content_digest(files: Iterable[File]) -> str:
    """Equal for equal files, wherever they lie."""
    listed = sorted((file.path, file.size, file.checksum) for file in files)
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()


def has_mark(root: Root, directory: str, name: str) -> bool:
    return root.exists(f"{directory}/{name}")


def add_mark(root: Root, directory: str, name: str, *, durable: bool = True) -> bool:
    """Says whether it is there now. A job may be allowed only to read, and must still go on."""
    try:
        root.create(f"{directory}/{name}", durable=durable)
    except OSError:
        return False
    return True
