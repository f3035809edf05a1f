"""The linear probe: fitted on one part, its penalty chosen on a second, scored on a third."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.evaluation.logistic import Classifier, fit_path
from bench.evaluation.metrics import balanced_accuracy
from bench.tiles.splits import Split


@dataclass(frozen=True, eq=False)
class Probe:
    classifier: Classifier
    c: float
    validation_score: float | None


def fit_probe(
    features: Tensor, labels: NDArray[np.int64], classes: int, split: Split, cs: Sequence[float]
) -> Probe:
    """The C with the best balanced accuracy on validation; of equals, the smallest. Reads no test row."""
    cs = sorted(cs)
    if not len(split.validation):
        cs = [cs[(len(cs) - 1) // 2]]
    path = list(
        fit_path(
            features[split.train], torch.from_numpy(labels[split.train]).to(features.device), classes, cs
        )
    )
    if not len(split.validation):
        return Probe(path[0], cs[0], None)
    held_out = features[split.validation]
    scores = [
        balanced_accuracy(
            labels[split.validation], classifier.probabilities(held_out).argmax(dim=1).cpu().numpy()
        )
        for classifier in path
    ]
    best = int(np.argmax(scores))
    return Probe(path[best], cs[best], scores[best])
