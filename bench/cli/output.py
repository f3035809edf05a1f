"""Standard output."""

import json
import sys
from typing import Annotated

import typer
from rich.console import Console

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of tables.")]


def stdout() -> Console:
    """Users' text is never read as markup, and a file or pipe gets rows on one line."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=1))
