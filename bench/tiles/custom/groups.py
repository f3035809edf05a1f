"""Where a user's data says plainly which patient or slide a tile is from."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bench.errors import BenchError, Undecided, some
from bench.interfaces.settings import Settings
from bench.tiles.custom.listing import Listing, nests
from bench.tiles.custom.tables import filled, kind_of, values
from bench.tiles.ids import MANGLED, group_key, ids_in_paths, patient_in
from bench.tiles.tables import heading

FEWEST_SLIDES = 5
"""Fewer may be each patient's first, second and third."""


class Ids(Settings):
    """A column, or a pattern that finds an id in each image's path."""

    column: str | None = None
    pattern: str | None = None

    def read(self, listing: Listing) -> list[str]:
        if self.pattern:
            return [_id_in(self.pattern, origin) for origin in listing.origins]
        assert self.column
        ids = filled(listing, self.column)
        if listing.lines is not None:
            require_unmangled(str(listing.root), ids)
        return ids


class Found(NamedTuple):
    ids: Ids
    kind: str
    keys: list[str]


def given_ids(listing: Listing, typed: str) -> tuple[Ids, str]:
    """What `--group` names, and its kind."""
    is_column = heading(typed) in listing.columns and "\\" not in typed
    if not is_column and re.search(r"[\\.()[\]^$*+?|]", typed):
        return Ids(pattern=typed), "group"
    column = listing.column(typed)
    return Ids(column=column), kind_of(column) or "group"


def find_ids(listing: Listing, taken: Sequence[str | None]) -> list[Found]:
    """The plain ids, the one to split by in front. `taken` are the columns of the label and the split."""
    in_columns = _in_columns(listing, taken)
    found = list(in_columns)
    for pattern, kind, keys in ids_in_paths(listing.origins):
        is_tile_number = kind == "slide" and len(set(keys)) == len(keys)
        cuts_across = listing.lines is not None and not all(nests(other.keys, keys) for other in in_columns)
        if not is_tile_number and not cuts_across:
            found.append(Found(Ids(pattern=pattern), kind, keys))
    if (label := taken[0]) is not None:  # `case` may be 1 for a case and 0 for a control
        found = [one for one in found if not _same(one.keys, listing.columns[label])] or found
    if not found:
        return []
    coarsest = _coarsest(listing, found)
    # Slides that are numbered anew for each patient are no ids.
    finer = [one for one in found if one.ids != coarsest.ids and nests(one.keys, coarsest.keys)]
    return [coarsest, *sorted(finer, key=lambda one: one.kind not in ("patient", "slide"))]


def _coarsest(listing: Listing, found: Sequence[Found]) -> Found:
    def size(one: Found) -> tuple[int, bool]:
        return len(set(one.keys)), "patient" not in (one.ids.column or "")

    if not (patients := [one for one in found if one.kind == "patient"]):
        coarsest = min(found, key=size)
        if all(nests(one.keys, coarsest.keys) for one in found):
            return coarsest
        return next((one for one in found if one.kind == "slide"), coarsest)
    if listing.lines is not None:
        patients += [one for one in found if one.kind == "group"]
    coarsest = min(patients, key=size)
    for other in patients:
        if not nests(other.keys, coarsest.keys):
            raise _which_ids(listing, coarsest, other)
    for other in found:  # a tissue microarray holds many patients
        if FEWEST_SLIDES <= size(other)[0] < size(coarsest)[0] and nests(coarsest.keys, other.keys):
            return other._replace(kind="group")
    return coarsest


def _same(one: Sequence[str], other: Sequence[str]) -> bool:
    return nests(one, other) and nests(other, one)


def require_unmangled(table: str, ids: Sequence[str]) -> None:
    if mangled := sorted(filter(MANGLED.fullmatch, set(ids))):
        raise BenchError(
            f"{table} has the id {some(mangled)}, which a spreadsheet has rounded or taken for a date. "
            "Make the table again from its source, with that column as text."
        )


def _in_columns(listing: Listing, taken: Collection[str | None]) -> list[Found]:
    found = []
    for column, cells in listing.columns.items():
        kind = kind_of(column)
        if kind is None and all(map(patient_in, set(cells))):
            kind = "slide"
        if column in taken or kind is None or not any(values(listing, column)):
            continue
        keys = {cell: group_key(cell) for cell in set(cells)}
        if kind == "specimen" and len(keys) == len(cells) and not any(map(patient_in, keys)):
            continue  # the tile's own id
        found.append(Found(Ids(column=column), kind, [keys[cell] for cell in cells]))
    return found


def search(pattern: str, origin: str) -> re.Match[str] | None:
    try:
        return re.search(pattern, origin)
    except re.error as error:
        raise BenchError(f"--group {pattern} is no regular expression: {error}. Mend it.") from error


def _id_in(pattern: str, origin: str) -> str:
    found = search(pattern, origin)
    if not found or not (group := found[min(1, found.re.groups)]):
        raise BenchError(f"--group {pattern} finds nothing in {origin}. It must match every image's path.")
    return group


def _which_ids(listing: Listing, one: Found, other: Found) -> BenchError:
    first, second = (found.ids.column or f"'{found.ids.pattern}'" for found in (one, other))
    return Undecided(
        f"{listing.root} has ids in {first} and in {second}, and neither lies within the other.",
        {f"--group {name}": "if that is the patient" for name in (first, second)},
    )
