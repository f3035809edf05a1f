"""The samples of a user's table, with the columns path and, optionally, label, group and split."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError, some
from bench.interfaces.dataset import Sample
from bench.tiles.folders import SPLITS
from bench.tiles.tables import Row, read_table


def _ids(*words: str) -> tuple[str, ...]:
    return tuple(word + ending for word in words for ending in ("", "_id", "id", "s", "_name", "_no"))


HEADINGS = {
    "path": ("path", "paths", "file_path", "filepath", "image_path", "filename", *_ids("file", "image")),
    "label": _ids("label", "class"),
    "group": _ids("group", "patient", "case", "subject", "slide", "wsi"),
    "split": ("split", "splits", "partition", "subset"),
}
"""Of several that a table has, the first counts."""


def read_samples(table: Path) -> tuple[list[Sample], dict[str, str | None]]:
    """Also what each column of the table was read as; `None` if it was not."""
    rows = read_table(table, HEADINGS["path"], {name for names in HEADINGS.values() for name in names})
    if not rows:
        raise BenchError(f"{table} has no rows below its header. List one image in each row.")
    present = {role: [name for name in names if name in rows[0].cells] for role, names in HEADINGS.items()}
    roles = {names[0]: role for role, names in present.items() if names}
    columns = {name: roles.get(name) for name in rows[0].cells}
    rows = [Row(line, {role: cells[name] for name, role in roles.items()}) for line, cells in rows]
    for role in ("path", "group", "split"):
        blank = [row.line for row in rows if not row.cells.get(role)]
        if blank and (role == "path" or len(blank) < len(rows)):
            raise BenchError(f"{table} has no {role} in line {some(blank)}. Give every row one.")
    return list(_samples(table, rows)), columns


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
        yield Sample(origin, image, label, group, SPLITS.get(split.lower()))
    if missing:
        raise BenchError(
            f"{table} lists files that are not there: {some(missing)}. Paths start at its folder."
        )
