"""`bench show`, `bench compare`, `bench errors` and `bench leaderboard`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import bench
from bench.cli.options import RESULTS, Names, Overwrite
from bench.cli.output import Json, Verbose, numbers, print_json, print_rows, stdout

leaderboard = typer.Typer()
OUT = Path("leaderboard")
Choice = Annotated[str | None, Option(metavar="NAME", help="Chooses among several records.")]


def show(
    results: Annotated[Path, Option(metavar="DIR", help="The records.")] = RESULTS,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show the tables of saved records, pooled over their seeds and ranked."""
    from bench.results.terminal import print_boards

    records = bench.read_results(results)
    if not records:
        raise bench.BenchError(f"{results} holds no records. Make some with `bench run`.")
    if json:
        print_json(records.pooled())
    else:
        print_boards(stdout(), records, wide=True, verbose=verbose)


def compare(
    a: Annotated[str, Argument(metavar="A", help="A method, or a row as the tables name it.")],
    b: Annotated[str, Argument(metavar="B", help="Another.")],
    results: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Records. Repeatable. Default: results, then leaderboard/records."),
    ] = None,
    suite: Annotated[str | None, Option(metavar="NAME", help="Only this suite's boards.")] = None,
    protocol: Annotated[str | None, Option(metavar="NAME", help="Default: all that rank methods.")] = None,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show the paired difference of two methods in each cell, with its interval."""
    from bench.results.terminal import print_comparisons

    found = bench.compare(a, b, results or None, suite=suite, protocol=protocol)
    if json:
        print_json([comparison.model_dump() for comparison in found])
    else:
        print_comparisons(stdout(), found, verbose=verbose)


def errors(
    method: Annotated[str, Argument(help="A method, a row as the tables name it, or a record's file.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets three tables and two pictures.")],
    target: Annotated[str | None, Option(metavar="NAME", help="The dataset that was tested on.")] = None,
    results: Annotated[Path, Option(metavar="DIR", help="The --out folder of the run.")] = RESULTS,
    suite: Choice = None,
    protocol: Choice = None,
    source: Choice = None,
    evaluation: Annotated[str | None, Option("--eval", metavar="NAME", help="Default: the probe.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default: the lowest.")] = None,
    json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Write which test tiles and patients a run got wrong. The files hold paths and ids."""
    from bench.results.tables import METRIC_NAMES, points

    summary = bench.write_errors(
        method,
        out,
        target=target,
        results=results,
        suite=suite,
        protocol=protocol,
        source=source,
        evaluation=evaluation,
        seed=seed,
        overwrite=overwrite,
    )
    if json:
        print_json(summary.model_dump(mode="json"))
        return
    print(
        f"{summary.about}\n{METRIC_NAMES[summary.metric]} {points(summary.score)} "
        f"on {summary.tested:,} {summary.unit}s."
    )
    print("\nLabels down and predictions across, over all repeats:")
    rows = (
        [label, *(f"{count:,}" for count in counts.values())] for label, counts in summary.confusion.items()
    )
    print_rows(["", *map(numbers, summary.confusion)], rows)
    print("", *(f"Wrote {file}" for file in summary.files), sep="\n")


@leaderboard.callback(invoke_without_command=True)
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
    if command := context.invoked_subcommand:
        if results or check:
            raise bench.BenchError(f"--results and --check cannot stand before `{command}`. See its --help.")
    elif not check:
        print(bench.write_leaderboard(results, out, overwrite=overwrite))
    elif stale := bench.stale_pages(results, out):
        print(*(f"Stale: {path}" for path in stale), "Run the command without --check.", sep="\n")
        raise typer.Exit(1)
    else:
        print(f"The pages in {out} are up to date.")


@leaderboard.command()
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


@leaderboard.command()
def latex(
    results: Annotated[Path, Option(metavar="DIR", help="The records.")] = RESULTS,
    table: Annotated[
        str, Option(metavar="WORDS", help="From the titles of its board and itself. Default: the first.")
    ] = "",
    row: Annotated[Names, Option(metavar="NAMES", help="Methods with commas, or one row's name.")] = None,
    column: Annotated[Names, Option(metavar="NAMES", help="Headings, with commas. Default: all.")] = None,
    label: Annotated[str | None, Option(metavar="KEY", help="For \\ref.")] = None,
) -> None:
    """Print one table for a paper, with the best scores in bold."""
    print(bench.latex_table(results, table, rows=row or (), columns=column or (), label=label))


@leaderboard.command()
def pack(
    out: Annotated[Path, Option(metavar="FILE.zip", help="Gets the tiles and their credits.")],
    overwrite: Overwrite = False,
) -> None:
    """Pack the published board's tiles, so that others can add them with `bench data add all FILE.zip`."""
    print(f"Packed {', '.join(bench.pack_board_data(out, overwrite=overwrite))} into {out}.")
