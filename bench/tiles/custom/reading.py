"""How a user's folder or table is read: where its labels, ids and split come from."""

from collections.abc import Callable, Hashable
from pathlib import Path

from pydantic import Field

from bench.errors import some, unknown
from bench.interfaces.dataset import Sample
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.tiles.custom import folders, tables
from bench.tiles.custom.containers import read_containers
from bench.tiles.custom.groups import Ids
from bench.tiles.custom.labels import read_class_folders, read_one_hot
from bench.tiles.custom.listing import Listing
from bench.tiles.custom.locating import read_listing, read_listings
from bench.tiles.custom.possible_ids import Proposal
from bench.tiles.custom.slide_table import SlideTable
from bench.tiles.custom.splits import read_splits
from bench.tiles.hospitals import HOSPITAL
from bench.tiles.ids import patient_in, usual_spellings, value_key
from bench.tiles.tables import tidy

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
    mpp: float | None = None


class Reading(Settings):
    """What was settled when the data was added, so that opening it guesses nothing."""

    template: str | None = None
    masks: tuple[str, ...] = ()
    containers: tuple[str, ...] = ()
    """Files that hold the images, and those that tell of them."""
    tables: dict[str, str] = Field(default_factory=dict)
    """If a folder is read through its tables, the template of each."""
    label: str | None = None
    one_hot: tuple[str, ...] = ()
    """A column for each class, in place of `label`."""
    class_folders: str | None = None
    """In place of those, the template by which the folders in a table's paths give the classes."""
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

    def listing(self, root: Path) -> Listing:
        if self.containers:
            folder = root if root.is_dir() else root.parent
            return read_containers(root, [folder / name for name in self.containers], self.template)
        if self.tables:
            return read_listings(root, self.tables)
        if not root.is_dir():
            return read_listing(root, self.template)
        masks = set(self.masks)
        origins = [origin for origin in folders.image_origins(root) if origin not in masks]
        return folders.read_folder(root, origins, self.template or "*")

    def samples_of(self, listing: Listing) -> list[Sample]:
        if not listing.origins:
            return []
        blank = [""] * len(listing.origins)
        table = SlideTable.read(Path(self.patients)) if self.patients else None
        groups, slides, joined = self._ids(listing, table) if self.group else (blank, blank, {})
        labelling = {self.label, *self.one_hot}
        others = joined | {name: cells for name, cells in listing.columns.items() if name not in labelling}
        labels = joined[self.slide_label] if self.slide_label else blank
        if self.slide_label:
            others[tables.SLIDE_LABEL] = labels
        if self.label:
            labels = tables.values(listing, self.label)
        if self.one_hot:
            labels = read_one_hot(listing, self.one_hot)
        if self.class_folders:
            labels = read_class_folders(listing, self.class_folders)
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
                listing.packed[row].image if listing.packed else listing.folder / origin,
                label=labels[row] or None,
                group=groups[row] or None,
                split=splits[row],
                container=listing.packed[row].container if listing.packed else None,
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


def _spelt_alike(role: str, values: list[str], key: Callable[[str], Hashable]) -> list[str]:
    spelling = usual_spellings(values, key)
    if merged := [f"'{value}' as '{usual}'" for value, usual in spelling.items() if value != usual]:
        note(f"Reading the {role} {some(merged)}.")
    return [spelling[value] for value in values]
