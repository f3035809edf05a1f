"""The samples of a user's table, with the columns path and, optionally, label, group and split."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError, some
from bench.interfaces.dataset import Sample
from bench.tiles.folders import SLIDE_SUFFIXES, SPLITS
from bench.tiles.tables import Row, read_table, tidy


def _ids(*words: str) -> tuple[str, ...]:
    endings = ("", "_id", "id", "s", "_name", "_no", "_nr", "_num", "_number")
    return tuple(word + ending for word in words for ending in endings)


PATIENT, SLIDE = _ids("patient", "case", "subject"), _ids("slide", "wsi")
HEADINGS = {
    "path": ("path", "paths", "file_path", "filepath", "image_path", "filename", *_ids("file", "image")),
    "label": _ids("label", "class"),
    "group": (*_ids("group"), *PATIENT, *SLIDE),
    "split": ("split", "splits", "partition", "subset"),
    "slide": SLIDE,
}
"""Of several that a table fills, the first counts."""
FAILED_FORMULA = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")


def read_samples(table: Path) -> tuple[list[Sample], dict[str, str | None]]:
    """Also what each filled column of the table was read as; `None` if it was not."""
    rows = read_table(table, HEADINGS["path"], {name for names in HEADINGS.values() for name in names})
    if not rows:
        raise BenchError(f"{table} has no rows below its header. List one image in each row.")
    columns: dict[str, str | None] = {
        name: None for name in rows[0].cells if any(r.cells[name] for r in rows)
    }
    for role, names in HEADINGS.items():
        if free := [name for name in names if name in columns and not columns[name]]:
            columns[free[0]] = role
    read = [
        Row(line, {role: _value(table, line, cells[name]) for name, role in columns.items() if role})
        for line, cells in rows
    ]
    for role in ("path", "group", "split"):
        blank = [row.line for row in read if not row.cells.get(role)]
        if blank and (role == "path" or len(blank) < len(rows)):
            raise BenchError(f"{table} has no {role} in line {some(blank)}. Give every row one.")
    if heading := next((name for name in PATIENT if name in columns), None):
        pairs = {
            (row.cells[heading], own.cells["group"].casefold()) for row, own in zip(rows, read, strict=True)
        }
        if spread := [name for name, n in Counter(name for name, _ in pairs if name).items() if n > 1]:
            raise BenchError(
                f"{table} has {heading} {some(sorted(spread))} in several groups, which splits would part. "
                "Remove the column group to split by patient."
            )
    return list(_samples(table, read)), columns


def read_patients(table: Path) -> dict[str, str]:
    """By slide, in lower case and also without a file's ending."""
    rows = read_table(table, SLIDE, {*SLIDE, *PATIENT})
    slide, patient = (
        next((n for n in names if rows and n in rows[0].cells), None) for names in (SLIDE, PATIENT)
    )
    if not slide or not patient:
        raise BenchError(f"{table} needs rows under the columns slide and patient. Add them.")
    found: dict[str, str] = {}
    for line, cells in rows:
        name = _value(table, line, cells[patient])
        if name and found.setdefault(tidy(cells[slide]).casefold(), name) != name:
            raise BenchError(f"{table}, line {line}: {cells[slide]} has a second patient. Keep one.")
    bare = {name.rpartition(".")[0]: found[name] for name in found if name.endswith(SLIDE_SUFFIXES)}
    return bare | found


def _value(table: Path, line: int, cell: str) -> str:
    if FAILED_FORMULA.fullmatch(cell):
        raise BenchError(f"{table}, line {line}: {cell} is a spreadsheet's error. Mend the cell.")
    return cell


def _samples(table: Path, rows: list[Row]) -> Iterator[Sample]:
    missing, first_line = [], dict[str, int]()
    for line, cells in rows:
        origin = posixpath.normpath(cells["path"].replace("\\", "/"))
        if first_line.setdefault(origin, line) != line:
            raise BenchError(f"{table} lists {origin} in lines {first_line[origin]} and {line}. Remove one.")
        if not (image := table.parent / origin).is_file():
            missing.append(f"{origin} (line {line})")
        if (split := cells.get("split", "")) and split.lower() not in SPLITS:
            raise BenchError(f"{table}, line {line}: the split '{split}' is not train, val or test. Mend it.")
        label, group = cells.get("label") or None, cells.get("group") or None
        yield Sample(origin, image, label, group, SPLITS.get(split.lower()), slide=cells.get("slide") or None)
    if missing:
        raise BenchError(
            f"{table} lists files that are not there: {some(missing)}. Paths start at its folder."
        )
