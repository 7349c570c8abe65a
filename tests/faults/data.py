"""The datasets that jobs make. A key decides every byte, so any reader can check them."""

import random
from pathlib import Path

KEYS = [f"data{n}" for n in range(4)]


def files_of(key):
    chance = random.Random(key)
    return {f"part{n}": chance.randbytes(chance.randrange(2000, 9000)) for n in range(3)}


def flaw(key, directory):
    """What is wrong with a copy of the key's data, if anything."""
    try:
        found = {file.name: file.read_bytes() for file in Path(directory).iterdir()}
    except OSError as error:
        return str(error)
    sizes = {name: len(content) for name, content in found.items()}
    return None if found == files_of(key) else f"{directory} holds other data: {sizes}"
