"""Choosing one setting of a classifier by cross-validation within its training tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from bench.evaluation.metrics import Labels, balanced_accuracy

if TYPE_CHECKING:
    from bench.interfaces.evaluator import FeatureTask
    from bench.tiles.splits import Split

T = TypeVar("T")


def choose(
    values: Sequence[T], task: FeatureTask, predictions: Callable[[Split], Sequence[Labels]]
) -> tuple[T, float | None]:
    """The value with the best balanced accuracy over all inner folds, and that score; of equals, the first.

    `predictions` gives a fold's for each value. Without folds, the middle value is taken.
    """
    if not (folds := task.split.inner):
        return values[(len(values) - 1) // 2], None
    labels = task.labels[np.concatenate([fold.validation for fold in folds])]
    pooled = np.concatenate([predictions(fold) for fold in folds], axis=1)  # (values, tiles)
    scores = [balanced_accuracy(labels, predicted) for predicted in pooled]
    return values[int(np.argmax(scores))], max(scores)
