"""Boards in a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from bench.results import cells
from bench.results.boards import titled
from bench.results.record import Record
from bench.results.tables import lay_out

NAME = 12
"""A longer text may be folded to this width."""


def print_boards(console: Console, records: Iterable[Record]) -> None:
    for title, board in titled(records).items():
        page = lay_out(title, board)
        console.print(f"\n{page.title}", style="bold")
        for table in page.tables:
            print_table(console, table)
        console.print()
        for note in page.notes:
            console.print(f"- {note}", soft_wrap=not console.is_terminal)


def print_table(console: Console, table: cells.Table) -> None:
    console.print(f"\n{table.title}")
    grid = Table(box=box.HORIZONTALS, pad_edge=False, collapse_padding=True, show_edge=False)
    needed = 0
    for number, column in enumerate(zip(table.header, *(row.cells for row in table.rows), strict=True)):
        width, text = max(map(len, column)), number < table.text_columns
        folds = text and width > NAME
        grid.add_column(column[0], justify="left" if text else "right", no_wrap=not folds, overflow="fold")
        needed += 2 + (NAME if folds else width)
    for section in table.sections:
        for row in section:
            grid.add_row(*row.cells)
        grid.add_section()
    # A terminal that is too narrow may wrap the lines, but no digit is cut off.
    grid.width = needed if needed > console.width else None
    console.print(grid, crop=False)
