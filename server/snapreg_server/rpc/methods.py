"""Which rule answers which RPC."""

from collections.abc import Awaitable, Callable
from typing import Any

from snapreg_server.registry import activity, claims, executions, queries, records, retirement, runs
from snapreg_server.registry.core import Deferred, Registry
from snapreg_server.registry.retries import Answer
from snapreg_server.store import search
from snapreg_server.store.session import Session
from snapreg_server.store.transaction import Transaction

# Takes the request, and whether it is large enough that its work belongs off the event loop.
Handler = Callable[[Any, bool], Awaitable[Answer | Deferred]]


def handlers(registry: Registry) -> dict[str, Handler]:
    """Every unary RPC."""

    def query(rule: Callable[[Session, Any], Answer], slow: Callable[[Any], bool]) -> Handler:
        read = registry.database.read
        return lambda request, _: read(lambda db: rule(db, request), heavy=slow(request))

    def mutation(
        rule: Callable[[Transaction, Any], Answer], *, urgent: bool = False, slow: bool = False
    ) -> Handler:
        return lambda request, large: registry.mutate(
            rule, request, urgent=urgent, heavy=slow or large
        )

    def always(request: Any) -> bool:
        return True

    return {
        "RegisterSnapshots": lambda request, large: registry.mutate_with_files(
            records.register, request, request.snapshots, heavy=large
        ),
        "FinalizeSnapshot": lambda request, large: registry.mutate_with_files(
            records.finalize, request, [request], heavy=large
        ),
        "LookupByGraphHash": lambda request, _: registry.lookup(request),
        "BatchLookupByGraphHash": lambda request, _: registry.lookup_many(request),
        "GetSnapshot": lambda request, _: registry.get(request),
        "ListSnapshots": query(queries.list_snapshots, search.may_scan),
        "StartExecution": mutation(executions.start),
        "Heartbeat": mutation(executions.heartbeat, urgent=True),
        "EndExecution": mutation(executions.end, slow=True),
        "ReleasePins": mutation(executions.release_pins),
        "ClaimSnapshot": lambda request, _: registry.claim(request),
        "UndoReuse": mutation(claims.undo_reuse),
        "AbortSnapshot": mutation(retirement.abort),
        "InvalidateSnapshot": mutation(retirement.invalidate, slow=True),
        "DeleteSnapshot": mutation(retirement.delete),
        "RecoverSnapshot": mutation(retirement.recover),
        "RelocateSnapshots": mutation(records.relocate, slow=True),
        "PutResourceHandles": mutation(runs.put_handles),
        "ListResourceHandles": query(runs.list_handles, always),
        "ReportMemory": mutation(runs.report_memory, slow=True),
        "GetRun": query(runs.get, always),
        "ListRuns": query(runs.list_runs, always),
        "GetStatus": query(activity.get_status, always),
        "GetTime": query(queries.get_time, lambda request: False),
    }
