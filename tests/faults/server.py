"""`snapreg-server`, on a SQLite whose wall clock is wrong by the seconds written in a file."""

import sys
from pathlib import Path

from snapreg_server import cli
from snapreg_server.store.dialects import Sqlite
from tests.faults.sabotage import BREAKS
from tests.support.clocks import with_wrong_clock

if __name__ == "__main__":
    error, sabotage = Path(sys.argv.pop(1)), sys.argv.pop(1)
    Sqlite.connect = with_wrong_clock(lambda: float(error.read_text()))
    if sabotage:
        BREAKS[sabotage][0]()
    cli.main()
