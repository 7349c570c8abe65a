"""snapreg's own checksum of a file."""

from collections.abc import Iterable, Iterator

import xxhash

PREFIX = "xxh3:"


def of_chunks(chunks: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return PREFIX + digest.hexdigest()


def of_file(name: str) -> str:
    return of_chunks(_chunks(name))


def _chunks(name: str) -> Iterator[bytes]:
    with open(name, "rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            yield chunk
