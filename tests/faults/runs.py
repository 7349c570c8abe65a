"""One run under faults, and its counts."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from tests.faults import aftermath, checker, nemesis
from tests.faults.cluster import Cluster
from tests.support.processes import eventually

_OUTCOMES = {
    ("finalize", "LeaseLost"): "fenced finalizes refused",
    ("delete", "InUse"): "deletes refused",
    ("materialize", "OSError"): "builds that met a full disk",
}


@dataclass
class Report:
    operations: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)

    def add(self, evidence, faults):
        self.faults += faults
        self.violations += checker.violations(evidence)
        for entry in evidence.history:
            if entry["op"] == "event":
                self.outcomes["watch events checked"] += 1
            elif entry["op"] != "closing":
                self.operations[entry["op"]] += 1
            if error := entry.get("error"):
                self.outcomes[_OUTCOMES.get((entry["op"], error), f"{error} errors")] += 1
            for outcome, count in entry.get("outcomes", {}).items():
                self.outcomes[f"directories {outcome} by gc"] += count
        for snapshot, change in zip(evidence.log, evidence.changes, strict=True):
            self.outcomes[f"changes to {change.state}"] += 1
            if change.state == "ABANDONED" and "took over" in snapshot.reason:
                self.outcomes["takeovers"] += 1

    def __str__(self):
        lines = []
        kinds = Counter(kind for kind, _ in self.violations)
        for title, counts in (("operations", self.operations), ("faults", self.faults)):
            lines += [f"{counts.total():,} {title}", *_rows(counts)]
        lines += ["along the way", *_rows(self.outcomes), f"{kinds.total():,} violations"]
        for kind, count in kinds.items():
            examples = [detail for other, detail in self.violations if other == kind][:3]
            lines += [*_rows({kind: count}), *(f"{'':12}{example}" for example in examples)]
        return "\n".join(lines)


def _rows(counts):
    return [f"{count:10,}  {name}" for name, count in sorted(counts.items())]


def run(report, database, directory, seed, seconds=0, sabotage="", small_disk=None):
    """The seed decides what each process tries; the operating system, how they interleave."""
    with Cluster(database, directory, seed, sabotage, small_disk) as cluster:
        cluster.start()
        for unary, blocking in itertools.product((False, True), (True, False)):
            cluster.add_worker(blocking=blocking, unary=unary)
        eventually(lambda: len(list(cluster.registry.list_runs())) >= 4, 60)
        faults = nemesis.strike(cluster, seconds)
        evidence = cluster.finish()
        report.add(evidence, faults)
        # Only now, since it changes the files that the checker has looked at.
        answers = aftermath.ask_again(cluster.backups, cluster.root)
        report.operations["get after a move and a restore"] += len(answers)
        report.violations += checker.after_restores(evidence, answers)
