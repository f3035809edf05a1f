"""Seeded splits: the fixed test part, a suite's caps, and the Monte Carlo repeats."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator, default_rng
from numpy.typing import NDArray

from bench.errors import BenchError
from bench.tiles.manifest import UNLABELLED, Manifest, Rows

TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.2
ATTEMPTS = 200
# Each kind of split has its own random stream.
FIXED_TEST, CAP, REPEAT, LABELS = range(4)


@dataclass(frozen=True, eq=False)
class Split:
    """Rows of one repeat."""

    train: Rows
    validation: Rows
    test: Rows

    @property
    def key(self) -> bytes:
        """Equal for equal splits."""
        return np.concatenate([self.validation, [-1], self.test]).tobytes()


def with_fixed_test(manifest: Manifest, seed: int) -> Manifest:
    """Sets a test part aside, unless there is an official one or there are no labels to test on."""
    labelled = np.flatnonzero(manifest.labels != UNLABELLED)
    if manifest.is_test.any() or not len(labelled):
        return manifest
    rows = _hold_out(manifest, labelled, TEST_FRACTION, default_rng([seed, FIXED_TEST]), every_class=True)
    test = np.isin(np.arange(len(manifest)), rows)
    if manifest.is_grouped:
        test = np.isin(manifest.group_numbers, manifest.group_numbers[rows])  # with their unlabelled tiles
    return replace(manifest, splits=np.where(test, "test", "train"))


def capped(manifest: Manifest, training: int | None, test: int | None, seed: int) -> Manifest:
    """At most so many tiles in each part, with the classes in proportion and none lost."""
    kept = []
    for part, (inside, cap) in enumerate([(~manifest.is_test, training), (manifest.is_test, test)]):
        kept.append(stratified_order(manifest, np.flatnonzero(inside), default_rng([seed, CAP, part]))[:cap])
    return manifest.take(np.sort(np.concatenate(kept)))


def stratified_order(manifest: Manifest, rows: Rows, random: Generator) -> Rows:
    """Shuffled so that every start of it has the classes in proportion, beginning with one tile of each."""
    rows = random.permutation(rows)
    place = np.zeros(len(rows))  # how far into its own class a tile stands, from 0 to 1
    for label in np.unique(manifest.labels[rows]):
        members = manifest.labels[rows] == label
        place[members] = np.arange(members.sum()) / members.sum()
    return rows[np.argsort(place, kind="stable")]


def with_fewer_labels(
    manifest: Manifest, splits: Sequence[Split], fraction: float, seed: int
) -> tuple[Split, ...]:
    """That fraction of the training and validation tiles. It keeps every class and any smaller fraction."""

    def cut(rows: Rows, repeat: int, part: int) -> Rows:
        count = max(round(fraction * len(rows)), len(np.unique(manifest.labels[rows])))
        return np.sort(stratified_order(manifest, rows, default_rng([seed, LABELS, repeat, part]))[:count])

    return tuple(
        Split(cut(split.train, repeat, 0), cut(split.validation, repeat, 1), split.test)
        for repeat, split in enumerate(splits)
    )


def monte_carlo(name: str, manifest: Manifest, repeats: int, seed: int) -> tuple[Split, ...]:
    """Each repeat redraws train and validation, and the test part too unless that is fixed."""
    labelled = np.flatnonzero(manifest.labels != UNLABELLED)

    def split(random: Generator) -> Split:
        if manifest.is_test.any():
            test = labelled[manifest.is_test[labelled]]
        else:
            test = _hold_out(manifest, labelled, TEST_FRACTION, random, every_class=True)
        rest = _apart_from(manifest, labelled, test)
        _require_both_sides(name, manifest, test, rest)
        return replace(_train_and_validation(manifest, rest, random), test=test)

    return _different(split, repeats, seed)


def with_test_rows(
    name: str, manifest: Manifest, test: Rows, rest: Rows, repeats: int, seed: int
) -> tuple[Split, ...]:
    """Each repeat trains and validates on `rest`, without the groups and copies of `test`."""
    labelled = manifest.labels != UNLABELLED
    if manifest.is_grouped:
        rest = rest[~np.isin(manifest.group_numbers[rest], manifest.group_numbers[test])]
    test, rest = test[labelled[test]], _apart_from(manifest, rest[labelled[rest]], test)
    _require_both_sides(name, manifest, test, rest)
    return _different(
        lambda random: replace(_train_and_validation(manifest, rest, random), test=test), repeats, seed
    )


def _require_both_sides(name: str, manifest: Manifest, test: Rows, rest: Rows) -> None:
    if not len(test) or len(np.unique(manifest.labels[rest])) < 2:
        raise BenchError(
            f"{name} cannot be a target: it needs labelled test tiles and, apart from their groups, "
            "training tiles of two or more classes. Add labelled tiles or choose another target."
        )


def validation_splits(manifest: Manifest, rows: Rows, repeats: int, seed: int) -> tuple[Split, ...]:
    """Splits within `rows` that have no test part, for choosing settings. Empty if the labels allow none."""
    labelled = rows[manifest.labels[rows] != UNLABELLED]
    if len(np.unique(manifest.labels[labelled])) < 2:
        return ()
    splits = _different(partial(_train_and_validation, manifest, labelled), repeats, seed)
    return tuple(split for split in splits if len(split.validation))


def _different(split: Callable[[Generator], Split], repeats: int, seed: int) -> tuple[Split, ...]:
    """With few groups chance repeats a split, which then counts twice. Each is used as rarely as can be."""
    splits: list[Split] = []
    uses: Counter[bytes] = Counter()
    allowed = 1
    for repeat in range(repeats):
        random = default_rng([seed, REPEAT, repeat])
        for _ in range(ATTEMPTS):
            if uses[(candidate := split(random)).key] < allowed:
                break
        else:
            allowed += 1
        uses[candidate.key] += 1
        splits.append(candidate)
    return tuple(splits)


def _train_and_validation(manifest: Manifest, rows: Rows, random: Generator) -> Split:
    validation = _hold_out(manifest, rows, VALIDATION_FRACTION, random, every_class=False)
    train = np.setdiff1d(rows, validation)
    return Split(train, _apart_from(manifest, validation, train), rows[:0])


def _apart_from(manifest: Manifest, rows: Rows, others: Rows) -> Rows:
    """`rows` without `others` and their copies."""
    return rows[~np.isin(manifest.copies[rows], manifest.copies[others])]


def _hold_out(
    manifest: Manifest, rows: Rows, fraction: float, random: Generator, *, every_class: bool
) -> Rows:
    """About `fraction` of `rows`, in whole groups or with their copies. What stays keeps every class."""
    if not len(rows):
        return rows
    _, labels = np.unique(manifest.labels[rows], return_inverse=True)
    if not manifest.is_grouped:
        first = np.sort(np.unique(manifest.copies[rows], return_index=True)[1])
        classes = [
            random.permutation(rows[first][labels[first] == label]) for label in np.unique(labels[first])
        ]
        held = [tiles[: min(len(tiles) - 1, max(1, round(fraction * len(tiles))))] for tiles in classes]
        return rows[np.isin(manifest.copies[rows], manifest.copies[np.concatenate(held)])]
    _, groups = np.unique(manifest.group_numbers[rows], return_inverse=True)
    counts = np.zeros((groups.max() + 1, labels.max() + 1), dtype=np.int64)  # (groups, classes)
    np.add.at(counts, (groups, labels), 1)
    splittable = ((counts > 0).sum(axis=0) > 1).sum()
    best, most_classes = np.zeros(len(counts), dtype=bool), 0
    for _ in range(ATTEMPTS if every_class else 1):
        chosen = _choose_groups(counts, fraction, random, every_class)
        if (covered := (counts[chosen].sum(axis=0) > 0).sum()) > most_classes:
            best, most_classes = chosen, covered
        if most_classes == splittable:
            break
    return rows[best[groups]]


def _choose_groups(counts: Rows, fraction: float, random: Generator, every_class: bool) -> NDArray[np.bool_]:
    total, held = counts.sum(axis=0), np.zeros(counts.shape[1], dtype=np.int64)
    chosen = np.zeros(len(counts), dtype=bool)

    def take(group: int) -> None:
        if not chosen[group] and (held + counts[group] < total).all():
            chosen[group] = True
            held[:] += counts[group]

    if every_class:
        for label in np.argsort((counts > 0).sum(axis=0), kind="stable"):  # the rarest class first
            for group in random.permutation(np.flatnonzero(counts[:, label])):
                if held[label]:
                    break
                take(group)
    for group in random.permutation(len(counts)):
        if not held.any() or held.sum() + counts[group].sum() / 2 <= fraction * total.sum():
            take(group)
    return chosen
