"""Scores as fractions. Averages run over the classes for which they are defined."""

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int64]
Weights = NDArray[np.float64] | None
"""Of each tile. Without them, all count alike."""
METRICS = ("accuracy", "balanced_accuracy", "auc", "macro_f1", "calibration_error")
CALIBRATION_BINS = 15


def hospital_weights(labels: Labels, hospitals: Labels | None) -> Weights:
    """Give the hospitals the same shares of every class, so that a tile's hospital does not tell its class.

    A hospital's share is that of its tiles, and each class keeps its total. A hospital that lacks a class
    has no share of it.
    """
    if hospitals is None:
        return None
    sizes, weights = np.bincount(hospitals), np.empty(len(labels))
    for label in np.unique(labels):
        own = hospitals[labels == label]
        shares = sizes[own] / np.bincount(own)[own]
        weights[labels == label] = shares / shares.mean()
    return weights


def accuracy(labels: Labels, predicted: Labels, weights: Weights = None) -> float:
    return float(np.average(predicted == labels, weights=weights))


def balanced_accuracy(labels: Labels, predicted: Labels, weights: Weights = None) -> float:
    """Mean recall of the classes that occur in `labels`."""
    return float(np.mean([_recall(labels, predicted, label, weights) for label in np.unique(labels)]))


def auc(labels: Labels, probabilities: NDArray[np.float64], weights: Weights = None) -> float | None:
    """Mean one-against-the-rest area under the ROC curve; with two classes, that of the second."""
    from sklearn.metrics import roc_auc_score

    if not (classes := positives(labels, probabilities)):
        return None
    areas = [roc_auc_score(labels == one, probabilities[:, one], sample_weight=weights) for one in classes]
    return min(1.0, float(np.mean(areas)))


def positives(labels: Labels, probabilities: NDArray[np.float64]) -> list[int]:
    """The classes whose areas the AUC averages."""
    if len(present := np.unique(labels)) < 2:
        return []
    return [1] if probabilities.shape[1] == 2 else list(map(int, present))


def pooled_by(units: Labels, probabilities: NDArray[np.float64]) -> tuple[Labels, NDArray[np.float64]]:
    """The first tile and the mean probabilities of each patient or slide, in the order of their numbers."""
    _, first, places, counts = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    sums = np.zeros((len(first), probabilities.shape[1]))
    np.add.at(sums, places, probabilities)
    return first, sums / counts[:, None]


def recalls(labels: Labels, predicted: Labels, classes: int, weights: Weights = None) -> list[float | None]:
    return [_recall(labels, predicted, one, weights) if one in labels else None for one in range(classes)]


def _recall(labels: Labels, predicted: Labels, label: int, weights: Weights) -> float:
    own = labels == label
    return accuracy(labels[own], predicted[own], None if weights is None else weights[own])


def macro_f1(labels: Labels, predicted: Labels, weights: Weights = None) -> float:
    """Mean F1 of the classes that occur in `labels`."""

    def f1(true: NDArray[np.bool_], said: NDArray[np.bool_]) -> float:
        both, of_true, of_said = (np.average(rows, weights=weights) for rows in (true & said, true, said))
        return float(2 * both / (of_true + of_said))

    return float(np.mean([f1(labels == label, predicted == label) for label in np.unique(labels)]))


def calibration_error(labels: Labels, probabilities: NDArray[np.float64], weights: Weights = None) -> float:
    """The gap between confidence and accuracy in each of 15 equal ranges of confidence, weighted by tiles."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    bins = np.ceil(confidence * CALIBRATION_BINS).astype(int).clip(1, CALIBRATION_BINS)
    if weights is None:
        weights = np.ones(len(labels))
    return min(1.0, float(np.abs(np.bincount(bins, weights * (confidence - right))).sum() / weights.sum()))


FROM_LABELS = {measure.__name__: measure for measure in (accuracy, balanced_accuracy, macro_f1)}
"""Those that need no probabilities."""
MAIN_METRICS = (*FROM_LABELS, "auc")
"""Those that a table can rank by."""


def score(
    labels: Labels, probabilities: NDArray[np.float64], weights: Weights = None
) -> dict[str, float | None]:
    predicted = probabilities.argmax(axis=1)
    values = (
        accuracy(labels, predicted, weights),
        balanced_accuracy(labels, predicted, weights),
        auc(labels, probabilities, weights),
        macro_f1(labels, predicted, weights),
        calibration_error(labels, probabilities, weights),
    )
    return dict(zip(METRICS, values, strict=True))
