"""What a path that the user gives stands for: a folder of images, tables of them, or files that hold them."""

from collections.abc import Sequence
from pathlib import Path

from bench.errors import BenchError, counted, some
from bench.progress import note
from bench.tiles.custom import containers, folder_tables, folders
from bench.tiles.custom.folder_tables import STRAY_IMAGES, Source
from bench.tiles.custom.masks import find_masks
from bench.tiles.custom.reading import Options, Reading
from bench.tiles.folders import IMAGE_SUFFIXES, MANIFEST, SUMMARY, entries, files_in, require_tiling_ended
from bench.tiles.sheets import TABLE_SUFFIXES


def open_source(path: Path, options: Options) -> Source:
    root = _through_manifest(path) if path.is_dir() else path
    if root.is_dir():
        return _within(root, options)
    if containers.is_container(root):
        return _packed(root, [root, *containers.beside(root)], options)
    if root.suffix.lower() in TABLE_SUFFIXES:
        return folder_tables.of_table(root, options.path)
    raise BenchError(
        f"{path} is no folder, no table (CSV, Excel, Parquet) and no file of images (Parquet, NumPy, HDF5). "
        "Unpack an archive, cut a slide with `bench tile`, or save a sheet as .xlsx."
    )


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
    sheets = [] if options.labelled is False else folder_tables.tables_among(files, options)
    try:
        source = _folder(root, images, options)
    except BenchError:
        if found := folder_tables.for_labels(root, sheets, images, options):
            return found
        raise
    if "label" not in source.listing.columns or options.label:
        return folder_tables.for_labels(root, sheets, images, options) or source
    if "split" not in source.listing.columns and not (options.split or options.path):
        return folder_tables.for_split(root, sheets, images, options) or source
    return source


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
        note(f"Left out {counted(len(masks), 'mask')}: {some(sorted(masks), 2)}.")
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
