"""`bench show`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import bench
from bench.cli.output import Json, print_json, stdout


def command(
    results: Annotated[Path, Option(metavar="DIR", help="The records.")] = Path("results"),
    json: Json = False,
) -> None:
    """Show the tables of saved records, pooled over their seeds and ranked."""
    from bench.results.terminal import print_boards

    records = bench.read_results(results)
    if not records:
        raise bench.BenchError(f"{results} holds no records. Make some with `bench run`.")
    if json:
        print_json(records.pooled())
    else:
        print_boards(stdout(), records, wide=True)
