"""Splits as values: which tiles of a target are trained, validated and tested on in each repeat."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bench.cache import digest
from bench.engine.step import Context, Node
from bench.errors import BenchError
from bench.steps.data import Select, Selection
from bench.tiles.manifest import Manifest, Rows
from bench.tiles.splits import Split, monte_carlo, with_fewer_labels, with_test_rows


@dataclass(frozen=True, eq=False)
class Splits:
    manifest: Manifest
    repeats: tuple[Split, ...]
    notes: tuple[str, ...] = ()
    design: str = "official test part"
    """How the test tiles were chosen, in the words of a table's heading."""

    @cached_property
    def tested(self) -> Rows:
        """The rows that some repeat tests on."""
        return np.unique(np.concatenate([split.test for split in self.repeats]))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same tiles on the same sides."""
        sides = [[rows.tolist() for rows in (one.train, one.validation, one.test)] for one in self.repeats]
        return digest([self.manifest.fingerprint, digest(sides)])


@dataclass(frozen=True)
class Splitting(Node[Splits]):
    verb = "store"

    def content(self, context: Context) -> object:
        return context.get(self).fingerprint


@dataclass(frozen=True)
class MonteCarlo(Splitting):
    """The suite's splits."""

    tiles: Select
    repeats: int
    seed: int

    def compute(self, context: Context) -> Splits:
        selection = _scorable(context.get(self.tiles))
        manifest, notes = selection.manifest, list(selection.notes)
        repeats = monte_carlo(str(self), manifest, self.repeats, self.seed)
        if manifest.is_test.any():
            notes.append(
                f"{self}: all repeats share one test set of {len(repeats[0].test):,} tiles, "
                "so the standard deviation reflects only the choice of training and validation tiles."
            )
        return Splits(manifest, repeats, (*notes, *_caveats(str(self), manifest, repeats)))


@dataclass(frozen=True)
class HoldOut(Splitting):
    """Tests on the tiles that have this value in the column, and trains on those that have another."""

    tiles: Select
    column: str
    value: str
    repeats: int
    seed: int

    def compute(self, context: Context) -> Splits:
        selection = _scorable(context.get(self.tiles))
        manifest, name = selection.manifest, str(self.tiles)
        notes = [*selection.notes, f"{name}: all repeats test on the same tiles, held out by {self.column}."]
        if selection.opened.manifest.is_test.any():
            notes.append(f"{name}: its given test part is tested on too, and never trained on.")
        else:  # a part that was only set aside because the dataset is a source too
            manifest = replace(manifest, splits=np.full(len(manifest), ""))
        values, test = manifest.column(self.column), selection.having(self.column, self.value)
        rest = np.flatnonzero(~test & (values != "") & ~manifest.is_test)
        repeats = with_test_rows(str(self), manifest, np.flatnonzero(test), rest, self.repeats, self.seed)
        return Splits(manifest, repeats, (*notes, *_caveats(name, manifest, repeats, parts=("train",))))

    def __str__(self) -> str:
        return f"{self.tiles} ({self.column} {self.value})"


@dataclass(frozen=True)
class FewerLabels(Splitting):
    splits: MonteCarlo | HoldOut
    fraction: float
    seed: int

    def compute(self, context: Context) -> Splits:
        full = context.get(self.splits)
        repeats = with_fewer_labels(full.manifest, full.repeats, self.fraction, self.seed)
        train, validation = np.mean([(len(one.train), len(one.validation)) for one in repeats], axis=0)
        text = f"{100 * self.fraction:g}% is {train:,.0f} training and {validation:,.0f} validation tiles."
        return Splits(full.manifest, repeats, (*full.notes, f"{self.splits.tiles}: {text}"))

    def __str__(self) -> str:
        return f"{self.splits} with {100 * self.fraction:g}% of its labels"


@dataclass(frozen=True)
class Repeat(Splitting):
    """One repeat of some splits."""

    splits: Node[Splits]
    number: int

    def compute(self, context: Context) -> Splits:
        every = context.get(self.splits)
        return replace(every, repeats=(every.repeats[self.number],))


def _scorable(selection: Selection) -> Selection:
    opened = selection.opened
    if opened.may_leak and opened.manifest.classes:
        raise BenchError(
            f"{opened.dataset.name} is not scored, since its score could be wrong. {opened.question}"
        )
    return selection


def _caveats(
    name: str, manifest: Manifest, repeats: tuple[Split, ...], parts: tuple[str, ...] = ("test", "train")
) -> Iterator[str]:
    if (different := len({split.key for split in repeats})) < len(repeats):
        yield f"{name}: its groups allow only {different} different splits, so some repeats are equal."
    if not manifest.is_grouped:
        yield f"{name}: no patient or slide ids are known, so drawn splits are by tile and may share slides."
    words = {
        "test": ("test", "averages over classes leave it out"),
        "train": ("training", "it is never predicted"),
    }
    for part in parts:
        word, consequence = words[part]
        for number, label in enumerate(manifest.classes):
            if lacking := sum(number not in manifest.labels[getattr(split, part)] for split in repeats):
                where = f"in {lacking} of {len(repeats)} repeats"
                yield f"{name}: {label} has no {word} tile {where}; {consequence}."
    if lacking := sum(not len(split.validation) for split in repeats):
        yield (
            f"{name}: {lacking} of {len(repeats)} repeats can spare no validation part "
            "and use the middle C, the middle k or the last epoch."
        )
