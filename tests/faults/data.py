"""The datasets that jobs make. A key decides every byte, so any reader can check them."""

import os
import random
from pathlib import Path

KEYS = [f"data{n}" for n in range(4)]
CORPORA = [[1, 2, 3], [2, 3, 4, 5]]  # the inputs of datasets in parts, which share two


def files_of(key):
    chance = random.Random(key)
    return {f"part{n}": chance.randbytes(chance.randrange(2000, 9000)) for n in range(3)}


def write(key, directory, after_each=lambda: None):
    for name, content in files_of(key).items():
        Path(directory, name).write_bytes(content)
        after_each()


def rows_of(number):
    for row in range(number):
        yield {"input": number, "text": str(row) * 500}


def flaw_of_rows(inputs, rows):
    found, due = list(rows), [row for number in inputs for row in rows_of(number)]
    return None if found == due else f"{inputs} gave the rows of {[r['input'] for r in found]}"


def flaw(key, directory):
    """What is wrong with a copy of the key's data, if anything."""
    try:
        found = {name: Path(directory, name).read_bytes() for name in os.listdir(directory)}
    except OSError as error:
        return str(error)
    sizes = {name: len(content) for name, content in found.items()}
    return None if found == files_of(key) else f"{directory} holds other data: {sizes}"
