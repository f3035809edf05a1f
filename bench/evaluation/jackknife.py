"""How far a score would move on other patients or slides, from leaving out each test group in turn."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.errors import unknown
from bench.evaluation.estimate import Effects, Vector
from bench.evaluation.grouping import Grouping
from bench.evaluation.metrics import MAIN_METRICS, positives
from bench.evaluation.predictions import Predictions

Numbers = NDArray[np.int64]
LEAST_IN_A_STRATUM = 5


class Tested(NamedTuple):
    """The tiles of one repeat."""

    groups: Numbers
    group_count: int
    labels: Numbers
    weights: Vector

    def by_group(self, values: NDArray[np.bool_] | Vector) -> Vector:
        return np.bincount(self.groups, self.weights * values, self.group_count).astype(np.float64)


def jackknife(
    predictions: Predictions, target: str, grouping: Grouping, metric: str = "balanced_accuracy"
) -> Effects | None:
    """The mean `metric` of the repeats on the target with this fingerprint.

    A group is left out of all repeats at once, so repeats that share tiles do not count as new evidence.
    `None` if a prediction is missing.
    """
    if metric not in MAIN_METRICS:
        raise unknown("main metric", metric, MAIN_METRICS)
    if not len(predictions.tile) or (predictions.predicted < 0).any():
        return None
    groups = grouping.of(target, predictions)
    scores, effects, weights = [], np.zeros(groups.count), np.zeros(groups.count)
    holders: dict[int, NDArray[np.bool_]] = {}
    repeats, tile_weights = np.unique(predictions.repeat), predictions.weights
    hospitals = np.zeros(groups.count, np.int64)
    if predictions.hospital is not None:
        hospitals[groups.numbers] = predictions.hospital
    for repeat in repeats:
        rows = predictions.repeat == repeat
        tested = Tested(groups.numbers[rows], groups.count, predictions.label[rows], tile_weights[rows])
        if metric != "auc":
            classes = list(_counts(metric, tested, predictions.predicted[rows]))
        elif predictions.probabilities is None:
            return None
        else:
            classes = list(_placements(tested, predictions.probabilities[rows]))
        if not classes:
            return None
        part = 1 / (len(repeats) * len(classes))
        for label, tiles, hits, divisors in classes:
            holders[label] = holders.get(label, False) | (tiles > 0)
            score, fractions = hits.sum() / divisors.sum(), divisors / divisors.sum()
            scores.append(part * score)
            if np.count_nonzero(tiles) > 1:
                for stratum in _strata(hospitals, divisors > 0):
                    effects += part * _centred(stratum * hits, stratum * divisors) / divisors.sum()
                weights += part**2 * fractions**2
    return Effects(
        float(sum(scores)),
        {groups.cohort: 2 * effects if metric == "auc" else effects},  # each side moves all of its area
        {groups.cohort: np.sqrt(weights)},
        {groups.cohort: np.array([_least(predictions, tile_weights, len(repeats))])},
        over_tiles=groups.are_tiles,
        lone_class=not groups.are_tiles and any(held.sum() == 1 for held in holders.values()),
        bounded=bool(weights.any()),
    )


def _least(predictions: Predictions, weights: Vector, repeats: int) -> float:
    """No standard error is below the worth of half a tile or, if they are reweighted, of the heaviest.

    A few heavy tiles can all be right by chance, and then show no variance.
    """
    if predictions.hospital is None:
        return 0.5 * repeats / len(predictions.tile)
    labels, classes = predictions.label, len(np.unique(predictions.label))
    return float((weights / np.bincount(labels, weights)[labels]).max()) * repeats / classes


def _strata(hospitals: Numbers, counted: NDArray[np.bool_]) -> list[NDArray[np.bool_]]:
    """The groups of each hospital, since its share of a class is fixed.

    Few groups tell little of their variance. If a hospital has few, all form one stratum, which errs wide.
    """
    numbers, sizes = np.unique(hospitals[counted], return_counts=True)
    if sizes.min() < LEAST_IN_A_STRATUM:
        return [counted]
    return [hospitals == number for number in numbers]


def _centred(hits: Vector, divisors: Vector) -> Vector:
    """Each group's hits beyond its due.

    For n equal groups the scale is the jackknife's factor of (n - 1) / n. For unequal ones it keeps the
    variance unbiased where the groups differ by more than their tiles do.
    """
    fractions = divisors / divisors.sum()
    scale = np.sqrt(1 - 2 * fractions + np.square(fractions).sum())
    centred: Vector = (hits - hits.sum() * fractions) / scale
    return centred


def _counts(metric: str, tested: Tested, predicted: Numbers) -> Iterator[tuple[int, Vector, Vector, Vector]]:
    """Each class with, by group, its tiles, its hits and the tiles that the hits are divided by."""
    labels, right = tested.labels, predicted == tested.labels
    if metric == "accuracy":  # the recall of all tiles as one class
        labels = np.zeros_like(labels)
    for label in np.unique(labels).tolist():
        tiles = divisors = tested.by_group(labels == label)
        if metric == "macro_f1":  # F1 divides by the mean of the true and the predicted tiles
            divisors = (tiles + tested.by_group(predicted == label)) / 2
        yield label, tiles, tested.by_group(right & (labels == label)), divisors


def _placements(
    tested: Tested, probabilities: NDArray[np.float64]
) -> Iterator[tuple[int, Vector, Vector, Vector]]:
    """As `_counts`, for both sides of each area: a hit is the fraction of the other side that a tile beats.

    Where each tile is a group of its own, this gives DeLong's variance.
    """
    for label in positives(tested.labels, probabilities):
        is_positive, said = tested.labels == label, probabilities[:, label]
        for name, side, scores in ((label, is_positive, said), (-1 - label, ~is_positive, -said)):
            order = np.argsort(scores[~side])
            others, below = scores[~side][order], np.cumsum([0, *tested.weights[~side][order]])
            beaten = below[np.searchsorted(others, scores)] + below[np.searchsorted(others, scores, "right")]
            tiles = tested.by_group(side)
            yield name, tiles, tested.by_group(side * beaten / (2 * below[-1])), tiles
