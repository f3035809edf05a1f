"""Which of the tables in a user's folder list its images."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bench.errors import BenchError, Undecided, some
from bench.progress import note
from bench.tiles.custom import labels, locating, tables
from bench.tiles.custom.listing import Listing, template_fields
from bench.tiles.custom.masks import find_masks
from bench.tiles.custom.reading import NONE, Options, Reading
from bench.tiles.custom.splits import split_in
from bench.tiles.sheets import TABLE_SUFFIXES, read_sheets

STRAY_IMAGES = 5
"""So many may lie beside a dataset's own files, as the figures of its description do."""
MOST_TABLES = 20
"""A folder with more has one for each image or slide."""
SAMPLED_ROWS = 50


class Source(NamedTuple):
    listing: Listing
    reading: Reading
    """As far as it finds the images."""


def of_table(table: Path, template: str | None) -> Source:
    reading = Reading(template=template or locating.find_template(table))
    return Source(reading.listing(table), reading)


def tables_among(files: Sequence[Path], options: Options) -> list[Path]:
    found = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    if len(found) > MOST_TABLES:
        return []
    return [file for file in found if not (options.patients and file.samefile(options.patients))]


def for_labels(root: Path, sheets: Sequence[Path], images: Sequence[str], options: Options) -> Source | None:
    """`None` if none of them may hold labels."""
    found, unusable = _opened(root, sheets, images, options)
    found = {name: source for name, source in found.items() if _may_label(name, source)}
    if not found and not unusable:
        return None
    splits = _splits(found)
    others = {name: found[name] for name in found if not any(name in names for names in splits.values())}
    if len(splits) == 1 and not unusable and not any(map(locating.part_of, others)):
        [names] = splits.values()
        if sum(len(found[name].listing.origins) for name in names) >= max(map(_length, found.values())):
            return _joined(root, {name: found[name] for name in names}, passed_over=others)
    if len(found) == 1 and not unusable:
        [(name, source)] = found.items()
        if _lists_all(root, images, name, source.listing):
            note(f"It is read through {name}.")
            return source
    choices = {
        shlex.quote(str(root / folder)): f"for the split of {some(map(posixpath.basename, names))}"
        for folder, names in splits.items()
        if folder
    }
    for name, source in found.items():
        if name in others or "" in splits:
            choices[shlex.quote(str(root / name))] = f"for its {_length(source):,} images"
    choices |= {shlex.quote(str(table)): "to see why it cannot be read" for table in unusable}
    if images:
        choices |= labels.UNLABELLED
    raise Undecided(f"The folders in {root} give no classes, and its tables may.", choices)


def for_split(root: Path, sheets: Sequence[Path], images: Sequence[str], options: Options) -> Source | None:
    """If tables such as `train.csv` and `test.csv` divide the images among them."""
    named = [table for table in sheets if locating.part_of(table.relative_to(root).as_posix())]
    found, unusable = _opened(root, named, images, options)
    if not unusable and list(_splits(found).values()) == [list(found)]:
        return _joined(root, found)
    return None


def require_no_better_table(
    listing: Listing, sheets: Sequence[Path], reading: Reading, options: Options
) -> None:
    """A table among the folders may hold the ids or the split that their names lack."""
    for table in sheets:
        roles, flags = tables.roles_in(table), []
        is_part = locating.part_of(table.relative_to(listing.root).as_posix())
        if roles & tables.ID_HEADINGS.keys() and not (reading.group or options.group):
            flags.append("--group")
        has_split = "split" in roles or (is_part and _names_some(table, listing.origins))
        if has_split and not (reading.split or reading.slide_split or options.split):
            flags.append("--split")
        if flags:
            raise BenchError(
                f"{table} gives patients, slides or a split that the folders do not. Give its path in place "
                f"of the folder, or pass over it with {' '.join(f'{flag} {NONE}' for flag in flags)}."
            )
        if table.suffix.lower() not in (".txt", ".json"):
            note(f"{table.name} is not read. To take labels from it, give its path.")


def _opened(
    root: Path, sheets: Sequence[Path], images: Sequence[str], options: Options
) -> tuple[dict[str, Source], list[Path]]:
    """Those that list images, and those that seem meant to."""
    found, unusable = {}, []
    for table in sheets:
        try:
            found[table.relative_to(root).as_posix()] = of_table(table, options.path)
        except Undecided:
            unusable.append(table)
        except BenchError:
            has_labels = table.parent == root and "label" in tables.roles_in(table)
            if not options.path and (has_labels or _names_some(table, images)):
                unusable.append(table)
    return found, unusable


def _names_some(table: Path, images: Sequence[str]) -> bool:
    """Whether most of its first rows hold an image's name, whatever its header and its separator."""
    names = {posixpath.basename(origin).casefold() for origin in images}
    names |= {stem for stem, _ in map(posixpath.splitext, names) if not stem.isdigit()}
    with suppress(BenchError):
        for sheet in read_sheets(table):
            rows = [" ".join(cells).casefold() for _, cells in islice(sheet.readings[0](), SAMPLED_ROWS)]
            if 2 * sum(not names.isdisjoint(re.split(r"[\s,;|/\\\"]", row)) for row in rows) > len(rows):
                return True
    return False


def _may_label(name: str, source: Source) -> bool:
    """Kaggle's `sample_submission.csv` gives every image one label."""
    columns = source.listing.columns
    if (usual := labels.usual_label(source.listing)) and split_in(name) == "":
        return len(set(columns[usual[0]])) > 1
    return labels.may_have_labels(source.listing, template_fields(source.reading.template or ""))


def _splits(found: Mapping[str, Source]) -> dict[str, list[str]]:
    """By the folder that holds them, the tables with like columns of which each is another part."""
    by_folder = defaultdict(list)
    for name in filter(locating.part_of, found):
        folder = posixpath.dirname(name)
        by_folder[folder if split_in(posixpath.basename(name)) else posixpath.dirname(folder)].append(name)
    return {
        folder: names
        for folder, names in by_folder.items()
        if len(set(map(locating.part_of, names))) == len(names) > 1
        and len({frozenset(found[name].listing.columns) - {"split"} for name in names}) == 1
    }


def _joined(root: Path, parts: Mapping[str, Source], passed_over: Collection[str] = ()) -> Source:
    note(f"It is read through {some(parts)}, whose names give the split.")
    if passed_over:
        note(f"These are not read: {some(passed_over)}.")
    reading = Reading(tables={name: str(source.reading.template) for name, source in parts.items()})
    return Source(reading.listing(root), reading)


def _lists_all(root: Path, images: Sequence[str], table: str, listing: Listing) -> bool:
    """But for masks, and for the test images of a competition, whose labels are withheld."""
    listed = {posixpath.normpath(posixpath.join(table, "..", origin)) for origin in listing.origins}
    unlisted = set(images) - listed
    if not any(split_in(posixpath.dirname(origin)) == "test" for origin in listed):
        unlisted = {origin for origin in unlisted if split_in(posixpath.dirname(origin)) != "test"}
    return len(unlisted) <= STRAY_IMAGES or len(unlisted - find_masks(root, images)) <= STRAY_IMAGES


def _length(source: Source) -> int:
    return len(source.listing.origins)
