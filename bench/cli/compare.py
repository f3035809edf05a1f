"""`bench compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import bench
from bench.cli.output import Json, print_json, stdout


def command(
    a: Annotated[str, Argument(metavar="A", help="A method, or a row as the tables name it.")],
    b: Annotated[str, Argument(metavar="B", help="Another.")],
    results: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Records. Repeatable. Default: results, then leaderboard/records."),
    ] = None,
    suite: Annotated[str | None, Option(metavar="NAME", help="Only this suite's boards.")] = None,
    protocol: Annotated[str | None, Option(metavar="NAME", help="Default: all that rank methods.")] = None,
    json: Json = False,
) -> None:
    """Show the paired difference of two methods in each cell, with its interval."""
    from bench.results.terminal import print_comparisons

    found = bench.compare(a, b, results or None, suite=suite, protocol=protocol)
    if json:
        print_json([comparison.model_dump() for comparison in found])
    else:
        print_comparisons(stdout(), found)
