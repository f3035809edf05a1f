"""Splits as values: which tiles of a target are trained, validated and tested on in each repeat."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from bench.cache import digest
from bench.engine.step import Context, Node
from bench.errors import BenchError, some
from bench.results.record import REWEIGHTED
from bench.steps.data import Select, Selection
from bench.tiles.hospitals import HOSPITAL
from bench.tiles.manifest import UNLABELLED, Manifest, Rows
from bench.tiles.splits import Split, cross_validation, with_fewer_labels, with_test_rows


@dataclass(frozen=True, eq=False)
class Splits:
    manifest: Manifest
    folds: tuple[Split, ...]
    """Of every repeat. A repeat's predictions are joined and scored once."""
    notes: tuple[str, ...] = ()
    design: str = ""
    """How the test tiles were chosen, in the words of a table's heading."""
    holds_out_hospitals: bool = False
    """Then each hospital has a classifier of its own, which could gain by naming its commonest class."""

    def hospitals(self, rows: Rows) -> NDArray[np.int64] | None:
        """Their numbers, if the scores must be weighted by them."""
        if not self.holds_out_hospitals:
            return None
        return np.unique(self.manifest.column(HOSPITAL)[rows], return_inverse=True)[1]

    @cached_property
    def tested(self) -> Rows:
        """The rows that some fold tests on."""
        return np.unique(np.concatenate([split.test for split in self.folds]))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same tiles on the same sides."""

        def sides(split: Split) -> str:
            parts = [rows.tolist() for rows in (split.train, split.validation, split.test)]
            return digest([split.repeat, parts, list(map(sides, split.inner))])

        return digest([self.manifest.fingerprint, list(map(sides, self.folds))])


@dataclass(frozen=True)
class Splitting(Node[Splits]):
    verb = "store"

    def content(self, context: Context) -> object:
        return context.get(self).fingerprint


@dataclass(frozen=True)
class SuiteSplits(Splitting):
    """An official test part is used as it is. Otherwise every group is tested once in each repeat."""

    tiles: Select
    fixed: bool
    """The cell's source is this dataset, which therefore keeps one test part."""
    folds: int
    repeats: int
    seed: int

    def compute(self, context: Context) -> Splits:
        selection = _scorable(context.get(self.tiles))
        manifest, info = selection.manifest, self.tiles.dataset.info
        labelled = np.flatnonzero(manifest.labels != UNLABELLED)
        if selection.has_official_test or self.fixed:
            design = "official test part" if selection.has_official_test else "fixed test part"
            tested = labelled[manifest.is_test[labelled]]
            folds = with_test_rows(manifest, tested, labelled, self.repeats, self.seed)
            return _checked(str(self), selection, Splits(manifest, folds, design=design), tested)
        manifest, tested = _unsplit(manifest), labelled[~selection.for_tuning(manifest)[labelled]]
        column = info.folds_by if selection.unit == "tile" else None
        if column:
            values, design = manifest.column(column), f"each {column} held out"
            parts = (tested[values[tested] == value] for value in np.unique(values[tested]))
            drawn = (with_test_rows(manifest, part, labelled, self.repeats, self.seed) for part in parts)
            folds = tuple(sorted(chain(*drawn), key=lambda split: split.repeat))
        else:
            folds = cross_validation(manifest, tested, labelled, self.folds, self.repeats, self.seed)
            design = _cross_validated(selection, folds)
        if len(scored := {label for split in folds for label in manifest.labels[split.test].tolist()}) == 1:
            raise BenchError(
                f"{self} cannot be a target: only {manifest.classes[min(scored)]} lies in more than one "
                f"{info.group_kind}, so always naming it would score 100%. "
                f"Add tiles of another {info.group_kind} for the other classes."
            )
        splits = Splits(manifest, folds, design=design, holds_out_hospitals=_is_hospital(manifest, column))
        return _checked(str(self), selection, splits, tested)


@dataclass(frozen=True)
class TuningSplits(SuiteSplits):
    """Cross-validation within the tiles that no board tests on."""

    def compute(self, context: Context) -> Splits:
        selection = _scorable(context.get(self.tiles))
        manifest = selection.manifest
        free = selection.for_tuning(manifest)
        if selection.has_official_test:
            free = ~manifest.is_test
        if not len(rows := np.flatnonzero(free & (manifest.labels != UNLABELLED))):
            raise BenchError(
                f"{self} has no tuning data, since a board may test on any of its tiles. "
                "Give it a test split, or choose another target."
            )
        folds = cross_validation(manifest, rows, rows, self.folds, self.repeats, self.seed)
        design = f"tuning data, {_cross_validated(selection, folds)}"
        return _checked(str(self), selection, Splits(manifest, folds, design=design), rows)


@dataclass(frozen=True)
class HoldOut(Splitting):
    """Tests on the tiles with one of these values in the column, and trains on those with another."""

    tiles: Select
    column: str
    values: tuple[str, ...]
    repeats: int
    seed: int
    among: str | None = None
    """It uses the tiles with a value in this column, all of them, and no others."""

    def compute(self, context: Context) -> Splits:
        selection = _scorable(context.get(self.tiles))
        manifest, notes = selection.manifest, []
        if selection.has_official_test and not self.among:
            notes.append(f"{self.tiles}: its given test part is tested on too, and never trained on.")
        else:
            manifest = _unsplit(manifest)
        if selection.has_official_test and self.among:
            notes.append(f"{self.tiles}: these folds take the place of its given split.")
        labelled, held = manifest.labels != UNLABELLED, selection.having(self.column, self.values)
        if self.among:
            labelled &= manifest.column(self.among) != ""
        test = np.flatnonzero(labelled & held & ~selection.for_tuning(manifest))
        rest = np.flatnonzero(labelled & ~held & (manifest.column(self.column) != "") & ~manifest.is_test)
        folds = with_test_rows(manifest, test, rest, self.repeats, self.seed)
        if len(test) and not folds:
            raise BenchError(
                f"Without {self.what}, {self.tiles} has fewer than two classes to learn from. Add labelled "
                f"tiles of each class with another {self.column}."
            )
        splits = Splits(
            manifest, folds, tuple(notes), f"held out by {self.column}", _is_hospital(manifest, self.column)
        )
        return _checked(str(self.tiles), selection, splits)

    @property
    def what(self) -> str:
        return f"{self.column} {some(self.values, 1)}"

    def __str__(self) -> str:
        return f"{self.tiles} ({self.what})"


@dataclass(frozen=True)
class FewerLabels(Splitting):
    splits: SuiteSplits | HoldOut
    fraction: float
    seed: int

    def compute(self, context: Context) -> Splits:
        full = context.get(self.splits)
        folds = with_fewer_labels(full.manifest, full.folds, self.fraction, self.seed)
        unit = context.get(self.splits.tiles).unit
        labels = np.mean([len(split.labelled) for split in folds])
        text = f"{self.splits.tiles}: {100 * self.fraction:g}% is {labels:,.0f} labelled {unit}s."
        return replace(full, folds=folds, notes=(*full.notes, text))

    def __str__(self) -> str:
        return f"{self.splits} with {100 * self.fraction:g}% of its labels"


@dataclass(frozen=True)
class Fold(Splitting):
    """One of the folds of some splits, counted through all repeats."""

    splits: Node[Splits]
    number: int

    def compute(self, context: Context) -> Splits:
        every = context.get(self.splits)
        return replace(every, folds=(every.folds[self.number],))


def _scorable(selection: Selection) -> Selection:
    opened = selection.opened
    if opened.may_leak and opened.manifest.classes:
        raise BenchError(
            f"{opened.dataset.name} is not scored, since its score could be wrong. {opened.question}"
        )
    return selection


def _is_hospital(manifest: Manifest, column: str | None) -> bool:
    """Under any heading, such as the table's own `centre`."""
    if column is None or not manifest.has_column(HOSPITAL):
        return False
    values, hospitals = manifest.column(column).tolist(), manifest.column(HOSPITAL).tolist()
    return len(set(zip(values, hospitals, strict=True))) == len(set(values)) == len(set(hospitals))


def _unsplit(manifest: Manifest) -> Manifest:
    """Without a test part that was only set aside for where the dataset is the source."""
    return replace(manifest, splits=np.full(len(manifest), ""))


def _cross_validated(selection: Selection, folds: Sequence[Split]) -> str:
    unit = selection.opened.dataset.info.group_kind if selection.manifest.is_grouped else "tile"
    return f"{sum(not split.repeat for split in folds)}-fold cross-validation by {unit}"


def _checked(name: str, selection: Selection, splits: Splits, to_test: Rows | None = None) -> Splits:
    """With the notes that a reader of its scores needs. `to_test` are the rows that it set out to test."""
    if not splits.folds:
        raise BenchError(
            f"{name} cannot be a target: it needs labelled test tiles and, apart from their groups, "
            "training tiles of two or more classes. Add labelled tiles or choose another target."
        )
    caveats = _caveats(splits, selection.opened.dataset.info.group_kind, to_test)
    notes = (*selection.notes, *splits.notes, *(f"{name}: {text}" for text in caveats))
    design = splits.design if selection.unit == "tile" else f"{selection.unit}s, {splits.design}"
    if splits.holds_out_hospitals:
        design += REWEIGHTED
    return replace(splits, notes=notes, design=design)


def _caveats(splits: Splits, group_kind: str, to_test: Rows | None) -> Iterator[str]:
    manifest, folds = splits.manifest, splits.folds
    if (hospitals := splits.hospitals(splits.tested)) is not None:
        yield "test tiles are reweighted, to give all hospitals the same mix of classes."
        tested = manifest.labels[splits.tested]
        classes = len(np.unique(manifest.labels[manifest.labels != UNLABELLED]))
        if any(len(np.unique(tested[hospitals == one])) < classes for one in np.unique(hospitals)):
            yield "a hospital lacks a class, so guessing by hospital can still score above chance."
    if not manifest.is_grouped:
        yield "no patient or slide ids are known, so drawn splits are by tile and may share slides."
    for number, label in enumerate(manifest.classes):
        members = manifest.labels == number
        if manifest.is_grouped and len(np.unique(manifest.group_numbers[members])) == 1:
            yield f"{label} rests on one {group_kind}, so it cannot be both trained and tested on."
        if to_test is not None and not members[splits.tested].any():
            yield f"{label} has no test tile; averages over classes leave it out."
        if any(members[split.test].any() and not members[split.train].any() for split in folds):
            yield f"{label} is tested on where it has no training tile, and is never predicted there."
    first = np.concatenate([split.test for split in folds if not split.repeat])
    if to_test is not None and (untested := len(to_test) - len(first)):
        yield f"{untested:,} tiles are not tested on, since the other groups lack the classes to learn from."
    if lacking := sum(not split.inner or not len(split.validation) for split in folds):
        yield (
            f"{lacking} of {len(folds)} splits can spare no validation tiles "
            "and use the middle C, the middle k or the last epoch."
        )
