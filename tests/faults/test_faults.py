"""A short run on each database. `python -m tests.faults run` is the long one."""

import sys

import pytest

from tests.faults import runs
from tests.support import needs
from tests.support.postgres import find_binaries

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="fills disks by Linux's prlimit")


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_promises_hold_under_faults(kind, tmp_path):
    if kind == "postgres":
        needs.package("psycopg")
        needs.program("prlimit")
        if not find_binaries():
            needs.missing("PostgreSQL")
    report = runs.Report()
    runs.run(report, kind, tmp_path, seed=1)
    assert not report.violations, report
    assert report.outcomes["takeovers"], report
    assert any(fault.startswith("reply dropped") for fault in report.faults), report
