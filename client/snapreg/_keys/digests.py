"""The two digests that keys are made of."""

import hashlib
import json
from typing import Any

import xxhash


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def digest_json(value: object) -> str:
    """The SHA-256 of lists, strings and numbers."""
    return digest_text(json.dumps(value))


def digest_bytes(data: Any) -> str:
    """For bulk data, which SHA-256 would read more slowly than a disk does."""
    return xxhash.xxh3_128_hexdigest(data)
