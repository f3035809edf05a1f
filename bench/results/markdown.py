"""Boards as Markdown."""

import re
from collections.abc import Iterable, Iterator

from bench.results.boards import Board
from bench.results.tables import lay_out


def escape(text: str) -> str:
    """Keeps a name from acting as markup, HTML or a table's border."""
    return re.sub(r"([\\`*_\[\]<>|&~#$])", r"\\\1", " ".join(text.split()))


def markdown_lines(title: str, board: Board) -> Iterator[str]:
    page = lay_out(title, board)
    yield from (f"## {escape(page.title)}", "")
    for table in page.tables:
        yield from (f"### {escape(table.title)}", "", _row(table.header))
        yield "|" + "---|" * table.text_columns + "--:|" * (len(table.header) - table.text_columns)
        yield from (_row(row) for section in table.sections for row in section)
        yield ""
    yield from (f"- {escape(note)}" for note in page.notes)
    yield ""


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(escape, cells))} |"
