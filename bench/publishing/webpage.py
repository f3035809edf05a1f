"""The leaderboard as one HTML file that needs nothing else."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from bench.publishing.chapters import EMPTY, GUIDE, MARK, Chapter, is_long
from bench.results.cells import Table

FACETS = ("evaluation", "source", "target")


def webpage(chapters: Sequence[Chapter], about: Sequence[str], pictures: Mapping[str, bytes]) -> str:
    loader = FileSystemLoader(Path(__file__).parent)
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    tables = [table for chapter in chapters for table in chapter.page.tables]
    return pages.get_template("page.html").render(
        mark=MARK,
        guide=GUIDE if chapters else EMPTY,
        about=about,
        chapters=chapters,
        pictures={path: b64encode(content).decode() for path, content in pictures.items()},
        choices={key: sorted({v for table in tables for v in _facets(table)[key]}) for key in FACETS},
        facets=_facets,
        is_long=is_long,
    )


def _facets(table: Table) -> dict[str, list[str]]:
    """What the page's menus pick a table by."""
    records = [record for row in table.rows for record in row.records]
    values = zip(*((r.setting.get("evaluation"), r.source, r.target) for r in records), strict=True)
    return {key: sorted(map(str, set(own) - {None})) for key, own in zip(FACETS, values, strict=True)}
