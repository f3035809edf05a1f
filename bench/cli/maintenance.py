"""`bench cache` and `bench doctor`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from rich.table import Column
from typer import Option

import bench
from bench.cache import DAYS_KEPT, cache_folder
from bench.cli.options import Names
from bench.cli.output import Json, numbers, print_json, print_rows

if TYPE_CHECKING:
    from bench.maintenance.pruning import CacheEntry

cache = typer.Typer()


@cache.callback(invoke_without_command=True)
def overview(context: typer.Context, json: Json = False) -> None:
    """Show how much room each step takes in the cache; list or prune its entries."""
    if context.invoked_subcommand:
        context.obj = json
        return
    entries = bench.cache_entries()
    if json:
        print_json([entry.model_dump(mode="json") for entry in entries])
        return
    _print_steps(entries)
    print(f"{_total(entries)} in {cache_folder()}")


@cache.command("list")
def listing(context: typer.Context, json: Json = False) -> None:
    """Show every entry, with its size and last use."""
    entries = bench.cache_entries()
    if json or context.obj:
        print_json([entry.model_dump(mode="json") for entry in entries])
        return
    rows = []
    for entry in entries:
        subject = entry.subject if entry.state == "whole" else f"({entry.state})"
        rows.append([entry.step, decimal(entry.bytes), f"{entry.used.astimezone():%Y-%m-%d}", subject])
    print_rows(["Step", numbers("Size"), "Used", "Of"], rows)
    print(_total(entries))


@cache.command()
def prune(
    step: Annotated[
        Names,
        Option(metavar="NAMES", help="Steps with commas, or 'all'. Default: all but tiles and training."),
    ] = None,
    of: Annotated[str | None, Option(metavar="NAME", help="Only those of this dataset or method.")] = None,
    older_than: Annotated[float, Option(metavar="DAYS", help="Since its last use; 0 for any.")] = DAYS_KEPT,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask in a terminal.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would go, and stop.")] = False,
) -> None:
    """Remove damaged entries and those not used lately. A run that needs one computes it again."""
    from bench.maintenance.pruning import PRECIOUS, remove_entries

    doomed = bench.prune_cache(step or (), of=of, older_than=older_than, dry_run=True)
    _print_steps(doomed)
    for entry in (entry for entry in doomed if entry.step in PRECIOUS):
        warning = ", the last copy if its images are gone" if entry.step == "tiles" else ""
        print(f"- {entry.step}: {entry.subject or entry.state}{warning}")
    if not doomed:
        print("Nothing to remove. --older-than 0 takes newer entries, and --step all tiles and training too.")
    elif dry_run:
        print(f"Would remove {_total(doomed)}.")
    else:
        if sys.stdin.isatty() and not yes:
            typer.confirm("Remove them?", abort=True)
        print(f"Removed {_total(remove_entries(doomed))}.")


def doctor(json: Json = False) -> None:
    """Check the device, precision, OpenSlide, disk space and datasets. Exits with 1 on a fault."""
    findings = bench.doctor()
    if json:
        print_json([finding.model_dump() for finding in findings])
    else:
        rows = ([finding.state, finding.subject, finding.text] for finding in findings)
        print_rows(["", "", Column(overflow="fold")], rows, header=False)
    if any(finding.state == "fault" for finding in findings):
        raise typer.Exit(1)


def _print_steps(entries: Sequence["CacheEntry"]) -> None:
    rows = []
    for step in dict.fromkeys(entry.step for entry in entries):
        sizes = [entry.bytes for entry in entries if entry.step == step]
        rows.append([step, f"{len(sizes):,}", decimal(sum(sizes))])
    if rows:
        print_rows(["Step", numbers("Entries"), numbers("Size")], rows)


def _total(entries: Sequence["CacheEntry"]) -> str:
    size = decimal(sum(entry.bytes for entry in entries))
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'} ({size})"
