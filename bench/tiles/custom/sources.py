"""What a path that the user gives stands for: a folder of images, tables of them, or files that hold them."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.errors import BenchError, Undecided, some
from bench.progress import note
from bench.tiles.custom import containers, folders, labels, locating, tables
from bench.tiles.custom.listing import Listing, template_fields
from bench.tiles.custom.masks import find_masks
from bench.tiles.custom.reading import NONE, Options, Reading
from bench.tiles.folders import IMAGE_SUFFIXES, MANIFEST, SUMMARY, entries, files_in, require_tiling_ended
from bench.tiles.sheets import TABLE_SUFFIXES

STRAY_IMAGES = 5
"""So many may lie beside a dataset's own files, as the figures of its description do."""
MOST_TABLES = 20
"""A folder with more has one for each image or slide."""


class Source(NamedTuple):
    listing: Listing
    reading: Reading
    """As far as it finds the images."""


def open_source(path: Path, options: Options) -> Source:
    root = _through_manifest(path) if path.is_dir() else path
    if root.is_dir():
        return _within(root, options)
    if containers.is_container(root):
        return _packed(root, [root, *containers.beside(root)], options)
    if root.suffix.lower() in TABLE_SUFFIXES:
        return _table(root, options.path)
    raise BenchError(
        f"{path} is no folder, no table (CSV, Excel, Parquet) and no file of images (Parquet, NumPy, HDF5). "
        "Unpack an archive, cut a slide with `bench tile`, or save a sheet as .xlsx."
    )


def _table(table: Path, template: str | None) -> Source:
    reading = Reading(template=template or locating.find_template(table))
    return Source(reading.listing(table), reading)


def _packed(root: Path, files: Sequence[Path], options: Options) -> Source:
    folder = root if root.is_dir() else root.parent
    names = tuple(file.relative_to(folder).as_posix() for file in files)
    reading = Reading(template=options.path, containers=names)
    return Source(reading.listing(root), reading)


def _within(root: Path, options: Options) -> Source:
    """The folders of its images give the classes. Where they give none, its tables may."""
    files = list(files_in(root))
    images = [
        "/".join(file.parts[len(root.parts) :]) for file in files if file.suffix.lower() in IMAGE_SUFFIXES
    ]
    others = list(filter(containers.may_join, files))
    if len(images) <= STRAY_IMAGES and any(
        map(containers.holds_images if images else containers.is_container, others)
    ):
        return _packed(root, others, options)
    sheets = [file for file in others if file.suffix.lower() in TABLE_SUFFIXES]
    if options.labelled is not None or options.patients or len(sheets) > MOST_TABLES:
        sheets = []
    try:
        source = _folder(root, images, options)
    except BenchError:
        if found := _through_tables(root, sheets, images, options):
            return found
        raise
    if "label" in source.listing.columns and not options.label:
        return source
    return _through_tables(root, sheets, images, options) or source


def _through_tables(
    root: Path, sheets: Sequence[Path], images: Sequence[str], options: Options
) -> Source | None:
    """`None` if none of them may hold labels."""
    found, unusable = {}, []
    for table in sheets:
        try:
            source = _table(table, options.path)
        except BenchError:
            if table.parent == root and "label" in tables.roles_in(table) and not options.path:
                unusable.append(table)
        else:
            if labels.may_have_labels(source.listing, template_fields(source.reading.template or "")):
                found[table.relative_to(root).as_posix()] = source
    if not found and not unusable:
        return None
    parts = set(map(locating.part_of, found))
    are_alike = len({frozenset(source.listing.columns) for source in found.values()}) == 1
    if len(parts) == len(found) > 1 and all(parts) and are_alike and not unusable:
        note(f"It is read through {some(found)}, whose names give the split.")
        reading = Reading(tables={name: str(source.reading.template) for name, source in found.items()})
        return Source(reading.listing(root), reading)
    if len(found) == 1 and not unusable:
        [(name, source)] = found.items()
        unlisted = len(images) - len(source.listing.origins)
        if unlisted <= STRAY_IMAGES or unlisted <= len(find_masks(root, images)):
            note(f"It is read through {name}.")
            return source
    choices = {
        shlex.quote(str(root / name)): f"for its {len(source.listing.origins):,} images"
        for name, source in found.items()
    }
    choices |= {shlex.quote(str(table)): "to see why its images are not found" for table in unusable}
    if images:
        choices |= labels.UNLABELLED
    raise Undecided(f"The folders in {root} give no classes, and its tables may.", choices)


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


def _folder(root: Path, images: Sequence[str], options: Options) -> Source:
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
    return Source(listing, Reading(template=template, masks=tuple(sorted(masks))))


def require_no_better_table(root: Path, reading: Reading, options: Options) -> None:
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
