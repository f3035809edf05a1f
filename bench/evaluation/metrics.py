"""Scores as fractions. Averages run over the classes for which they are defined."""

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int64]
METRICS = ("accuracy", "balanced_accuracy", "auc", "macro_f1", "calibration_error")
CALIBRATION_BINS = 15


def accuracy(labels: Labels, predicted: Labels) -> float:
    return float((predicted == labels).mean())


def balanced_accuracy(labels: Labels, predicted: Labels) -> float:
    """Mean recall of the classes that occur in `labels`."""
    return float(np.mean([(predicted[labels == label] == label).mean() for label in np.unique(labels)]))


def auc(labels: Labels, probabilities: NDArray[np.float64]) -> float | None:
    """Mean one-against-the-rest area under the ROC curve; with two classes, that of the second."""
    from sklearn.metrics import roc_auc_score

    if not (classes := positives(labels, probabilities)):
        return None
    return float(np.mean([roc_auc_score(labels == label, probabilities[:, label]) for label in classes]))


def positives(labels: Labels, probabilities: NDArray[np.float64]) -> list[int]:
    """The classes whose areas the AUC averages."""
    if len(present := np.unique(labels)) < 2:
        return []
    return [1] if probabilities.shape[1] == 2 else list(map(int, present))


def pooled_by(
    units: Labels, labels: Labels, probabilities: NDArray[np.float64]
) -> tuple[Labels, NDArray[np.float64]]:
    """The label and the mean probabilities of each patient or slide, in the order of their numbers."""
    _, first, places, counts = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    sums = np.zeros((len(first), probabilities.shape[1]))
    np.add.at(sums, places, probabilities)
    return labels[first], sums / counts[:, None]


def recalls(labels: Labels, predicted: Labels, classes: int) -> list[float | None]:
    hits = (predicted[labels == label] == label for label in range(classes))
    return [float(hit.mean()) if len(hit) else None for hit in hits]


def macro_f1(labels: Labels, predicted: Labels) -> float:
    """Mean F1 of the classes that occur in `labels`."""
    sides = ((labels == label, predicted == label) for label in np.unique(labels))
    return float(np.mean([2 * (true & said).sum() / (true.sum() + said.sum()) for true, said in sides]))


def calibration_error(labels: Labels, probabilities: NDArray[np.float64]) -> float:
    """The gap between confidence and accuracy in each of 15 equal ranges of confidence, weighted by tiles."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    bins = np.ceil(confidence * CALIBRATION_BINS).astype(int).clip(1, CALIBRATION_BINS)
    return min(1.0, float(np.abs(np.bincount(bins, confidence - right)).sum() / len(labels)))


FROM_LABELS = {measure.__name__: measure for measure in (accuracy, balanced_accuracy, macro_f1)}
"""Those that need no probabilities."""
MAIN_METRICS = (*FROM_LABELS, "auc")
"""Those that a table can rank by."""


def score(labels: Labels, probabilities: NDArray[np.float64]) -> dict[str, float | None]:
    predicted = probabilities.argmax(axis=1)
    values = (
        accuracy(labels, predicted),
        balanced_accuracy(labels, predicted),
        auc(labels, probabilities),
        macro_f1(labels, predicted),
        calibration_error(labels, probabilities),
    )
    return dict(zip(METRICS, values, strict=True))
