"""The leaderboard as Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence

from bench.publishing.chapters import EMPTY, GUIDE, MARK, Chapter, is_long
from bench.results.tables import Table


def markdown(chapters: Sequence[Chapter], about: Sequence[str]) -> str:
    lines = [f"<!-- {MARK} -->", "", "# Leaderboard", "", GUIDE if chapters else EMPTY, ""]
    if chapters:
        lines += [
            "[index.html](index.html) sorts and filters; the numbers are also in [scores.csv](scores.csv) "
            "and [tables.tex](tables.tex).",
            "",
            *(f"{n}. [{escape(c.page.title)}](#{c.name})" for n, c in enumerate(chapters, start=1)),
            "",
        ]
    if about:
        lines += ["## The data", "", *(f"- {escape(note)}" for note in about), ""]
    return "\n".join([*lines, *(line for chapter in chapters for line in _chapter(chapter))])


def escape(text: str) -> str:
    """Keeps a name from acting as markup, HTML or a table's border."""
    text = re.sub(r"([\\`*_\[\]|~#$])", r"\\\1", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _chapter(chapter: Chapter) -> Iterator[str]:
    page = chapter.page
    yield from (f'<a id="{chapter.name}"></a>', "", f"## {escape(page.title)}", "")
    pictures = [
        line for picture in chapter.pictures for line in (f"![{escape(picture.caption)}]({picture.path})", "")
    ]
    for number, table in enumerate(page.tables):
        if number == page.summaries:
            yield from pictures
        yield from (f"### {escape(table.title)}", "")
        lines = _table(table, chapter)
        yield from _folded(f"{len(table.rows)} rows", lines) if is_long(table) else (*lines, "")
        if table.note:
            yield from (escape(table.note), "")
    yield from ("### Notes", "", *(f"- {escape(note)}" for note in page.notes), "")
    yield from _folded(
        "Commands", (f"{n}. {_code(command)}" for n, command in enumerate(chapter.commands, 1))
    )


def _table(table: Table, chapter: Chapter) -> Iterator[str]:
    yield _row([*table.header, "Run"])
    yield "|" + "---|" * table.text_columns + "--:|" * (len(table.header) + 1 - table.text_columns)
    yield from (_row([*row.cells, ", ".join(map(str, chapter.runs(row)))]) for row in table.rows)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(escape, cells))} |"


def _folded(summary: str, lines: Iterable[str]) -> list[str]:
    return [f"<details><summary>{summary}</summary>", "", *lines, "", "</details>", ""]


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"
