"""Boards and comparisons in a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as Grid

from bench.results.boards import titled
from bench.results.comparing import Comparison
from bench.results.files import with_other_seeds
from bench.results.pooling import pool_seeds
from bench.results.ranking import Cell
from bench.results.record import Record
from bench.results.tables import OPTIMISTIC, WHY_OPTIMISTIC, Row, Table, about_metric, lay_out, marks, points

UNSEEDED = "¹"
NAME = 12
"""A longer text may be folded to this width."""


def print_boards(console: Console, records: Iterable[Record], *, wide: bool = False) -> None:
    for title, board in titled(records).items():
        page = lay_out(title, board, wide=wide)
        console.print(f"\n{page.title}", style="bold")
        for table in page.tables:
            print_table(console, table)
        console.print()
        for note in page.notes:
            console.print(f"- {note}", soft_wrap=not console.is_terminal)


def print_pooled(console: Console, results: Sequence[Record], folder: Path) -> None:
    """The tables of a run, whose rows are pooled with their other seeds in `folder`."""
    print_boards(console, with_other_seeds(results, folder))


def print_validation(console: Console, results: Iterable[Record]) -> None:
    """The methods' validation scores in each cell, pooled over seeds, best first."""
    boards, sections = titled(r for r in results if not (r.floor or r.rounding)), []
    for title, board in boards.items():
        cells = defaultdict(list)
        for result in pool_seeds(board):
            means = [r.validation.mean for r in result.records if r.validation]
            if scores := [mean for mean in means if mean is not None]:
                cell = Cell(result.setting, result.first.source, result.first.target)
                name = result.name + marks([result], None, [])
                cells[cell].append((fmean(scores), name, len(scores)))
        for cell, rows in cells.items():
            place = f"{cell.route} ({cell.setting})"
            if len(boards) > 1:
                place = f"{title}: {place}"
            rows.sort(key=lambda row: -row[0])
            sections.append([Row([place, name, points(score), str(n)], []) for score, name, n in rows])
    if sections:
        print_table(console, Table("Validation scores", ["Cell", "Method", "Validation", "Seeds"], sections))
        console.print("\nChoose settings by the validation score, not by the test score.")


def print_table(console: Console, table: Table) -> None:
    """A table too wide for the terminal is printed in parts, each with the columns that name the rows."""
    console.print(f"\n{table.title}")
    columns = zip(table.header, *(row.cells for row in table.rows), strict=True)
    widths = [max(map(len, column)) for column in columns]
    naming = list(range(table.text_columns))
    folded = {number for number in naming if widths[number] > NAME}

    def needed(numbers: list[int]) -> int:
        return sum(2 + (NAME if number in folded else widths[number]) for number in numbers)

    parts = [naming]
    for number in range(table.text_columns, len(widths)):
        if parts[-1] != naming and needed([*parts[-1], number]) > console.width:
            parts.append(naming)
        parts[-1] = [*parts[-1], number]
    for part in parts:
        grid = Grid(box=box.HORIZONTALS, pad_edge=False, collapse_padding=True, show_edge=False)
        for number in part:
            side: JustifyMethod = "left" if number in naming else "right"
            grid.add_column(table.header[number], justify=side, no_wrap=number not in folded, overflow="fold")
        for section in table.sections:
            for row in section:
                grid.add_row(*(row.cells[number] for number in part))
            grid.add_section()
        # A terminal that is too narrow even so may wrap the lines, but no digit is cut off.
        grid.width = needed(part) if needed(part) > console.width else None
        if part is not parts[0]:
            console.print()
        console.print(grid, crop=False)


def print_comparisons(console: Console, found: Sequence[Comparison]) -> None:
    header = ["Cell", "Better", "A", "B", "A - B", "95% CI", "p", "Seeds"]
    for (board, a, b), on_board in groupby(found, lambda c: (c.board, c.a, c.b)):
        comparisons = list(on_board)
        synthetic = any(comparison.synthetic for comparison in comparisons)
        console.print(f"\n{board}: SYNTHETIC" if synthetic else f"\n{board}", style="bold")
        console.print(f"A is {a}, and B is {b}.")
        for setting, metric in dict.fromkeys((c.setting, c.metric) for c in comparisons):
            rows = [Row(_cells(c), []) for c in comparisons if c.setting == setting]
            print_table(console, Table(about_metric(setting, metric), header, [rows]))
    notes = [
        "Balanced accuracy in percent, unless a title names another metric. One is better only if p is below "
        "0.05, after Holm's correction for all pairs of the cell, and the gap exceeds Seeds, the most that "
        "other seeds and splits could explain."
    ]
    if not all(comparison.seeded for comparison in found):
        notes.append(
            f"{UNSEEDED} No pretrained row has several seeds, so it allows for no other pretraining."
        )
    if any(comparison.optimistic for comparison in found):
        notes.append(WHY_OPTIMISTIC)
    console.print("", *(f"- {note}" for note in notes), sep="\n", soft_wrap=not console.is_terminal)


def _cells(found: Comparison) -> list[str]:
    return [
        Cell(found.setting, found.source, found.target or "Overall").route,
        {found.a: "A", found.b: "B", None: "tie"}[found.better],
        points(found.score_a),
        points(found.score_b),
        points(found.difference, "+"),
        f"{points(found.low, '+')} to {points(found.high, '+')}" + (OPTIMISTIC if found.optimistic else ""),
        "<0.001" if found.p < 0.001 else f"{found.p:.3f}",
        points(found.by_seeds) + ("" if found.seeded else UNSEEDED),
    ]
