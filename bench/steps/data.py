"""From a dataset to stored tiles, and to the rows that may be pretrained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from bench.engine.step import Context, Node, Step
from bench.errors import BenchError, unknown
from bench.interfaces.dataset import Dataset
from bench.tiles.catalogue import OpenedDataset, open_dataset
from bench.tiles.hospitals import HOSPITAL, hospital_key
from bench.tiles.ids import value_key
from bench.tiles.manifest import Manifest, Rows, Subset
from bench.tiles.overlap import copies_among, copies_of_test, require_comparable_ids, touches_test
from bench.tiles.splits import capped, with_fixed_test
from bench.tiles.store import FORMAT, TileStore, decoded_tiles, write_store
from bench.tiles.tables import heading

if TYPE_CHECKING:
    from bench.steps.splits import Splits

ID_COLUMNS = ("group", "patient", "slide")
SHARED_BY_CHANCE = 0.01
"""Unrelated datasets may have a few tiles in common, such as blank ones."""


@dataclass(frozen=True, eq=False)
class Selection:
    """A dataset as the suite uses it."""

    unit: ClassVar[Literal["tile", "slide"]] = "tile"
    """What a row of `manifest` stands for."""

    opened: OpenedDataset
    whole: Manifest
    """Before the suite's caps, which must not decide whether a leak is seen."""
    manifest: Manifest
    notes: tuple[str, ...]
    """What a reader of scores on it should know."""

    @property
    def has_official_test(self) -> bool:
        return self.opened.dataset.info.official_split and bool(self.opened.manifest.is_test.any())

    def for_tuning(self, manifest: Manifest) -> NDArray[np.bool_]:
        return _for_tuning(self.opened.dataset, manifest)

    @cached_property
    def rows_in_dataset(self) -> Rows:
        """For each row of `manifest`, its place in the dataset's own, which no suite changes."""
        places = {origin: row for row, origin in enumerate(self.opened.manifest.origins.tolist())}
        return np.array([places[origin] for origin in self.manifest.origins.tolist()])

    def having(self, column: str, wanted: Sequence[str]) -> NDArray[np.bool_]:
        for value in sorted(set(wanted) - (known := set(self.whole.column(column).tolist()) - {""})):
            raise unknown(f"{column} of {self.opened.dataset.name}:", value, known)
        return np.isin(self.column(column), wanted)

    def column(self, name: str) -> NDArray[np.str_]:
        """For the rows of `manifest`, with each id spelt as the whole dataset mostly spells it."""
        return self.whole.column(name)[self.rows_in_dataset]


@dataclass(frozen=True)
class Select(Node[Selection]):
    verb = "store"

    dataset: type[Dataset]
    fixed_test: bool
    """Whatever may be pretrained on keeps one test part."""
    max_training_tiles: int | None
    max_test_tiles: int | None
    seed: int

    def compute(self, context: Context) -> Selection:
        opened = open_dataset(self.dataset)
        whole = opened.manifest
        if self.fixed_test:
            whole = with_fixed_test(whole, self.seed, never_tested=_for_tuning(self.dataset, whole))
        notes, copies = list(opened.caveats), copies_of_test(whole)
        if copies.any():
            notes.append(
                f"{self}: {copies.sum():,} training tiles are copies of test tiles and were left out."
            )
        clean = whole.take(~copies)
        used = capped(clean, self.max_training_tiles, self.max_test_tiles, self.seed)
        if len(used) < len(clean):
            notes.append(
                f"{self}: the suite uses a seeded draw of {len(used):,} of its {len(clean):,} tiles."
            )
        if not len(used):
            raise BenchError(f"{self} has no tiles to use. Add it again from a folder that has some.")
        return Selection(opened, whole, used, tuple(notes))

    def content(self, context: Context) -> object:
        return context.get(self).manifest.fingerprint

    @property
    def of_tiles(self) -> "Select":
        """A subclass may select whole slides."""
        return Select(self.dataset, self.fixed_test, self.max_training_tiles, self.max_test_tiles, self.seed)

    def shares_cohort_with(self, other: "Select") -> bool:
        cohort = self.dataset.info.cohort
        return str(self) == str(other) or (cohort is not None and cohort == other.dataset.info.cohort)

    def __str__(self) -> str:
        return self.dataset.name


@dataclass(frozen=True)
class Store(Step[TileStore]):
    kind, verb = "tiles", "store"

    tiles: Select
    size: int | Node[int]

    def key(self, context: Context) -> Mapping[str, object]:
        """Without code, since a store may outlive its images."""
        return {"format": FORMAT, "data": self.tiles.content(context), "size": self._size(context)}

    def run(self, context: Context, folder: Path) -> None:
        selection, size = context.get(self.tiles), self._size(context)
        tiles = decoded_tiles(selection.opened, selection.manifest, size, context.title(self, "Storing"))
        write_store(folder, selection.manifest, size, tiles)

    def load(self, context: Context, folder: Path) -> TileStore:
        # The stored manifest has no sketches, and the names of whichever dataset first had these pixels.
        return replace(TileStore.open(folder), manifest=context.get(self.tiles).manifest)

    def content(self, context: Context) -> object:
        return context.get(self).content

    def _size(self, context: Context) -> int:
        return context.get(self.size) if isinstance(self.size, Node) else self.size

    def __str__(self) -> str:
        return str(self.tiles) if isinstance(self.size, int) else f"{self.tiles} at its own size"


@dataclass(frozen=True)
class TestTiles(Node[Manifest]):
    """A target's manifest, with all that the cell may test on as its test part."""

    tiles: Select
    column: str | None = None
    values: tuple[str, ...] = ()
    """Given both, the cell tests on the tiles with one of these."""
    fixed: bool = False
    """The cell keeps the test part that is set aside for where the dataset is the source."""

    def compute(self, context: Context) -> Manifest:
        selection = context.get(self.tiles)
        whole = selection.whole
        if self.column is None:
            if self.fixed or selection.has_official_test:
                return whole
            return replace(whole, splits=np.where(selection.for_tuning(whole), "train", "test"))
        return replace(
            whole, splits=np.where(np.isin(whole.column(self.column), self.values), "test", "train")
        )


@dataclass(frozen=True)
class TrainingTiles(Node[Subset]):
    """Those of a source that are no test tiles of the run, nor their copies, nor of their patients."""

    verb = "store"

    tiles: Select
    held_out: tuple[TestTiles, ...]

    def compute(self, context: Context) -> Subset:
        source = context.get(self.tiles)
        manifest, notes = source.manifest, list(source.notes)
        usable = ~manifest.is_test
        for held in self.held_out:
            target, theirs = held.tiles, context.get(held)
            is_itself, same_cohort = str(target) == str(self), self.tiles.shares_cohort_with(target)
            if is_itself and held.column is None:
                continue  # its own test part is set aside, with the copies of it
            require_comparable_ids(source.opened, context.get(target).opened)
            touching = touches_test(manifest, theirs, same_cohort=same_cohort)
            if held.column:
                touching |= may_have(manifest, held.column, held.values, same_cohort)
            else:
                notes += self._notes(
                    target, (usable & touching).sum(), manifest.is_grouped and theirs.is_grouped
                )
            usable &= ~touching
        if usable.sum() < 2:
            names = ", ".join(dict.fromkeys([str(self), *map(str, self.held_out)]))
            raise BenchError(
                f"{self} cannot be a source: {usable.sum()} of its tiles remain once the test tiles of "
                f"{names} and their patients or slides are set aside. Any tile of a target may be tested on, "
                "unless it has a test split or is also a --source. Give it one, or choose another source."
            )
        return Subset(manifest, np.flatnonzero(usable), tuple(notes))

    def content(self, context: Context) -> object:
        return context.get(self).fingerprint

    def _notes(self, target: Select, overlap: int, have_ids: bool) -> Iterator[str]:
        if overlap:
            yield f"{self}: {overlap:,} tiles overlap test tiles of {target} and were not pretrained on."
        if self.tiles.shares_cohort_with(target) and not have_ids:
            yield (
                f"{self} and {target} may share patients or slides; "
                "without ids, only copies of tiles were looked for."
            )


@dataclass(frozen=True)
class SharesTiles(Node[bool]):
    """Whether a target trains on copies of these tiles."""

    source: Node[Subset]
    splits: "Node[Splits]"

    def compute(self, context: Context) -> bool:
        source, splits = context.get(self.source), context.get(self.splits)
        copies = copies_among(splits.manifest.take(splits.folds[0].train), source.manifest.take(source.rows))
        return bool(copies.mean() > SHARED_BY_CHANCE)


@dataclass(frozen=True)
class Overlaps(Node[bool]):
    """Whether a source has patients or tiles of a target in its cohort."""

    source: Select
    target: Select

    def compute(self, context: Context) -> bool:
        if not self.source.shares_cohort_with(self.target):
            return False
        ours, theirs = context.get(self.source).whole, context.get(self.target).whole
        every = replace(theirs, splits=np.full(len(theirs), "test"))
        return bool(touches_test(ours, every, same_cohort=True).mean() > SHARED_BY_CHANCE)


def _for_tuning(dataset: type[Dataset], manifest: Manifest) -> NDArray[np.bool_]:
    """The tiles that are never scored."""
    if not dataset.info.tuning_hospitals:
        return np.zeros(len(manifest), bool)
    return np.isin(manifest.column("hospital"), dataset.info.tuning_hospitals)


def may_have(manifest: Manifest, column: str, wanted: Sequence[str], same_cohort: bool) -> NDArray[np.bool_]:
    """Within a cohort, a tile without a value may have any. An id means nothing outside it."""
    is_id = heading(column) in ID_COLUMNS
    if not manifest.has_column(column):
        return np.full(len(manifest), same_cohort and not is_id)
    if is_id and not same_cohort:
        return np.zeros(len(manifest), bool)
    key = hospital_key if heading(column) == HOSPITAL else value_key
    values, keys = manifest.column(column), set(map(key, wanted))
    alike = [one for one in set(values.tolist()) if key(one) in keys]
    return np.isin(values, [*alike, ""] if same_cohort else alike)
