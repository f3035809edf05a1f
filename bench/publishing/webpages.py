"""The leaderboard as web pages, which need no server and no network."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from bench.publishing.chapters import EMPTY, GUIDE, MARK, Chapter, is_long
from bench.publishing.findings import LEAD, Finding
from bench.publishing.front import Front
from bench.results.tables import Table

FACETS = ("evaluation", "source", "target")
TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("pages")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.globals["mark"] = MARK


def front_page(
    front: Front | None, chapters: Sequence[Chapter], about: Sequence[str], has_findings: bool
) -> str:
    page = TEMPLATES.get_template("front.html")
    return page.render(front=front, chapters=chapters, about=about, has_findings=has_findings, empty=EMPTY)


def board_page(chapter: Chapter) -> str:
    tables = chapter.page.tables
    choices = {key: sorted({value for table in tables for value in _facets(table)[key]}) for key in FACETS}
    page = TEMPLATES.get_template("board.html")
    return page.render(chapter=chapter, guide=GUIDE, choices=choices, facets=_facets, is_long=is_long)


def findings_page(findings: Sequence[Finding]) -> str:
    return TEMPLATES.get_template("findings.html").render(findings=findings, lead=LEAD)


def _facets(table: Table) -> dict[str, list[str]]:
    """What the page's menus pick a table by."""
    records = [record for row in table.rows for record in row.records]
    values = zip(*((r.setting.get("evaluation"), r.source, r.target) for r in records), strict=True)
    return {key: sorted(map(str, set(seen) - {None})) for key, seen in zip(FACETS, values, strict=True)}
