"""Seeded splits: the fixed test part, a suite's caps, and the folds of each repeat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator, default_rng
from numpy.typing import NDArray

from bench.tiles.manifest import UNLABELLED, Manifest, Rows

TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.2
INNER_FOLDS = 3
ATTEMPTS = 200
# Each kind of split has its own random stream.
FIXED_TEST, CAP, REPEAT, LABELS, FOLDS, INNER = range(6)


@dataclass(frozen=True, eq=False)
class Split:
    """The rows of one fold of one repeat."""

    train: Rows
    validation: Rows
    test: Rows
    repeat: int = 0
    inner: tuple["Split", ...] = ()
    """Folds of `labelled`, each with its own `train` and `validation`, for choosing a setting."""

    @property
    def labelled(self) -> Rows:
        """All that may be learnt from."""
        return np.union1d(self.train, self.validation)


def with_fixed_test(manifest: Manifest, seed: int, never_tested: NDArray[np.bool_] | None = None) -> Manifest:
    """Sets a test part aside, unless there is one already or there are no labels to test on."""
    labelled = np.flatnonzero(manifest.labels != UNLABELLED)
    if never_tested is not None:
        labelled = labelled[~never_tested[labelled]]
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

    fewer = (
        replace(split, train=cut(split.train, number, 0), validation=cut(split.validation, number, 1))
        for number, split in enumerate(splits)
    )
    return tuple(_with_inner_folds(manifest, split, seed) for split in fewer)


def cross_validation(
    manifest: Manifest, tested: Rows, rest: Rows, folds: int, repeats: int, seed: int
) -> tuple[Split, ...]:
    """Each repeat deals the groups of `tested` into folds anew, and trains on `rest` without each in turn."""
    splits = []
    for repeat in range(repeats):
        random = default_rng([seed, FOLDS, repeat])
        for test in deal(manifest, tested, folds, random):
            others = _without(manifest, rest, test)
            if len(test := _learnable(manifest, test, others)):
                split = replace(_train_and_validation(manifest, others, random), test=test, repeat=repeat)
                splits.append(_with_inner_folds(manifest, split, seed))
    return tuple(splits)


def with_test_rows(manifest: Manifest, test: Rows, rest: Rows, repeats: int, seed: int) -> tuple[Split, ...]:
    """Each repeat divides `rest` anew, without the groups and copies of `test`. Empty if a side is."""
    rest = _without(manifest, rest, test)
    if not len(test) or len(np.unique(manifest.labels[rest])) < 2:
        return ()
    drawn = _different(manifest, rest, repeats, seed)
    return tuple(_with_inner_folds(manifest, replace(split, test=test), seed) for split in drawn)


def validation_splits(manifest: Manifest, rows: Rows, repeats: int, seed: int) -> tuple[Split, ...]:
    """Splits within `rows` that have no test part, for choosing settings. Empty if the labels allow none."""
    labelled = rows[manifest.labels[rows] != UNLABELLED]
    if len(np.unique(manifest.labels[labelled])) < 2:
        return ()
    splits = _different(manifest, labelled, repeats, seed)
    return tuple(replace(split, inner=(split,)) for split in splits if len(split.validation))


def _with_inner_folds(manifest: Manifest, split: Split, seed: int) -> Split:
    rows, inner = split.labelled, []
    for held in deal(manifest, rows, INNER_FOLDS, default_rng([seed, INNER, split.repeat])):
        train = _without(manifest, rows, held)
        if len(held := _learnable(manifest, held, train)):
            inner.append(Split(train, held, rows[:0]))
    return replace(split, inner=tuple(inner))


def _learnable(manifest: Manifest, held: Rows, train: Rows) -> Rows:
    """A tile of a class that training lacks would be wrong for every encoder, and tells nothing."""
    known = np.unique(manifest.labels[train])
    return held[np.isin(manifest.labels[held], known)] if len(known) > 1 else held[:0]


def deal(manifest: Manifest, rows: Rows, count: int, random: Generator) -> list[Rows]:
    """At most `count` folds of whole groups, or of tiles with their copies, with the classes spread evenly.

    scikit-learn's StratifiedGroupKFold sorts the groups, and so gives nearly the same folds in each repeat.
    """
    if not len(rows):
        return []
    _, labels = np.unique(manifest.labels[rows], return_inverse=True)
    ids = manifest.group_numbers if manifest.is_grouped else manifest.copies
    _, first, units = np.unique(ids[rows], return_index=True, return_inverse=True)
    if manifest.is_grouped:
        counts = np.zeros((len(first), labels.max() + 1))
        np.add.at(counts, (units, labels), 1)
        places = _deal_groups(counts / counts.sum(axis=0), min(count, len(first)), random)
    else:
        by_class = np.lexsort((random.permutation(len(first)), labels[first]))
        places = np.argsort(by_class) % count
    return [rows[places[units] == place] for place in np.unique(places)]


def _deal_groups(fractions: NDArray[np.float64], count: int, random: Generator) -> Rows:
    """From each group's fraction of each class. A group joins the fold that has least of its classes."""
    best, fewest = np.zeros(len(fractions), np.int64), np.inf
    unavoidable = ((fractions > 0).sum(axis=0) == 1).sum()
    for _ in range(ATTEMPTS):
        held, places = np.zeros((count, fractions.shape[1])), np.zeros(len(fractions), np.int64)
        for group in random.permutation(len(fractions)):
            places[group] = np.lexsort((held.sum(axis=1), held @ fractions[group]))[0]
            held[places[group]] += fractions[group]
        if (in_one_fold := ((held > 0).sum(axis=0) == 1).sum()) < fewest:
            best, fewest = places, in_one_fold
        if fewest == unavoidable:
            break
    return best


def _different(manifest: Manifest, rows: Rows, repeats: int, seed: int) -> list[Split]:
    """With few groups chance repeats a split, which then counts twice. Each is used as rarely as can be."""
    splits: list[Split] = []
    uses: Counter[bytes] = Counter()
    allowed = 1
    for repeat in range(repeats):
        random = default_rng([seed, REPEAT, repeat])
        for _ in range(ATTEMPTS):
            candidate = _train_and_validation(manifest, rows, random)
            if uses[candidate.validation.tobytes()] < allowed:
                break
        else:
            allowed += 1
        uses[candidate.validation.tobytes()] += 1
        splits.append(replace(candidate, repeat=repeat))
    return splits


def _without(manifest: Manifest, rows: Rows, test: Rows) -> Rows:
    """`rows` without the groups of `test` and its copies."""
    if manifest.is_grouped:
        rows = rows[~np.isin(manifest.group_numbers[rows], manifest.group_numbers[test])]
    return _apart_from(manifest, rows, test)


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
