"""Reading NuCLS's folders: a picture of each field in rgb/, and a table of its nuclei in csv/."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bench import BenchError
from bench.errors import some
from bench.storage import content_hash
from bench.tiles.folders import entries, files_in, images_in
from bench.tiles.ids import number_in
from bench.tiles.tables import Row, read_table

CLASSES = {"tumor_any": "tumor", "stil": "lymphocyte", "nontil_stromal": "stroma"}
"""By NuCLS's `super_classification`, in lower case."""
NO_CLASS = ("ambiguous", "other_nucleus")
NAME = re.compile(
    r"(?P<slide>TCGA-\w\w-\w{4}-[a-z0-9]+).*"
    r"_left-(?P<left>\d+)_top-(?P<top>\d+)_bottom-(?P<bottom>\d+)_right-(?P<right>\d+)",
    re.IGNORECASE,
)
BOX = ("xmin", "ymin", "xmax", "ymax")


class Nucleus(NamedTuple):
    """Its centre, in pixels of its field's picture."""

    x: int
    y: int
    label: str


@dataclass(frozen=True)
class Field:
    image: Path
    table: Path
    slide: str
    box: tuple[int, ...]
    """Left, top, right and bottom, in pixels of the slide, whose scale is not the picture's."""
    nuclei: tuple[Nucleus, ...]
    """Those that have one of the classes."""

    @property
    def patient(self) -> str:
        return self.slide[:12]

    @property
    def hospital(self) -> str:
        """TCGA's code of the tissue source site."""
        return self.slide[5:7]


def read_fields(root: Path) -> Iterator[Field]:
    found = list(_rgb_and_csv(root))
    if len(found) > 1:
        raise BenchError(f"NuCLS is in {some([str(rgb.parent) for rgb, _ in found])}. Give one of them.")
    for rgb, csv in found:
        images = _by_name(images_in(rgb))
        # The original also keeps a list of all fields there.
        tables = _by_name(f for f in files_in(csv) if f.suffix.lower() == ".csv" and NAME.fullmatch(f.stem))
        for name, image in sorted(images.items()):
            if not (named := NAME.fullmatch(name)):
                raise BenchError(f"{image} is not named after its slide and place. Restore its name.")
            if name not in tables:
                raise BenchError(f"{image} has no table of nuclei. Put {image.stem}.csv in {csv}.")
            box = tuple(int(named[side]) for side in ("left", "top", "right", "bottom"))
            version = content_hash(tables[name])
            yield Field(image, tables[name], named["slide"], box, _nuclei(tables[name], version))
        if alone := sorted(tables[name].name for name in tables.keys() - images.keys()):
            raise BenchError(f"{rgb} has no picture for {some(alone)}. Put it there, or remove the table.")


def _rgb_and_csv(folder: Path) -> Iterator[tuple[Path, Path]]:
    """At any depth, since the original and its unpacking add enclosing folders."""
    inner = {path.name.lower(): path for path in entries(folder) if path.is_dir()}
    if "rgb" in inner and "csv" in inner:
        yield inner["rgb"], inner["csv"]
    else:
        for path in inner.values():
            yield from _rgb_and_csv(path)


def _by_name(files: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        if (first := found.setdefault(file.stem.upper(), file)) != file:
            raise BenchError(f"{first} and {file} are of one field. Move one away.")
    return found


@lru_cache(maxsize=4096)
def _nuclei(table: Path, version: str) -> tuple[Nucleus, ...]:
    """Remembered for each `version` of the table, since two datasets read the same ones."""
    rows = read_table(table, "super_classification", lambda name: name if name in BOX else None)
    if not rows:
        raise BenchError(f"{table} lists no nucleus. Restore the file.")
    nuclei = []
    for row in rows:
        given = row.cells["super_classification"]
        if given.lower() in NO_CLASS:
            continue
        if given.lower() not in CLASSES:
            raise BenchError(f"{table}, line {row.line}: '{given}' is no class of NuCLS. Restore the file.")
        left, top, right, bottom = (_pixel(table, row, side) for side in BOX)
        nuclei.append(Nucleus((left + right) // 2, (top + bottom) // 2, CLASSES[given.lower()]))
    return tuple(sorted(nuclei))


def _pixel(table: Path, row: Row, side: str) -> int:
    cell = row.cells.get(side, "")
    if (number := int(cell) if cell.isdecimal() else number_in(cell)) is None:
        raise BenchError(f"{table}, line {row.line}: {side} is not a number. Restore the file.")
    return round(number)
