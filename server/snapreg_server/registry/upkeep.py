"""What the registry does unasked: prove that it is up, and let old things go."""

from snapreg._common import limits
from snapreg_server.registry import leases
from snapreg_server.registry.executions import close
from snapreg_server.store import executions, history, part_plans, runs, status
from snapreg_server.store.session import SECOND
from snapreg_server.store.transaction import Transaction

DAY = 86_400 * SECOND

LAPSED_EXECUTIONS = DAY
REQUEST_IDS = DAY
EVENTS = 7 * DAY
PART_PLANS = 7 * DAY
ENDED_EXECUTIONS = 30 * DAY
MEMORY_TIMELINES = 90 * DAY


def resume(tx: Transaction) -> None:
    """A start may follow an outage too short to notice, so it always extends the leases."""
    if tx.status.skew < 0:  # the time is about to jump ahead, which is no silence of any job's
        executions.shift_renewals(tx, -tx.status.skew)
    status.adopt_wall_clock(tx.status, tx.clock)
    tx.resume()


def stay_alive(tx: Transaction) -> None:
    # With no lease to protect, an idle registry need not keep its disk busy.
    if executions.any_open(tx):
        tx.touch()


def sweep(tx: Transaction) -> bool:
    """Does a bounded piece of the work, and says whether more is left."""
    now = tx.status.now
    silent = sorted(executions.unrenewed(tx, now - LAPSED_EXECUTIONS))  # alike on both databases
    gone = [lease for lease in silent if leases.time_left(lease, tx.status) <= 0][: limits.BATCH]
    for lease in gone:
        close(tx, lease, "its process was silent for a day")
    part_plans.forget(tx, now - PART_PLANS)
    counts = (
        len(gone),
        history.forget_answers(tx, now - REQUEST_IDS),
        history.forget_events(tx, now - EVENTS),
        executions.forget_ended(tx, now - ENDED_EXECUTIONS),
        runs.forget_timelines(tx, now - MEMORY_TIMELINES),
    )
    return limits.BATCH in counts
