"""Deciding which columns, folders and names give the labels, the split and the ids of a user's tiles."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.errors import BenchError, some
from bench.interfaces.dataset import Part, Sample
from bench.progress import note
from bench.tiles.custom import tables
from bench.tiles.custom.folder_tables import require_no_better_table, tables_among
from bench.tiles.custom.groups import Ids, find_ids, given_ids
from bench.tiles.custom.labels import class_folders, find_label, given_label, usual_label
from bench.tiles.custom.listing import Listing, nests, template_fields
from bench.tiles.custom.locating import note_unlisted
from bench.tiles.custom.possible_ids import (
    FEW_TILES,
    end_of,
    in_table_of_slides,
    shared_across,
    shared_by_slides,
    shared_by_tiles,
)
from bench.tiles.custom.reading import NONE, Options, Reading
from bench.tiles.custom.slide_table import SlideTable
from bench.tiles.custom.sources import open_source
from bench.tiles.custom.splits import IN_PATH, find_split
from bench.tiles.folders import MANIFEST, files_in, is_tile_folder
from bench.tiles.hospitals import HOSPITAL, hospital_column
from bench.tiles.ids import group_key, names_a_slide, patient_in
from bench.tiles.manifest import with_test_part
from bench.tiles.tables import heading


class Settled(NamedTuple):
    root: Path
    reading: Reading
    group_kind: str
    samples: list[Sample]


def settle(path: Path, options: Options) -> Settled:
    """Decides how the data is read, and tells the user what it chose."""
    listing, reading = open_source(path, options)
    root = listing.root
    if not listing.origins:
        return Settled(root, reading, "group", [])
    table = SlideTable.read(Path(options.patients)) if options.patients else None
    fields = _fields(listing, reading)
    reading, kind = _roles(listing, reading, table, options, fields)
    if listing.lines is None:
        require_no_better_table(listing, tables_among(list(files_in(root)), options), reading, options)
    elif not listing.packed and root.name != MANIFEST:
        if not (reading.label or reading.one_hot or reading.slide_label or options.labelled is False):
            reading = reading.model_copy(update={"class_folders": class_folders(listing, options.labelled)})
        note_unlisted(listing)
    samples = reading.samples_of(listing)
    has_barcodes = all(patient_in(name or "") for name in {one.group for one in samples})
    are_patients = has_barcodes or (table and table.knows_patients)
    hospital = reading.hospital or hospital_column(samples[0].columns, has_barcodes=has_barcodes)
    if are_patients:
        kind = "patient"

    used = {
        reading.label,
        *reading.one_hot,
        reading.split,
        reading.slide_label,
        reading.slide_split,
        hospital,
    }
    used.update(
        tables.LABELS, [tables.SLIDE_LABEL], (ids.column for ids in (reading.group, reading.slide) if ids)
    )
    if options.path and listing.lines:
        used.update(fields)
    unread = [column for column in listing.columns if column not in used]
    _note_choices(listing, reading, kind, samples, [name for name in unread if name not in fields])
    joined = [name for name in samples[0].columns if name not in {*listing.columns, *used, HOSPITAL}]
    if joined and not are_patients:
        note(f"{options.patients} has no column patient. These are not read as one: {some(joined, 20)}.")
    if hospital != NONE and (hospital or has_barcodes):
        place = f"the column {hospital}" if hospital else "its TCGA barcode"
        note(f"Each tile's hospital is read from {place}. If that is wrong, give --hospital {NONE}.")
    # A patient may have several cases, and a name's `p12` may be a patch, so the kind alone does not tell.
    is_patient_column = reading.group and tables.SURELY_PATIENT.search(reading.group.column or "")
    if not (options.group or are_patients or is_patient_column):
        reading = _with_possible_ids(listing, reading, samples, unread, joined)
    return Settled(root, reading, kind, samples)


def _fields(listing: Listing, reading: Reading) -> list[str]:
    """The columns that name a table's images."""
    templates = [reading.template or "", *reading.tables.values()] if listing.lines else []
    return [name for template in templates for name in template_fields(template)]


def _roles(
    listing: Listing, reading: Reading, table: SlideTable | None, options: Options, fields: Sequence[str]
) -> tuple[Reading, str]:
    """With the kind of its groups."""
    columns, slide_label = _labels(listing, table, options, fields)
    label = columns[0] if len(columns) == 1 else None
    split, slide_split = _splits(listing, table, options, label, slide_label)
    group, slide, kind = _groups(listing, options, taken=(label, split, *columns))
    if table and table.unit == "patient" and not _has_barcodes(listing, group):
        _require_patients(listing, table, group, kind)
    chosen = {
        "label": label,
        "one_hot": () if label else columns,
        "split": split,
        "group": group,
        "slide": slide,
        "patients": options.patients,
        "slide_label": slide_label,
        "slide_split": slide_split,
        "hospital": options.hospital and heading(options.hospital),
    }
    return reading.model_copy(update=chosen), kind


def _require_patients(listing: Listing, table: SlideTable, group: Ids | None, kind: str) -> None:
    """Slide 7 must not get the row of patient 7. A pattern's ids are patients unless they say otherwise."""
    assert group
    are_named_so = re.search("(?i)slide|wsi", group.pattern or "") or any(
        map(names_a_slide, set(group.read(listing)))
    )
    if kind in ("slide", "specimen") or are_named_so:
        raise BenchError(
            f"{table.listing.root} has a row for each patient, and the tiles know only their slides. "
            "Give it a column slide."
        )


def _labels(
    listing: Listing, table: SlideTable | None, options: Options, fields: Sequence[str]
) -> tuple[tuple[str, ...], str | None]:
    """The column that labels each tile, or one for each class, and that of the table which labels slides."""
    if options.labelled is False:
        return (), None
    of_slides = table.label if table else None
    if options.label:
        if table and heading(options.label) not in listing.columns and "," not in options.label:
            return (), table.listing.column(options.label)
        return given_label(listing, options.label), of_slides
    if (usual := usual_label(listing)) or of_slides or listing.lines is None:
        return usual, of_slides
    if listing.root.name == MANIFEST and is_tile_folder(listing.folder):  # its column label is empty
        return (), None
    if options.labelled and not listing.packed:
        return (), None
    named = (heading(column) for column in (options.group, options.split, options.hospital) if column)
    return find_label(listing, set(named), fields), None


def _splits(
    listing: Listing, table: SlideTable | None, options: Options, label: str | None, slide_label: str | None
) -> tuple[str | None, str | None]:
    """The column that gives each tile's part, or else the one of the table that gives each slide's."""
    if not options.split:
        own = find_split(listing, label)
        return own, find_split(table.listing, slide_label) if table and not own else None
    if options.split.lower() == NONE:
        return None, None
    if table and heading(options.split) not in listing.columns:
        return None, table.listing.column(options.split)
    return listing.column(options.split), None


def _has_barcodes(listing: Listing, ids: Ids | None) -> bool:
    return ids is not None and all(map(patient_in, set(ids.read(listing))))


def _groups(
    listing: Listing, options: Options, taken: Sequence[str | None]
) -> tuple[Ids | None, Ids | None, str]:
    """The ids to split by, a second id by which other datasets may know the tiles, and the first's kind."""
    if options.group and options.group.lower() == NONE:
        group, slide, kind = None, None, "group"
    elif options.group:
        group, kind = given_ids(listing, options.group)
        columns = (Ids(column=name) for name in listing.columns if tables.kind_of(name) == "slide")
        slide = next((ids for ids in columns if ids != group), None)
    elif found := find_ids(listing, taken):
        group, slide, kind = found[0].ids, found[1].ids if found[1:] else None, found[0].kind
    else:
        group, slide, kind = None, None, "group"
    if options.patients and not group:
        raise BenchError("--patients needs each image's slide. Add a column slide, or --group.")
    return group, slide, kind


def _note_choices(
    listing: Listing, reading: Reading, kind: str, samples: Sequence[Sample], unread: Sequence[str]
) -> None:
    if listing.lines is None and reading.label:
        note(f"Its folders are read as {reading.template}. If they are no classes, add it with --unlabelled.")
    elif listing.lines is None and not reading.slide_label:
        note("It is read as an unlabelled pool. If its folders are classes, add it again with --labelled.")
    elif listing.lines is not None:
        if reading.template and not reading.containers and reading.template.strip("{}") not in tables.PATHS:
            note(f"Each row's image is {reading.template}.")
        if reading.class_folders:
            note(f"The folders in its paths are read as {reading.class_folders}.")
        if reading.one_hot:
            note(f"The columns {some(reading.one_hot, 20)} are read as one for each class.")
        if unread:
            note(f"Columns that give no label, id or split: {some(unread, 20)}.")
        for role, column in (("label", reading.label), ("split", reading.split)):
            if column == IN_PATH:
                note("The folders in its paths give the split. For random splits, add it with --split none.")
            elif column not in (None, role):
                note(f"The column {column} is read as the {role}.")
    if reading.slide_label:
        labelled = "slide" if reading.label else "slide, and each of its tiles,"
        note(f"Each {labelled} is labelled by the column {reading.slide_label} of {reading.patients}.")
    if reading.slide_split:
        note(f"The column {reading.slide_split} of {reading.patients} is read as the split.")
    if reading.group:
        column = reading.group.column
        place = f"the column {column}" if column and listing.lines else "its paths"
        names = sorted({str(sample.group) for sample in samples})
        if reading.patients and kind == "patient":
            place = reading.patients
        note(f"Each tile's {kind} is read from {place}: {some(names, 3)}.")
    if {sample.split for sample in samples} == {"train", "val"}:
        note("It has no test part, so val is tested on.")


def _with_possible_ids(
    listing: Listing,
    reading: Reading,
    samples: Sequence[Sample],
    unread: Sequence[str],
    joined: Sequence[str],
) -> Reading:
    groups, cells = [str(s.group) for s in samples], [(s.label, s.split) for s in samples]
    if not reading.group:
        found = shared_by_tiles(listing, unread, cells)
    else:
        found = shared_across(listing, unread, groups, _end(listing, reading.group))
        labels = [sample.label for sample in samples]
        found += shared_by_slides(listing, unread, groups, labels)
        columns = {name: [sample.columns[name] for sample in samples] for name in joined}
        found += in_table_of_slides(columns, groups, labels)
        if not found and len(groups) < FEW_TILES * len(set(groups)):
            found = [one for one in shared_by_tiles(listing, unread, cells) if not nests(one.values, groups)]
    if not found:
        return reading
    may_leak = _crosses(found[0].values, [sample.split for sample in samples])
    proposals = tuple(one.proposal() for one in found)
    return reading.model_copy(update={"possible_ids": proposals, "may_leak": may_leak})


def _end(listing: Listing, group: Ids) -> float:
    """Where the ids end in a path. A column stands before it, unless its heading says too little."""
    if group.pattern:
        return end_of(group.pattern, listing)
    is_vague = listing.lines is not None and tables.kind_of(str(group.column)) in ("group", "specimen")
    return math.inf if is_vague else 1


def _crosses(ids: Sequence[str], splits: Sequence[Part | None]) -> bool:
    """Whether an id can lie in the test part and outside it."""
    parts = with_test_part([split or "" for split in splits])
    placed = {(group_key(name), part == "test") for name, part in set(zip(ids, parts, strict=True)) if name}
    return "test" not in parts or any((name, False) in placed for name, tested in placed if tested)
