"""Boards in a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console, JustifyMethod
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
        grid = Table(box=box.HORIZONTALS, pad_edge=False, collapse_padding=True, show_edge=False)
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
