"""What the user has changed in a folder of tiles, which later runs keep."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

Place = tuple[int, int, int]
"""A tile's level-0 x, y and side."""
Row = dict[str, str]


class Edits(BaseModel):
    """Of one slide."""

    deleted: set[Place] = set()
    unlisted: set[Place] = set()
    """Tiles whose row was taken out of the manifest."""
    slide_cells: Row = {}
    """Cells that all its rows were given, such as a patient. New tiles get them too."""
    tile_cells: dict[str, Row] = {}
    """By file name."""

    def read_from(self, ours: Mapping[Place, Row], theirs: Mapping[str, Row]) -> None:
        """`ours` are the slide's rows as they were cut, and `theirs` the edited manifest."""
        changes = {}
        for place, row in ours.items():
            if (edited := theirs.get(name := file_name(row))) is not None:
                self.unlisted.discard(place)
                changes[name] = {key: cell for key, cell in edited.items() if cell != row.get(key, "")}
            elif place not in self.deleted:
                self.unlisted.add(place)
        first = next(iter(changes.values()), {})
        self.slide_cells = {
            key: cell
            for key, cell in first.items()
            if key != "label" and all(cells.get(key) == cell for cells in changes.values())
        }
        self.tile_cells = {}
        for name, cells in changes.items():
            if of_tile := {key: cell for key, cell in cells.items() if key not in self.slide_cells}:
                self.tile_cells[name] = of_tile

    def applied(self, rows: Mapping[Place, Row]) -> list[Row]:
        return [
            row | self.slide_cells | self.tile_cells.get(file_name(row), {})
            for place, row in rows.items()
            if place not in self.deleted and place not in self.unlisted
        ]


def file_name(row: Row) -> str:
    return row["path"].replace("\\", "/").rpartition("/")[2]


def read_manifest(path: Path) -> dict[str, Row]:
    """By file name, without the cells that place a tile. Empty if it is no such table any more."""
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")  # Excel's own CSV
    separator = max(",;\t", key=text.partition("\n")[0].count)
    try:
        return {
            file_name(row): {key: cell for key, cell in row.items() if key and key not in ("path", "x", "y")}
            for row in csv.DictReader(io.StringIO(text, newline=""), delimiter=separator, restval="")
        }
    except (KeyError, csv.Error):
        return {}
