"""How a user's folder or table is read: where its labels, ids and split come from."""

import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from bench.errors import BenchError, some, unknown
from bench.interfaces.dataset import Part, Sample
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.tiles.custom import folders, tables
from bench.tiles.custom.groups import Ids, find_ids, given_ids
from bench.tiles.custom.listing import Listing, nests, template_fields
from bench.tiles.custom.masks import find_masks
from bench.tiles.custom.possible_ids import (
    FEW_TILES,
    Proposal,
    end_of,
    in_table_of_slides,
    shared_across,
    shared_by_slides,
    shared_by_tiles,
)
from bench.tiles.custom.slide_table import SlideTable
from bench.tiles.custom.splits import IN_PATH, find_split, read_splits
from bench.tiles.folders import MANIFEST, SUMMARY, entries, require_tiling_ended
from bench.tiles.hospitals import HOSPITAL, hospital_column
from bench.tiles.ids import group_key, patient_in, usual_spellings, value_key
from bench.tiles.manifest import with_test_part
from bench.tiles.tables import heading, tidy

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
NONE = "none"


class Options(Settings):
    """What the user has said, named as the flags are."""

    labelled: bool | None = None
    label: str | None = None
    group: str | None = None
    split: str | None = None
    hospital: str | None = None
    path: str | None = None
    patients: str | None = None
    disease: str | None = None
    cohort: str | None = None


class Reading(Settings):
    """What was settled when the data was added, so that opening it guesses nothing."""

    template: str | None = None
    masks: tuple[str, ...] = ()
    label: str | None = None
    split: str | None = None
    group: Ids | None = None
    slide: Ids | None = None
    patients: str | None = None
    """The path of a table of slides or patients."""
    slide_label: str | None = None
    """A column of that table. It also labels the tiles, if they have no `label`."""
    slide_split: str | None = None
    """Another, in place of `split`."""
    hospital: str | None = None
    """A column that the user has named, or "none"."""
    possible_ids: tuple[Proposal, ...] = ()
    """What tiles share beyond their group, while the user has not said whether it is an id."""
    may_leak: bool = False
    """Whether the first of those could lie on both sides of a split."""

    def samples(self, root: Path) -> list[Sample]:
        if not root.is_dir():
            return self.samples_of(tables.read_listing(root, self.template))
        masks = set(self.masks)
        origins = [origin for origin in folders.image_origins(root) if origin not in masks]
        return self.samples_of(folders.read_folder(root, origins, self.template or "*"))

    def samples_of(self, listing: Listing) -> list[Sample]:
        if not listing.origins:
            return []
        blank = [""] * len(listing.origins)
        table = SlideTable.read(Path(self.patients)) if self.patients else None
        groups, slides, joined = self._ids(listing, table) if self.group else (blank, blank, {})
        others = joined | {name: cells for name, cells in listing.columns.items() if name != self.label}
        labels = joined[self.slide_label] if self.slide_label else blank
        if self.slide_label:
            others[tables.SLIDE_LABEL] = labels
        if self.label:
            labels = tables.values(listing, self.label)
        labels = _spelt_alike("label", labels, value_key)
        splits = read_splits(listing, self.split) if self.split else [None] * len(blank)
        if table and self.slide_split:
            splits = read_splits(Listing(table.listing.root, listing.origins, joined), self.slide_split)
        if self.hospital:
            if self.hospital not in (NONE, *others):
                raise unknown("column for --hospital:", self.hospital, others)
            others[HOSPITAL] = blank if self.hospital == NONE else others[self.hospital]
        return [
            Sample(
                origin,
                listing.folder / origin,
                label=labels[row] or None,
                group=groups[row] or None,
                split=splits[row],
                slide=slides[row] or None,
                columns={name: cells[row] for name, cells in others.items()},
            )
            for row, origin in enumerate(listing.origins)
        ]

    def _ids(
        self, listing: Listing, table: SlideTable | None
    ) -> tuple[list[str], list[str], dict[str, list[str]]]:
        """Each tile's group, its slide if that is another id, and what the table says of either."""
        assert self.group
        ids = self.group.read(listing)
        slides = [""] * len(ids)
        if self.slide:
            column = self.slide.column
            slides = tables.values(listing, column) if column else self.slide.read(listing)
        groups, joined = ids, {}
        if table and table.unit == "slide":
            slides = [slide or name for slide, name in zip(slides, ids, strict=True)]
            if table.knows_patients:
                groups = table.patients(slides)
        if table:
            joined = table.columns(slides if table.unit == "slide" else ids, self.slide_label)
        barcodes = {name: patient_in(name) for name in set(groups)}
        slides = [
            slide or (name if barcodes[name] else "") for slide, name in zip(slides, groups, strict=True)
        ]
        groups = [barcodes[name] or name for name in groups]
        return _spelt_alike("group", groups, lambda name: tidy(name).casefold()), slides, joined


class Settled(NamedTuple):
    root: Path
    reading: Reading
    group_kind: str
    samples: list[Sample]


def settle(path: Path, options: Options) -> Settled:
    """Decides how the data is read, and tells the user what it chose."""
    root = _through_manifest(path) if path.is_dir() else path
    if root.is_dir():
        listing, reading = _folder(root, options)
    elif root.suffix.lower() in TABLE_SUFFIXES:
        listing, reading = tables.read_listing(root, options.path), Reading(template=options.path)
    else:
        raise BenchError(f"{path} is neither a folder nor a CSV or TSV file. Save a sheet as 'CSV UTF-8'.")
    if not listing.origins:
        return Settled(root, reading, "group", [])

    table = SlideTable.read(Path(options.patients)) if options.patients else None
    label, slide_label = _labels(listing, table, options)
    split, slide_split = _splits(listing, table, options, label, slide_label)
    group, slide, kind = _groups(listing, options, taken=(label, split))
    if table and table.unit == "patient" and kind == "slide" and not _has_barcodes(listing, group):
        raise BenchError(
            f"{options.patients} has a row for each patient, and the tiles know only their slides. "
            "Give it a column slide."
        )
    chosen = {"label": label, "split": split, "group": group, "slide": slide, "patients": options.patients}
    hospital = options.hospital and heading(options.hospital)
    reading = reading.model_copy(
        update=chosen | {"slide_label": slide_label, "slide_split": slide_split, "hospital": hospital}
    )
    if root.is_dir():
        _require_no_better_table(root, reading, options)
    samples = reading.samples_of(listing)
    has_barcodes = all(patient_in(name or "") for name in {one.group for one in samples})
    are_patients = has_barcodes or (table and table.knows_patients)
    hospital = hospital or hospital_column(samples[0].columns, has_barcodes=has_barcodes)
    if are_patients:
        kind = "patient"

    used = {
        label,
        split,
        slide_label,
        slide_split,
        tables.SLIDE_LABEL,
        hospital,
        *(ids.column for ids in (group, slide) if ids),
    }
    used.update(tables.LABELS, template_fields(options.path or "") if listing.lines else ())
    unread = [column for column in listing.columns if column not in used]
    _note_choices(listing, reading, kind, samples, unread)
    joined = [name for name in samples[0].columns if name not in {*listing.columns, *used, HOSPITAL}]
    if joined and not are_patients:
        note(f"{options.patients} has no column patient. These are not read as one: {some(joined, 20)}.")
    if hospital != NONE and (hospital or has_barcodes):
        place = f"the column {hospital}" if hospital else "its TCGA barcode"
        note(f"Each tile's hospital is read from {place}. If that is none, add it with --hospital {NONE}.")
    # A patient may have several cases, and a name's `p12` may be a patch, so the kind alone does not tell.
    is_patient_column = group and tables.SURELY_PATIENT.search(group.column or "")
    if not (options.group or are_patients or is_patient_column):
        reading = _with_possible_ids(listing, reading, samples, unread, joined)
    return Settled(root, reading, kind, samples)


def _through_manifest(folder: Path) -> Path:
    """Read as plain folders, the output of tiling would have its overviews among the tiles, and no ids."""
    if (folder / MANIFEST).is_file():
        return folder / MANIFEST
    require_tiling_ended(folder)
    near = [folder.parent, *(path for path in entries(folder) if path.is_dir())]
    for other in near:
        if (other / SUMMARY).exists() and (other != folder.parent or folder.name == "tiles"):
            raise BenchError(f"{other} is the output of `bench tile`. Give that folder itself.")
    return folder


def _folder(root: Path, options: Options) -> tuple[Listing, Reading]:
    images = folders.image_origins(root)
    if masks := find_masks(root, images):
        note(f"Left out {len(masks):,} masks: {some(sorted(masks), 2)}.")
    origins = [origin for origin in images if origin not in masks]
    template = options.path or (
        folders.find_template(root, origins, options.labelled, options.group) if origins else "*"
    )
    listing = folders.read_folder(root, origins, template)
    if others := sorted(set(origins) - set(listing.origins)):
        if not listing.origins:
            raise BenchError(f"--path {template} fits no image in {root}, such as {others[0]}. Mend it.")
        note(f"Left out {len(others):,} images that do not fit {template}: {some(others, 2)}.")
    return listing, Reading(template=template, masks=tuple(sorted(masks)))


def _require_no_better_table(root: Path, reading: Reading, options: Options) -> None:
    """A table among the folders may hold the ids or the split that their names lack."""
    for table in (file for file in entries(root) if file.suffix.lower() in TABLE_SUFFIXES):
        roles, flags = tables.roles_in(table), []
        if roles & tables.ID_HEADINGS.keys() and not (reading.group or options.group):
            flags.append("--group")
        if "split" in roles and not (reading.split or reading.slide_split or options.split):
            flags.append("--split")
        if flags:
            raise BenchError(
                f"{table} gives patients, slides or a split that the folders do not. Give its path in place "
                f"of the folder, or pass over it with {' '.join(f'{flag} {NONE}' for flag in flags)}."
            )
        if table.suffix.lower() != ".txt":
            note(f"{table.name} is not read. To take labels from it, give its path.")


def _labels(listing: Listing, table: SlideTable | None, options: Options) -> tuple[str | None, str | None]:
    """The column that labels each tile, and the one of the table that labels each slide."""
    if options.labelled is False:
        return None, None
    of_slides = table.label if table else None
    if not options.label:
        return next((name for name in tables.LABELS if name in listing.columns), None), of_slides
    if table and heading(options.label) not in listing.columns:
        return None, table.listing.column(options.label)
    return listing.column(options.label), of_slides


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


def _spelt_alike(role: str, values: list[str], key: Callable[[str], Hashable]) -> list[str]:
    spelling = usual_spellings(values, key)
    if merged := [f"'{value}' as '{usual}'" for value, usual in spelling.items() if value != usual]:
        note(f"Reading the {role} {some(merged)}.")
    return [spelling[value] for value in values]
