"""Nearest neighbours: an evaluation that trains nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bench.evaluation.choosing import choose
from bench.evaluation.logistic import class_weights
from bench.evaluation.recipes import KnnRecipe
from bench.interfaces.evaluator import Classified, Evaluator, FeatureTask
from bench.registry import register

if TYPE_CHECKING:
    from bench.tiles.manifest import Rows

SIMILARITIES_AT_ONCE = 2**26


@register("knn")
class NearestNeighbours(Evaluator):
    """A weighted vote of the nearest training tiles, in which every class counts alike."""

    Config = KnnRecipe  # type: ignore[assignment]
    config: KnnRecipe

    def classify(self, task: FeatureTask) -> Classified:
        """Features are centred on the training tiles' mean.

        A large common part would otherwise bring all cosines so near to 1 that the temperature meant
        something else for each encoder.
        """
        features, split = task.features, task.split
        ks = sorted({min(k, len(split.labelled)) for k in self.config.ks})

        def votes(train: Rows, held_out: Rows, ks: Sequence[int]) -> NDArray[np.float64]:
            mean = features[train].mean(dim=0)
            bank, queries = (F.normalize(features[rows] - mean, dim=1) for rows in (train, held_out))
            labels = torch.from_numpy(task.labels[train]).to(features.device)
            balance, most = class_weights(labels, task.classes), [min(k, len(train)) for k in ks]
            return vote(bank, labels, balance, queries, most, self.config.temperature)

        k, validation = choose(
            ks, task, lambda fold: list(votes(fold.train, fold.validation, ks).argmax(axis=2))
        )
        return Classified(votes(split.labelled, split.test, [k])[0], {"k": k}, validation)


def vote(
    bank: Tensor, labels: Tensor, balance: Tensor, queries: Tensor, ks: Sequence[int], temperature: float
) -> NDArray[np.float64]:
    """(ks, queries, classes): each class's fraction of exp(cosine / temperature) among the k nearest."""
    parts = []
    for chunk in queries.split(max(1, SIMILARITIES_AT_ONCE // len(bank))):
        cosines, nearest = (chunk @ bank.T).topk(max(ks), dim=1)
        weights = (cosines.double() / temperature).softmax(dim=1)
        totals = weights.new_zeros(len(chunk), len(ks), len(balance))
        for place, k in enumerate(ks):
            totals[:, place].scatter_add_(1, labels[nearest[:, :k]], weights[:, :k])
        totals *= balance
        parts.append(totals / totals.sum(dim=2, keepdim=True))
    return torch.cat(parts).transpose(0, 1).cpu().numpy()
