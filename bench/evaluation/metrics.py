"""Scores as fractions. Averages run over the classes for which they are defined."""

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int64]


def balanced_accuracy(labels: Labels, predicted: Labels) -> float:
    """Mean recall of the classes that occur in `labels`."""
    return float(np.mean([(predicted[labels == label] == label).mean() for label in np.unique(labels)]))


def auc(labels: Labels, probabilities: NDArray[np.float64]) -> float | None:
    """Mean one-against-the-rest area under the ROC curve; with two classes, that of the second."""
    from sklearn.metrics import roc_auc_score

    present = np.unique(labels)
    if len(present) < 2:
        return None
    positives = [1] if probabilities.shape[1] == 2 else present
    return float(np.mean([roc_auc_score(labels == label, probabilities[:, label]) for label in positives]))


def score(labels: Labels, probabilities: NDArray[np.float64]) -> dict[str, float | None]:
    predicted = probabilities.argmax(axis=1)
    return {
        "accuracy": float((predicted == labels).mean()),
        "balanced_accuracy": balanced_accuracy(labels, predicted),
        "auc": auc(labels, probabilities),
    }
