"""Nearest neighbours: an evaluation that trains nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bench.evaluation.metrics import balanced_accuracy
from bench.evaluation.recipes import KnnRecipe
from bench.interfaces.evaluator import Classified, Evaluator, FeatureTask
from bench.registry import register

SIMILARITIES_AT_ONCE = 2**26


@register("knn")
class NearestNeighbours(Evaluator):
    """A weighted vote of the nearest training tiles."""

    Config = KnnRecipe  # type: ignore[assignment]
    config: KnnRecipe

    def classify(self, task: FeatureTask) -> Classified:
        """With the k that has the best balanced accuracy on validation; of equals, the smallest.

        Features are centred on the training tiles' mean. A large common part would otherwise bring all
        cosines so near to 1 that the temperature meant something else for each encoder.
        """
        features, split, temperature = task.features, task.split, self.config.temperature
        ks = sorted({min(k, len(split.train)) for k in self.config.ks})
        unit = F.normalize(features - features[split.train].mean(dim=0), dim=1)
        bank, known = unit[split.train], F.one_hot(torch.from_numpy(task.labels[split.train]), task.classes)
        known = known.to(features.device)
        k, validation = ks[(len(ks) - 1) // 2], None
        if len(split.validation):
            votes = vote(bank, known, unit[split.validation], ks, temperature)
            scores = [balanced_accuracy(task.labels[split.validation], one.argmax(axis=1)) for one in votes]
            k, validation = ks[int(np.argmax(scores))], max(scores)
        return Classified(vote(bank, known, unit[split.test], [k], temperature)[0], {"k": k}, validation)


def vote(
    bank: Tensor, known: Tensor, queries: Tensor, ks: Sequence[int], temperature: float
) -> NDArray[np.float64]:
    """(ks, queries, classes): each class's fraction of exp(cosine / temperature) among the k nearest."""
    parts = []
    for chunk in queries.split(max(1, SIMILARITIES_AT_ONCE // len(bank))):
        cosines, nearest = (chunk @ bank.T).topk(max(ks), dim=1)
        weights = (cosines.double() / temperature).softmax(dim=1)
        totals = (weights[..., None] * known[nearest]).cumsum(dim=1)[:, [k - 1 for k in ks]]
        parts.append(totals / totals.sum(dim=2, keepdim=True))
    return torch.cat(parts).transpose(0, 1).cpu().numpy()
