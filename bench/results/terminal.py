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
"""The least width of a column of text."""


def print_boards(console: Console, records: Iterable[Record]) -> None:
    for title, board in titled(records).items():
        page = lay_out(title, board)
        console.print(f"\n{page.title}", style="bold")
        for table in page.tables:
            console.print(f"\n{table.title}")
            grid = Table(box=box.HORIZONTALS, pad_edge=False, collapse_padding=True, show_edge=False)
            for number, heading in enumerate(table.header):
                text = number < table.text_columns
                grid.add_column(
                    heading, justify="left" if text else "right", no_wrap=not text, overflow="fold"
                )
            for section in table.sections:
                for row in section:
                    grid.add_row(*row)
                grid.add_section()
            # A terminal that is too narrow may wrap the lines, but no digit is cut off.
            numbers = sum(max(map(len, column)) + 2 for column in _columns(table)[table.text_columns :])
            grid.width = needed if (needed := numbers + NAME * table.text_columns) > console.width else None
            console.print(grid, crop=False)
        console.print()
        for note in page.notes:
            console.print(f"- {note}", soft_wrap=not console.is_terminal)


def _columns(table: cells.Table) -> list[tuple[str, ...]]:
    return list(zip(table.header, *(row for section in table.sections for row in section), strict=True))
