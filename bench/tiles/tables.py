"""Reading CSV and TSV files as people and spreadsheets save them. Every cell stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bench import limits
from bench.errors import BenchError, some

if TYPE_CHECKING:
    import pandas as pd

SEPARATORS = "\t,;|"
"""A tab comes first, so that a table of one column may have commas in its cells."""
HEADER_WITHIN = 100
MISSING = re.compile(r"(?i)|n[/.]?a\.?|nan|null|<na>|\\N|\?")
FAILED_FORMULA = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By heading, in lower case and with `_` between its words."""


def read_table(path: Path, key: str, role_of: Callable[[str], str | None] | None = None) -> list[Row]:
    """The rows below the header, which has a heading whose role is `key`, and the most that have any."""

    def roles(headings: list[str]) -> list[str | None]:
        return [name if name == key else role_of and role_of(name) for name in headings]

    text = _read(path)
    candidates = []
    for separator in (mark for mark in SEPARATORS if mark in text or mark == SEPARATORS[0]):
        with suppress(BenchError):  # quotes need not make sense under a separator that is not the file's
            for line, cells in islice(_rows(path, text, separator), HEADER_WITHIN):
                if len(cells) == 1 and any(mark in cells[0] for mark in SEPARATORS):
                    continue
                if key in roles(headings := [heading(cell) for cell in cells]):
                    candidates.append((separator, line, headings))
    if not candidates:
        raise BenchError(
            f"{path} has no header with a column '{key}'. Name its columns in a first row, "
            "with commas, semicolons or tabs between them."
        )
    separator, start, headings = max(candidates, key=lambda found: sum(map(bool, roles(found[2]))))
    known = [name for name, role in zip(headings, roles(headings), strict=True) if role]
    if twice := sorted({name for name in known if known.count(name) > 1}):
        raise BenchError(f"{path} has two columns named {some(twice)}. Remove or rename one.")
    limits.TABLE_CELLS.check(text.count("\n") * len(headings), path)  # short rows are filled up
    rows = []
    for line, cells in _rows(path, text, separator):
        if line <= start:
            continue
        if len(cells) == len(headings) and all(map(str.__eq__, map(heading, cells), headings)):
            continue  # tables joined end to end
        if len(cells) > len(headings):
            raise BenchError(
                f"{path}, line {line}: {len(cells)} cells under {len(headings)} headings. "
                "Name every column, and put quotes around a cell that holds the separator."
            )
        padded = enumerate(zip_longest(headings, cells, fillvalue=""), 1)
        rows.append(Row(line, {name or f"column {number}": cell for number, (name, cell) in padded}))
    return rows


def read_cells(path: Path) -> list[list[str]]:
    """For a table that may lack a header, and has no separator within a cell."""
    text = _read(path)
    return [cells for _, cells in _rows(path, text, max(SEPARATORS, key=text.count))]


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


def _read(path: Path) -> str:
    limits.TABLE_BYTES.check(path.stat().st_size, path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BenchError(f"{path} is not text in UTF-8. Save it as 'CSV UTF-8'.") from error
    limits.TABLE_ROWS.check(text.count("\n") - 1, path)
    limits.TABLE_CELLS.check(max(map(text.count, SEPARATORS)), path)
    return text


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Without empty rows, and without the empty cells at a row's end."""
    text = re.sub(rf'" +(?=[{separator}\n]|$)', '"', text)  # padding after a quoted cell
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise BenchError(f"{path}, line {reader.line_num}: {error}. Look for an open quote.") from error


@lru_cache(maxsize=4096)
def heading(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", cell).casefold()))
