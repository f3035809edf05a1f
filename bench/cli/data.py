"""`bench data`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

import bench
from bench.cli.output import Json, print_json, stdout

app = typer.Typer(help="Add datasets and look at them.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="One of `bench list datasets`, or a Python file that defines one.")]


@app.command()
def add(name: Name, path: Annotated[Path, typer.Argument(help="The folder that holds it.")]) -> None:
    """Check every image of a dataset on disk and remember its folder. Nothing is copied."""
    bench.add_dataset(name, path)
    info(name)


@app.command()
def info(name: Name, json: Json = False) -> None:
    """Show a dataset's tiles by class and split, its licence and its citation."""
    summary = bench.describe_dataset(name)
    if json:
        print_json(summary.model_dump(mode="json"))
        return
    console, about = stdout(), summary.info
    groups = f"{summary.groups:,} {about.group_kind}s" if summary.groups else "no patient or slide ids"
    console.print(f"{summary.name}: {summary.tiles:,} tiles of {about.disease} ({about.organ}), {groups}\n")
    table = Table("Class", box=None, pad_edge=False)
    for split in summary.splits:
        table.add_column(split, justify="right")
    for label in summary.classes:
        table.add_row(label, *(f"{counts[label]:,}" for counts in summary.classes_by_split.values()))
    table.add_row("All", *(f"{count:,}" for count in summary.splits.values()), style="bold")
    console.print(table)
    console.print(f"\nLicence: {about.licence}\nCite: {about.citation}")
    if summary.copies_of_test_tiles:
        console.print(
            f"{summary.copies_of_test_tiles:,} training tiles are copies of test tiles; runs leave them out."
        )
    for caveat in summary.caveats:
        console.print(caveat)
