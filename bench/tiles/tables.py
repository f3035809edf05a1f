"""Finding the header and the rows of a table as people lay it out. Every cell stays text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bench import limits
from bench.errors import BenchError, some
from bench.progress import note
from bench.tiles.sheets import SEPARATORS, Lines, Sheet, read_sheets

if TYPE_CHECKING:
    import pandas as pd

HEADER_WITHIN = 100
SHEET = "sheet"
"""The column that tells the sheets of a workbook apart, if several are read."""
MISSING = re.compile(r"(?i)|n[/.]?a\.?|nan|null|<na>|\\N|\?")
FAILED_FORMULA = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By heading, in lower case and with `_` between its words."""
    titles: dict[str, str]
    """Each heading as it was typed."""


class Header(NamedTuple):
    sheet: Sheet
    lines: Callable[[], Lines]
    line: int
    titles: list[str]
    headings: list[str]
    roles: list[str | None]


def read_table(
    path: Path, key: str, role_of: Callable[[str], str | None] | None = None, *, needs_key: bool = True
) -> list[Row]:
    """The rows below the header, which has a heading whose role is `key`, and the most that have any.

    Unless it `needs_key`, a table without one has its first full row as its header. Sheets whose headers have
    the same roles are read as one.
    """

    def role(name: str) -> str | None:
        return name if name == key else role_of and role_of(name)

    sheets = read_sheets(path)
    headers = [found for sheet in sheets if (found := _keyed_header(sheet, key, role))]
    if not headers and not needs_key:
        headers = [found for sheet in sheets if (found := _first_full_row(sheet, role))]
    if not headers:
        raise no_header(path, key)
    best = max(headers, key=lambda header: (sum(map(bool, header.roles)), header.sheet.height))

    def is_like_the_best(header: Header) -> bool:
        if key in best.roles:
            return {*header.roles, None} == {*best.roles, None}
        return set(header.headings) == set(best.headings)

    if others := [header.sheet.name for header in headers if not is_like_the_best(header)]:
        note(f"{path.name}: the sheet {some(others)} is not read, since its columns differ.")
    headers = list(filter(is_like_the_best, headers))
    limits.TABLE_CELLS.check(sum(one.sheet.height * len(one.headings) for one in headers), path)
    if len(headers) == 1:
        return list(_rows(path, best))
    rows = [(one.sheet.name, row) for one in headers for row in _rows(path, _named_as(one, best))]
    blank = dict.fromkeys((name for _, row in rows for name in row.cells), "")
    return [row._replace(cells={SHEET: sheet} | blank | row.cells) for sheet, row in rows]


def _named_as(header: Header, model: Header) -> Header:
    """One sheet's `class` is another's `label`."""
    names = dict(zip(model.roles, model.headings, strict=True))
    headings = [
        names.get(role, name) if role and header.roles.count(role) == model.roles.count(role) == 1 else name
        for name, role in zip(header.headings, header.roles, strict=True)
    ]
    return header._replace(headings=headings)


def no_header(path: Path, key: str) -> BenchError:
    return BenchError(
        f"{path} has no header with a column '{key}'. Name its columns in a first row, "
        "with commas, semicolons or tabs between them."
    )


def _possible_headers(sheet: Sheet, role: Callable[[str], str | None]) -> Iterator[Header]:
    for lines in sheet.readings:
        with suppress(BenchError):  # quotes need not make sense under a separator that is not the file's
            for line, cells in islice(lines(), HEADER_WITHIN):
                if len(cells) > 1 or not any(mark in cells[0] for mark in SEPARATORS):
                    headings = list(map(heading, cells))
                    yield Header(sheet, lines, line, cells, headings, list(map(role, headings)))


def _keyed_header(sheet: Sheet, key: str, role: Callable[[str], str | None]) -> Header | None:
    keyed = (header for header in _possible_headers(sheet, role) if key in header.roles)
    return max(keyed, key=lambda header: sum(map(bool, header.roles)), default=None)


def _first_full_row(sheet: Sheet, role: Callable[[str], str | None]) -> Header | None:
    """Under the separator that divides the most rows. A title may be as wide, but names no label."""
    found = list(_possible_headers(sheet, role))
    divided = Counter(header.lines for header in found if len(header.headings) > 1)
    if divided:
        found = [header for header in found if header.lines == divided.most_common(1)[0][0]]
    if not found:
        return None
    usual = Counter(len(header.headings) for header in found).most_common(1)[0][0]
    full = [header for header in found if len(header.headings) >= usual]
    return next((header for header in full if "label" in header.roles), full[0])


def _rows(path: Path, header: Header) -> Iterator[Row]:
    headings = header.headings
    known = [name for name, role in zip(headings, header.roles, strict=True) if role]
    if twice := sorted({name for name in known if known.count(name) > 1}):
        raise BenchError(f"{path} has two columns named {some(twice)}. Remove or rename one.")
    names = [
        name if name and name not in headings[:place] else f"column_{place + 1}"
        for place, name in enumerate(headings)
    ]
    titles = dict(zip(names, header.titles, strict=True))
    for line, cells in header.lines():
        if line <= header.line:
            continue
        if len(cells) == len(headings) and all(map(str.__eq__, map(heading, cells), headings)):
            continue  # tables joined end to end
        if len(cells) > len(headings):
            raise BenchError(
                f"{path}, line {line}: {len(cells)} cells under {len(headings)} headings. "
                "Name every column, and put quotes around a cell that holds the separator."
            )
        yield Row(line, dict(zip_longest(names, cells, fillvalue="")), titles)


def tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def inert(cell: str) -> str:
    """So that a spreadsheet does not take it for a formula. A plain name with a sign is harmless."""
    if re.fullmatch(r"[+-][\w.,%/+ -]*", cell):
        return cell
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell


def as_csv(table: "pd.DataFrame", float_format: str | None = None) -> str:
    def safe(cell: object) -> object:
        return inert(cell) if isinstance(cell, str) else cell

    return (
        table.map(safe)
        .rename(columns=safe)
        .to_csv(index=False, float_format=float_format, lineterminator="\n")
    )


@lru_cache(maxsize=4096)
def heading(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", cell).casefold()))
