"""Boards in a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from bench.results.boards import titled
from bench.results.record import Record
from bench.results.tables import HEADER, TEXT_COLUMNS, lay_out


def print_boards(console: Console, records: Iterable[Record]) -> None:
    for title, board in titled(records).items():
        page = lay_out(title, board)
        console.print(f"\n{page.title}", style="bold")
        for table in page.tables:
            console.print(f"\n{table.title}")
            grid = Table(box=box.HORIZONTALS, pad_edge=False, collapse_padding=True, show_edge=False)
            for number, heading in enumerate(HEADER):
                text = number < TEXT_COLUMNS
                grid.add_column(
                    heading, justify="left" if text else "right", no_wrap=not text, overflow="fold"
                )
            for section in table.sections:
                for row in section:
                    grid.add_row(*row)
                grid.add_section()
            console.print(grid)
        console.print()
        for note in page.notes:
            console.print(f"- {note}", soft_wrap=not console.is_terminal)
