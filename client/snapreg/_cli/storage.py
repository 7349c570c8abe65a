"""`import`, `verify` and `gc`: the commands that look at files."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict
from datetime import timedelta
from os.path import commonprefix
from typing import TYPE_CHECKING

import click

from snapreg._cli import exits, options, output
from snapreg._client import Client
from snapreg._common import display, values

if TYPE_CHECKING:
    from snapreg._datasets.findings import Finding


@options.command("import")
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False)
)
def import_(registry: Client, as_json: bool, paths: Sequence[str]) -> None:
    """Register the snapshots that are already on disk.

    It finds snapreg's own, and those of TensorFlow's snapshot(), save() and distributed_save().
    It changes no data, and running it again adds nothing.
    """
    from snapreg.files.importing import import_paths

    findings = import_paths(registry, paths)
    _report(findings, as_json, unlisted=["known"])
    _exit(findings)


@options.command()
@click.argument("root", type=click.Path(readable=False))
@click.option("--deep", is_flag=True, help="Read every file, not only those whose time changed.")
def verify(registry: Client, as_json: bool, root: str, deep: bool) -> None:
    """Check a root's files, and invalidate damaged snapshots."""
    from snapreg.files import verification

    findings = verification.verify(registry, root, deep=deep)
    _report(findings, as_json, unlisted=["whole"])
    _exit(findings)


@options.command()
@click.argument("root", type=click.Path(readable=False))
@click.option(
    "--unused-for",
    type=values.duration,
    metavar="DURATION",
    help="Also delete finalized snapshots unused for this long, such as 14d.",
)
@click.option(
    "--max-size",
    type=values.size,
    metavar="SIZE",
    help="Also delete the least recently used until the rest fit, such as 500GB.",
)
@click.option("--yes", is_flag=True, help="Delete. Without it, only the plan is printed.")
def gc(
    registry: Client,
    as_json: bool,
    root: str,
    unused_for: timedelta | None,
    max_size: int | None,
    yes: bool,
) -> None:
    """Delete abandoned, duplicate, invalid and unused snapshots.

    It spares what is pinned, being written or labelled `keep`, and all that snapreg did not write.
    """
    from snapreg.files import collection

    plan = collection.plan(registry, root, unused_for=unused_for, max_size=max_size)
    findings = collection.collect(registry, plan) if yes else plan.findings
    _report(findings, as_json, unlisted=["kept"])
    stays = sum(
        f.bytes for f in findings if f.outcome in ("kept", "spared", "recover", "recovered")
    )
    if max_size is not None and stays > max_size:
        output.note(f"What is spared keeps it over --max-size, at {display.size(stays)}.")
    if any(finding.outcome in ("delete", "recover") for finding in findings):
        output.note("This is the plan, and nothing was deleted. Add --yes to carry it out.")
    _exit(findings)


def _report(findings: list[Finding], as_json: bool, unlisted: Collection[str]) -> None:
    counts, sizes = Counter(f.outcome for f in findings), Counter[str]()
    for finding in findings:
        sizes[finding.outcome] += finding.bytes
    if as_json:
        totals = {name: {"count": count, "bytes": sizes[name]} for name, count in counts.items()}
        output.document({"findings": list(map(asdict, findings)), "totals": totals})
        return
    listed = [f for f in findings if f.outcome not in unlisted or f.detail]
    if listed:
        _list(listed)
    summary = (
        f"{count:,} {'to ' * (name in ('delete', 'recover'))}{name}"
        + (f" ({display.size(sizes[name])})" if sizes[name] else "")
        for name, count in sorted(counts.items())
    )
    click.secho(", ".join(summary) or "No snapshots found.", bold=True)


def _list(findings: list[Finding]) -> None:
    """Paths are long and must stay whole, so these are lines under their common directory."""
    top = commonprefix([finding.uri for finding in findings])  # noqa: RUF071 (URLs too)
    top = top[: top.rfind("/") + 1]
    output.line(f"In {top}")
    for finding in sorted(findings, key=lambda finding: finding.outcome):
        size = display.size(finding.bytes) if finding.bytes else ""
        click.echo(f"{output.coloured(finding.outcome, 10)} {size:>8}  ", nl=False)
        output.line(finding.uri.removeprefix(top))
        name = finding.name and f"{finding.name}: "
        output.line(f"{'':21}{name}{finding.detail or f'graph hash {finding.graph_hash}'}")
    output.line()


def _exit(findings: list[Finding]) -> None:
    outcomes = {finding.outcome for finding in findings}
    code = exits.FAILED if "failed" in outcomes else exits.NO if "damaged" in outcomes else 0
    click.get_current_context().exit(code)


COMMANDS = [import_, verify, gc]
