"""The leaderboard as Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence

from bench.publishing.chapters import EMPTY, GUIDE, MARK, Chapter, is_long
from bench.publishing.findings import LEAD, Finding
from bench.publishing.front import Front
from bench.publishing.pictures import Picture
from bench.results.tables import Table


def front_page(
    front: Front | None, chapters: Sequence[Chapter], about: Sequence[str], has_findings: bool
) -> str:
    lines = list(_answer(front)) if front else []
    lines += ["## All boards", ""]
    for chapter in chapters:
        lines.append(f"- {_link(chapter)}: {escape(', '.join(chapter.methods))}")
    if has_findings:
        lines.append("- [The paper's claims](findings.md)")
    files = (
        "[index.html](index.html) sorts and filters. Every number is in [scores.csv](scores.csv), "
        "and every table in [tables.tex](tables.tex)."
    )
    lines += ["", files if chapters else EMPTY, ""]
    if about:
        lines += ["## The data", "", *(f"- {escape(note)}" for note in about), ""]
    return _page("Which method gives the best encoder?", lines)


def board_page(chapter: Chapter) -> str:
    page, lines = chapter.page, [f"[Leaderboard](../README.md). {GUIDE}", ""]
    for number, table in enumerate(page.tables):
        if number == page.summaries:
            lines += (line for picture in chapter.pictures for line in _figure(picture, "../"))
        lines += [f"## {escape(table.title)}", ""]
        rows = _table(table, chapter)
        lines += _folded(f"{len(table.rows)} rows", rows) if is_long(table) else (*rows, "")
        if table.note:
            lines += [escape(table.note), ""]
    lines += ["## Notes", "", *(f"- {escape(note)}" for note in page.notes), "", "## Commands", ""]
    lines += (f"{number}. {_code(command)}" for number, command in enumerate(chapter.commands, start=1))
    return _page(page.title, [*lines, ""])


def findings_page(findings: Sequence[Finding]) -> str:
    lines = [
        LEAD,
        "",
        _row(["Claim", "Verdict", "Points (95% CI)", "Of what", "Board"]),
        "|---|---|--:|---|---|",
    ]
    for one in findings:
        link = _link(one.chapter) if one.chapter else "-"
        lines.append(f"{_row([one.claim, one.verdict, one.number, one.measure])} {link} |")
    return _page("The paper's claims", [*lines, ""])


def escape(text: str) -> str:
    """Keeps a name from acting as markup, HTML or a table's border."""
    text = re.sub(r"([\\`*_\[\]|~#$])", r"\\\1", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _page(title: str, lines: Iterable[str]) -> str:
    return "\n".join([f"<!-- {MARK} -->", "", f"# {escape(title)}", "", *lines])


def _answer(front: Front) -> Iterator[str]:
    ranking, *costs = front.pictures
    yield from (escape(" ".join(front.sentences)), "", *_figure(ranking))
    yield from (escape(f"{front.about} {front.agreement}"), "", "## Ranking", "")
    yield from (*_table(front.table, front.chapter), "")
    yield from (f"- **{escape(term.mark)}**: {escape(term.meaning)}" for term in front.legend)
    yield from (
        f"- **Run**: Its commands in {_link(front.chapter)}, which has the scores on each target.",
        "",
    )
    for picture in costs:
        yield from ("## Score against compute", "", *_figure(picture))


def _link(chapter: Chapter) -> str:
    return f"[{escape(chapter.page.title)}](boards/{chapter.name}.md)"


def _figure(picture: Picture, root: str = "") -> list[str]:
    caption, paths = escape(picture.caption), picture.paths
    links = f"[PDF]({root}{paths['pdf']}), [SVG]({root}{paths['svg']})"
    return [f"![{caption}]({root}{paths['png']})", "", f"{caption} {links}", ""]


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
