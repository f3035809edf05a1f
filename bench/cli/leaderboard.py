"""`bench leaderboard`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import bench
from bench.cli.options import Overwrite

app = typer.Typer()
OUT = Path("leaderboard")


@app.callback(invoke_without_command=True)
def render(
    context: typer.Context,
    results: Annotated[
        Path | None,
        Option(metavar="DIR", help="The records. Default: OUT/records if it exists, else results."),
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="The leaderboard's folder.")] = OUT,
    check: Annotated[bool, Option("--check", help="Write nothing; exit 1 if the pages are stale.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Render records as Markdown, HTML, CSV and LaTeX. Synthetic ones are left out."""
    context.obj = out, overwrite
    if context.invoked_subcommand:
        if results or check:
            raise bench.BenchError("`add` takes neither --results nor --check. Write `add RESULTS`.")
    elif not check:
        print(bench.write_leaderboard(results, out, overwrite=overwrite))
    elif stale := bench.stale_pages(results, out):
        print(*(f"Stale: {path}" for path in stale), "Run the command without --check.", sep="\n")
        raise typer.Exit(1)
    else:
        print(f"The pages in {out} are up to date.")


@app.command()
def add(
    context: typer.Context,
    results: Annotated[Path, Argument(metavar="RESULTS", help="The --out folder of a `bench run`.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help=f"The leaderboard's folder. Default: {OUT}.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Validate records, copy them into the leaderboard and render its pages."""
    outer_out, outer_overwrite = context.obj
    out = out or outer_out
    bench.add_to_leaderboard(results, out, overwrite=overwrite or outer_overwrite)
    print(out / "README.md")
