"""python -m benchmarks [SUITE [NAME ...]]: prints Markdown tables. With no suite, runs them all."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SUITES = ("registry", "scale", "crowds", "stalls", "datasets", "keys", "rows", "builds", "tools")

if __name__ == "__main__":
    os.environ["NO_GCE_CHECK"] = "true"
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not sys.argv[1:]:
        for suite in SUITES:  # each in a process of its own, so that none weighs on the next
            subprocess.run([sys.executable, "-m", "benchmarks", suite], check=True)
    elif sys.argv[1] in SUITES:
        # Not the system's temporary directory, which may be in memory and so skip every fsync.
        with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=".") as directory:
            suite = importlib.import_module(f"benchmarks.{sys.argv[1]}")
            suite.main(Path(directory).resolve(), sys.argv[2:])
    else:
        sys.exit(f"The suites are {', '.join(SUITES)}.")
