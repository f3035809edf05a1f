"""PatchCamelyon's test tiles with their slide and hospital, from the original files or from a table."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from bench import Archive, BenchError, Dataset, Sample, register
from bench.errors import some
from bench.tiles.custom.listing import Listing
from bench.tiles.custom.locating import read_listing
from bench.tiles.custom.tables import LABELS, SLIDE_LABEL, filled, kind_of, values
from bench.tiles.folders import entries, files_in, innermost
from bench.tiles.hospitals import HOSPITAL, hospital_column
from bench.tiles.ids import usual_spellings, value_key
from bench.tiles.tables import read_table

from .camelyon_files import REFERENCE, WITHDRAWN
from .pcam import CLASSES, FILES, PREFIX, PatchCamelyon, array, original, slide_id
from .zenodo import NOT_THE_ARCHIVE, zenodo

TABLE = "tiles.csv"
DIAGNOSES = dict.fromkeys(["negative", "normal"], "normal") | dict.fromkeys(
    ["micro", "macro", "tumor"], "tumor"
)
ORIGINAL_TILES = 32_768
TRANSCRIBED = "bd7b46c94a0ad8b17626790157a7c47ead0a5a345f5c92a86e06ee4c4ff6af96"
"""A hash of the ids in the one table that is known to have been transcribed."""
TEST_FILES = tuple(zenodo(2546921, PREFIX + name, *rest) for name, *rest in FILES if name.startswith("test"))


@register("pcam-hospitals")
class PatchCamelyonHospitals(Dataset):
    """PatchCamelyon's test tiles, trained on in one hospital and tested in the other, both ways."""

    takes_file = True
    info = PatchCamelyon.info.model_copy(
        update={
            "folds_by": "hospital",
            "layout": f"the {PREFIX}test_* files and Camelyon16's reference.csv, "
            f"or a {TABLE} with the columns path, label, slide and hospital",
            "archive": Archive(folder="pcam", files=(*TEST_FILES, REFERENCE), unpacked=910_000_000),
        }
    )

    def samples(self, root: Path) -> Sequence[Sample]:
        samples = [sample for sample in self._all(root) if sample.group not in WITHDRAWN]
        if len({sample.columns["hospital"] for sample in samples}) == 1:
            raise BenchError(f"{root} has tiles of one hospital only. Give it those of both.")
        return samples

    def _all(self, root: Path) -> Iterator[Sample]:
        if root.is_file():
            return _from_table(root)
        if tables := [path for path in entries(root) if path.name.lower() == TABLE]:
            return _from_table(tables[0])
        folder = innermost(root, "pcam") or root
        if any(folder.glob(f"{PREFIX}*")):
            return _from_original(folder, root)
        raise BenchError(
            f"Nothing in {root} tells a tile's slide and hospital. It should hold {self.info.layout}."
        )

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        if file := samples[0].container:
            count = len(array(file, "x"))
            size = f"{count:,} test tiles where the original has {ORIGINAL_TILES:,}"
            return [] if count == ORIGINAL_TILES else [f"{self.name}: a copy with {size}. {NOT_THE_ARCHIVE}"]
        ids = sorted((PurePosixPath(one.origin).stem, one.group, one.columns["hospital"]) for one in samples)
        source = "come from a table, not from PCam's own metadata"
        if hashlib.sha256(repr(ids).encode()).hexdigest() == TRANSCRIBED:
            source = "were transcribed by a model from a public copy of PCam's metadata"
        lossy = any(sample.origin.lower().endswith((".jpg", ".jpeg")) for sample in samples)
        return [
            f"{self.name}: a copy of {len(samples):,} test tiles as {'JPEG' if lossy else 'image'} files, "
            f"whose slide ids {source}. {NOT_THE_ARCHIVE}"
        ]


def _from_original(folder: Path, root: Path) -> Iterator[Sample]:
    samples = [one for one in original(folder, ["test"], with_slides=True) if one.group not in WITHDRAWN]
    cure = f"Put {REFERENCE.url} in {root}."
    references = [file for file in files_in(root) if file.name.lower() == "reference.csv"]
    if not references:
        raise BenchError(
            f"PCam's files name no hospital, and {root} lacks Camelyon16's reference.csv. {cure}"
        )
    if len(references) > 1:
        raise BenchError(f"{root} has a reference.csv twice: {some(list(map(str, references)))}. Keep one.")
    try:
        rows = read_table(references[0], "center", lambda name: name if name == "image" else None)
    except BenchError as error:
        raise BenchError(f"{error}\nCamelyon16's older reference.csv names no hospital. {cure}") from error
    by_slide = {slide_id(row.cells.get("image", "")): row.cells for row in rows}
    hospitals = {slide: cells["center"] for slide, cells in by_slide.items()}
    if unknown := sorted({str(one.group) for one in samples if not hospitals.get(str(one.group))}):
        raise BenchError(f"{references[0]} gives no center for {some(unknown)}. {cure}")
    for sample in samples:
        cells = by_slide[str(sample.group)]
        columns = _columns(cells["center"], cells.get("type", ""), str(references[0]))
        yield replace(sample, split=None, columns=columns)


def _from_table(table: Path) -> Iterator[Sample]:
    listing = read_listing(table)
    labels = _column(listing, "label", LABELS)
    slides = _column(
        listing, "slide", ["slide", *(name for name in listing.columns if kind_of(name) == "slide")]
    )
    hospitals = _column(listing, HOSPITAL, [hospital_column(listing.columns) or HOSPITAL])
    diagnoses = values(listing, SLIDE_LABEL) if SLIDE_LABEL in listing.columns else [""] * len(labels)
    spelling, hospital_of = usual_spellings(hospitals, value_key), dict[str, str]()
    for row, origin in enumerate(listing.origins):
        label, slide, hospital = labels[row].lower(), slide_id(slides[row]), spelling[hospitals[row]]
        place = f"{table}, {listing.place(row)}"
        if label not in CLASSES:
            raise BenchError(f"{place}: '{labels[row]}' is no class of PCam. Write normal or tumor.")
        if not re.fullmatch(r"test_\d{3}", slide):
            raise BenchError(
                f"{place}: {slides[row]} is no test slide, such as test_001. List only PCam's test tiles, "
                "since methods are pretrained on the others."
            )
        if hospital_of.setdefault(slide, hospital) != hospital:
            raise BenchError(f"{place}: {slide} has a second hospital. Give each slide one.")
        columns = _columns(hospital, diagnoses[row], place)
        yield Sample(origin, listing.folder / origin, label, slide, columns=columns)


def _columns(hospital: str, diagnosis: str, place: str) -> dict[str, str]:
    if not diagnosis:
        return {HOSPITAL: hospital}
    if diagnosis.lower() not in DIAGNOSES:
        raise BenchError(f"{place}: '{diagnosis}' is no diagnosis of Camelyon16. Write normal or tumor.")
    return {HOSPITAL: hospital, SLIDE_LABEL: DIAGNOSES[diagnosis.lower()]}


def _column(listing: Listing, name: str, headings: Sequence[str]) -> list[str]:
    for heading in headings:
        if heading in listing.columns:
            return filled(listing, heading)
    raise BenchError(f"{listing.root} has no column '{name}'. It needs path, label, slide and hospital.")
