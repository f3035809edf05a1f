"""Standard output."""

import json
import sys
from collections.abc import Iterable
from typing import Annotated

from rich.console import Console
from rich.table import Column, Table
from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON document instead of tables.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Print every note under the tables.")]


def stdout() -> Console:
    """Users' text is never read as markup, and a file or pipe gets rows on one line."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=1))


def print_rows(columns: Iterable[str | Column], rows: Iterable[Iterable[str]], header: bool = True) -> None:
    table = Table(*columns, box=None, pad_edge=False, show_header=header)
    for row in rows:
        table.add_row(*row)
    stdout().print(table)


def numbers(heading: str) -> Column:
    return Column(heading, justify="right")
