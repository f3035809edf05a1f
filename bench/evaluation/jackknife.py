"""How far a score would move on other patients or slides, from leaving out each test group in turn."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bench.errors import unknown
from bench.evaluation.estimate import Effects, Vector
from bench.evaluation.grouping import Grouping
from bench.evaluation.metrics import MAIN_METRICS, positives
from bench.evaluation.predictions import Predictions

Numbers = NDArray[np.int64]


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
    repeats = np.unique(predictions.repeat)
    for repeat in repeats:
        rows = predictions.repeat == repeat
        numbers, labels = groups.numbers[rows], predictions.label[rows]
        if metric != "auc":
            classes = list(_counts(metric, numbers, labels, predictions.predicted[rows], groups.count))
        elif predictions.probabilities is None:
            return None
        else:
            classes = list(_placements(numbers, labels, predictions.probabilities[rows], groups.count))
        if not classes:
            return None
        part = 1 / (len(repeats) * len(classes))
        for label, tiles, hits, divisors in classes:
            holders[label] = holders.get(label, False) | (tiles > 0)
            score, fractions = hits.sum() / divisors.sum(), divisors / divisors.sum()
            scores.append(part * score)
            if np.count_nonzero(tiles) > 1:
                # For n equal groups this is the jackknife with its factor of (n - 1) / n. For unequal ones it
                # stays unbiased where the groups differ by more than their tiles do.
                scale = np.sqrt(1 - 2 * fractions + np.square(fractions).sum())
                effects += part * (hits - score * divisors) / divisors.sum() / scale
                weights += part**2 * fractions**2
    return Effects(
        float(sum(scores)),
        {groups.cohort: 2 * effects if metric == "auc" else effects},  # each side moves all of its area
        {groups.cohort: np.sqrt(weights)},
        {groups.cohort: np.array([0.5 * len(repeats) / len(predictions.tile)])},
        over_tiles=groups.are_tiles,
        lone_class=not groups.are_tiles and any(held.sum() == 1 for held in holders.values()),
        bounded=bool(weights.any()),
    )


def _counts(
    metric: str, groups: Numbers, labels: Numbers, predicted: Numbers, count: int
) -> Iterator[tuple[int, Vector, Vector, Vector]]:
    """Each class with, by group, its tiles, its hits and the tiles that the hits are divided by."""

    def by_group(rows: NDArray[np.bool_]) -> Vector:
        return np.bincount(groups[rows], minlength=count).astype(np.float64)

    right = predicted == labels
    if metric == "accuracy":  # the recall of all tiles as one class
        labels = np.zeros_like(labels)
    for label in np.unique(labels).tolist():
        tiles = divisors = by_group(labels == label)
        if metric == "macro_f1":  # F1 divides by the mean of the true and the predicted tiles
            divisors = (tiles + by_group(predicted == label)) / 2
        yield label, tiles, by_group(right & (labels == label)), divisors


def _placements(
    groups: Numbers, labels: Numbers, probabilities: NDArray[np.float64], count: int
) -> Iterator[tuple[int, Vector, Vector, Vector]]:
    """As `_counts`, for both sides of each area: a hit is the fraction of the other side that a tile beats.

    Where each tile is a group of its own, this gives DeLong's variance.
    """
    for label in positives(labels, probabilities):
        is_positive, said = labels == label, probabilities[:, label]
        for name, side, scores in ((label, is_positive, said), (-1 - label, ~is_positive, -said)):
            others = np.sort(scores[~side])
            beaten = (
                np.searchsorted(others, scores[side]) + np.searchsorted(others, scores[side], "right")
            ) / 2
            tiles = np.bincount(groups[side], minlength=count).astype(np.float64)
            hits = np.bincount(groups[side], beaten / len(others), count).astype(np.float64)
            yield name, tiles, hits, tiles
