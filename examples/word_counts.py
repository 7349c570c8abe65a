"""A job without TensorFlow. Start `snapreg-server serve`, then run it as often as you like.

    python examples/word_counts.py ROOT FILE...

The words are counted once, and again only if a file, an argument or the code changes.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import snapreg

root, *files = sys.argv[1:]


@snapreg.cached(root, name="word-counts")
def word_counts(directory, files, shortest=4):
    counts = Counter()
    for done, file in enumerate(files, 1):
        words = Path(file).read_text("utf-8-sig").lower().split()
        counts.update(word for word in words if len(word) >= shortest)
        snapreg.report_progress(done, total=len(files))
    Path(directory, "counts.json").write_text(json.dumps(counts))


counts = Counter(json.loads(Path(word_counts(files), "counts.json").read_text()))
print(counts.most_common(3))
