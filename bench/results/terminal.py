"""Boards and comparisons in a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from math import floor
from pathlib import Path
from statistics import fmean

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as Grid

from bench.errors import counted
from bench.results.boards import Board, titled
from bench.results.comparing import Comparison
from bench.results.files import with_other_seeds
from bench.results.legend import ONE_SEED, OPTIMISTIC, brief_key, full_key
from bench.results.pooling import pool_seeds
from bench.results.ranking import Cell
from bench.results.record import Record, is_tuning
from bench.results.tables import (
    Page,
    Row,
    Table,
    about_metric,
    about_spread,
    collapse_mark,
    design_note,
    gap_interval,
    lay_out,
    points,
)

NAME = 12
"""A longer text may be folded to this width."""
ON_A_COPY = "not comparable with published"
"""A dataset's note says so where its tiles are not the original ones."""


def print_boards(
    console: Console, records: Iterable[Record], *, wide: bool = False, verbose: bool = False
) -> None:
    for title, board in titled(records).items():
        page = lay_out(title, board, wide=wide)
        console.print(f"\n{page.title}", style="bold")
        for table in page.tables:
            print_table(console, table, verbose=verbose)
        _print_notes(console, page.notes if verbose else _two_lines(page, board))


def _two_lines(page: Page, board: Board) -> list[str]:
    key = [about_spread(page.tables), *brief_key(page.tables)]
    caveats = []
    if any(record.synthetic for record in board):
        caveats.append("SYNTHETIC tiles, which say nothing about real tissue.")
    if any(ON_A_COPY in note for note in page.notes):
        caveats.append(f"On copies of the data, so {ON_A_COPY} scores.")
    caveats.append(f"--verbose shows all {counted(len(page.notes), 'note')}.")
    return ["; ".join(filter(None, ["In percent", *key])) + ".", " ".join(caveats)]


def _print_notes(console: Console, notes: Iterable[str]) -> None:
    console.print("", *(f"- {note}" for note in notes), sep="\n", soft_wrap=not console.is_terminal)


def print_pooled(console: Console, results: Sequence[Record], folder: Path, *, verbose: bool = False) -> None:
    """The tables of a run, whose rows are pooled with their other seeds in `folder`."""
    print_boards(console, with_other_seeds(results, folder), verbose=verbose)


def print_validation(console: Console, results: Iterable[Record]) -> None:
    """The methods' validation scores in each cell, pooled over seeds, best first.

    A run on the tuning data has no test score, so its own tables are the ones to choose by.
    """
    boards, sections = titled(r for r in results if not (r.floor or r.rounding or is_tuning(r))), []
    for title, board in boards.items():
        cells = defaultdict(list)
        for result in pool_seeds(board):
            means = [r.validation.mean for r in result.records if r.validation]
            if scores := [mean for mean in means if mean is not None]:
                cell = Cell(result.setting, result.first.source, result.first.target, result.first.design)
                name = result.name + collapse_mark([result])
                cells[cell].append((fmean(scores), name, len(scores)))
        for cell, rows in cells.items():
            place = f"{_route(cell, list(cells))} ({cell.setting})"
            if len(boards) > 1:
                place = f"{title}: {place}"
            rows.sort(key=lambda row: -row[0])
            sections.append([Row([place, name, points(score), str(n)], []) for score, name, n in rows])
    if sections:
        print_table(console, Table("Validation scores", ["Cell", "Method", "Validation", "Seeds"], sections))
        console.print("\nChoose settings by the validation score, not by the test score.")


def print_table(console: Console, table: Table, *, verbose: bool = False) -> None:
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
    if table.note and verbose:
        console.print(table.note, soft_wrap=not console.is_terminal)


def print_comparisons(console: Console, found: Sequence[Comparison], *, verbose: bool = False) -> None:
    header = ["Cell", "Better", "A", "B", "A - B", "95% CI", "p"]
    tables = []
    for (board, a, b), on_board in groupby(found, lambda c: (c.board, c.a, c.b)):
        comparisons = list(on_board)
        synthetic = any(comparison.synthetic for comparison in comparisons)
        console.print(f"\n{board}: SYNTHETIC" if synthetic else f"\n{board}", style="bold")
        console.print(f"A is {a}, and B is {b}.")
        for setting, metric in dict.fromkeys((c.setting, c.metric) for c in comparisons):
            shown = {_cell(c): c for c in comparisons if c.setting == setting}
            rows = [Row([_route(cell, list(shown)), *_columns(c)], []) for cell, c in shown.items()]
            note = design_note(list(shown))
            tables.append(Table(about_metric(setting, metric), header, [rows], note=note))
            print_table(console, tables[-1], verbose=verbose)
    if not verbose:
        key = "; ".join(["In percent", "one is better if the interval leaves out zero", *brief_key(tables)])
        _print_notes(console, [f"{key}.", "--verbose says more."])
        return
    about = (
        "Balanced accuracy in percent, unless a title names another metric. The interval is over test groups "
        "and seeds. One is better if it lies on one side of zero, which is when p is below 0.05."
    )
    _print_notes(console, [about, *full_key(tables)])


def _cell(found: Comparison) -> Cell:
    return Cell(found.setting, found.source, found.target or "Overall", found.design)


def _route(cell: Cell, cells: Sequence[Cell]) -> str:
    """With its design, if that alone tells it from another cell."""
    if cell.design and any(other.route == cell.route and other.design != cell.design for other in cells):
        return f"{cell.route}, {cell.design}"
    return cell.route


def _columns(found: Comparison) -> list[str]:
    interval = gap_interval(found.low, found.high)
    if found.optimistic:
        interval += OPTIMISTIC
    if not found.seeded:
        interval += ONE_SEED
    return [
        {found.a: "A", found.b: "B", None: "tie"}[found.better],
        points(found.score_a),
        points(found.score_b),
        points(found.difference, "+"),
        interval,
        "<0.001" if found.p < 0.001 else f"{floor(1000 * found.p) / 1000:.3f}",  # 0.0499 is not 0.050
    ]
