"""`bench compare`."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import bench
from bench.cli.output import Json, print_json, stdout

if TYPE_CHECKING:
    from bench.results.comparing import Comparison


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
    from bench.results.cells import OPTIMISTIC, Row, Table
    from bench.results.terminal import print_table

    found = bench.compare(a, b, results or None, suite=suite, protocol=protocol)
    if json:
        print_json([comparison.model_dump() for comparison in found])
        return
    console = stdout()
    console.print(f"A is {found[0].a}, and B is {found[0].b}.")
    header = ["Cell", "Better", "A", "B", "A - B", "95% CI", "p", "Seeds"]
    for board, on_board in groupby(found, lambda comparison: comparison.board):
        comparisons = list(on_board)
        console.print(f"\n{board}" + ": SYNTHETIC" * any(c.synthetic for c in comparisons), style="bold")
        for setting in dict.fromkeys(comparison.setting for comparison in comparisons):
            rows = [
                Row(_cells(comparison), []) for comparison in comparisons if comparison.setting == setting
            ]
            print_table(console, Table(setting, header, [rows]))
    notes = [
        "Balanced accuracy in percent. One is better only if p is below 0.05, after Holm's correction for "
        "all pairs of the cell, and the gap exceeds Seeds, the most that other seeds could explain."
    ]
    if any(comparison.by_seeds is None for comparison in found):
        notes.append("Where Seeds is n/a, no row has several, and the verdict allows for the test set alone.")
    if any(comparison.optimistic for comparison in found):
        notes.append(
            f"{OPTIMISTIC} Optimistic: over tiles, since there are fewer than ten test groups or none."
        )
    console.print("", *(f"- {note}" for note in notes), sep="\n", soft_wrap=not console.is_terminal)


def _cells(found: "Comparison") -> list[str]:
    from bench.results.cells import OPTIMISTIC, points
    from bench.results.standings import Cell

    return [
        Cell(found.setting, found.source, found.target or "Overall").route,
        {found.a: "A", found.b: "B", None: "tie"}[found.better],
        points(found.score_a),
        points(found.score_b),
        points(found.difference, "+"),
        f"{points(found.low, '+')} to {points(found.high, '+')}" + OPTIMISTIC * found.optimistic,
        "<0.001" if found.p < 0.001 else f"{found.p:.3f}",
        points(found.by_seeds),
    ]
