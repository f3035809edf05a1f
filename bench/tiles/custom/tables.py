"""The columns of a user's table, and what their headings mean."""

import re
from contextlib import suppress
from pathlib import Path

from bench.errors import BenchError, some
from bench.tiles.custom.listing import Listing
from bench.tiles.tables import FAILED_FORMULA, MISSING, read_table

_ENDING = r"(?:_?(?:id|uid|uuid|identifier|barcode|submitter|name|no|nr|num|number|code|key|ref|index|idx)s?)"


def _id_heading(words: str) -> re.Pattern[str]:
    """`patient`, `PatientID` and `bcr_patient_barcode`, but not `patient_age` or `is_patient`."""
    return re.compile(rf"(?:id_)?(?:{words})s?|(?:\w+_)?(?:{words}){_ENDING}+")


SURELY_PATIENT = re.compile("patient(?:in)?|participant|subject|donor|individual|person|mrn|animal|mouse")
ID_HEADINGS = {
    "group": _id_heading("group"),
    "patient": _id_heading(f"{SURELY_PATIENT.pattern}|case|pat|pt|pid"),
    "slide": _id_heading("slide|wsi"),
    "specimen": _id_heading("specimen|sample|biopsy|accession|lesion"),
}
"""By the kind of group."""


def _spelt(*words: str) -> tuple[str, ...]:
    endings = ("", "_id", "id", "s", "_name", "_no", "_nr", "_num", "_number")
    return tuple(word + ending for word in words for ending in endings)


PATHS = (
    *("path", "paths", "file_path", "filepath", "image_path", "filename"),
    *_spelt("file", "image"),
    *("tile_path", "patch_path", "img_path", "tile", "patch", "img"),
)
LABELS = _spelt("label", "class")
SLIDE_LABEL = "slide_label"
"""The column with a slide's diagnosis, where its tiles have labels of their own."""
SPLIT_HEADINGS = ("split", "splits", "partition", "subset")
"""Of several that a table fills, the first counts."""


def kind_of(column: str) -> str | None:
    return next((kind for kind, pattern in ID_HEADINGS.items() if pattern.fullmatch(column)), None)


def role_of(column: str) -> str | None:
    roles = {"path": PATHS, "label": LABELS, "split": SPLIT_HEADINGS}
    return next((role for role, names in roles.items() if column in names), kind_of(column))


def roles_in(table: Path) -> set[str | None]:
    """Of its filled columns. Empty if it is no table of images, patients or slides."""
    for key in ("path", "patient", "slide", "label"):
        with suppress(BenchError):
            rows = read_table(table, key, role_of)
            return {role_of(name) for row in rows[:1] for name, cell in row.cells.items() if cell}
    return set()


def read_columns(table: Path, key: str = "path") -> Listing:
    """Without its images, which a column whose role is `key` may name."""
    rows = read_table(table, key, role_of, needs_key=False)
    if not rows:
        raise BenchError(f"{table} has no rows below its header. List one image in each row.")
    columns = {name: [row.cells[name] for row in rows] for name in rows[0].cells}
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return Listing(table, [], columns, [row.line for row in rows], titles=rows[0].titles)


def values(listing: Listing, column: str) -> list[str]:
    """Empty where a table's cell says that the value is missing, as R's NA does."""
    if column not in listing.columns:
        raise BenchError(
            f"{listing.root} no longer has the column {column}. Restore it, or add the data again."
        )
    cells = listing.columns[column]
    if listing.lines is None:
        return cells
    distinct = set(cells)
    for cell in filter(FAILED_FORMULA.fullmatch, sorted(distinct)):
        place = listing.place(cells.index(cell))
        raise BenchError(f"{listing.root}, {place}: {cell} is a spreadsheet's error. Mend the cell.")
    missing = set(filter(MISSING.fullmatch, distinct))
    return ["" if cell in missing else cell for cell in cells]


def filled(listing: Listing, column: str) -> list[str]:
    cells = values(listing, column)
    if blank := [listing.place(row) for row, cell in enumerate(cells) if not cell]:
        raise BenchError(f"{listing.root} has no {column} in {some(blank)}. Give every row one.")
    return cells
