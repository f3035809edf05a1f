"""Nearest neighbours: an evaluation that trains nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bench.evaluation.metrics import Labels, balanced_accuracy
from bench.evaluation.recipes import KnnRecipe
from bench.tiles.splits import Split

SIMILARITIES_AT_ONCE = 2**26


@dataclass(frozen=True, eq=False)
class Neighbours:
    k: int
    validation_score: float | None
    probabilities: NDArray[np.float64]
    """Of the test tiles."""


def classify_by_neighbours(
    features: Tensor, labels: Labels, classes: int, split: Split, recipe: KnnRecipe
) -> Neighbours:
    """The k with the best balanced accuracy on validation; of equals, the smallest.

    Features are centred on the fit tiles' mean. A large common part would otherwise bring all cosines so
    near to 1 that the temperature meant something else for each encoder.
    """
    ks = sorted({min(k, len(split.train)) for k in recipe.ks})
    unit = F.normalize(features - features[split.train].mean(dim=0), dim=1)
    known = F.one_hot(torch.from_numpy(labels[split.train]), classes).to(features.device)
    k, validation = ks[(len(ks) - 1) // 2], None
    if len(split.validation):
        votes = vote(unit[split.train], known, unit[split.validation], ks, recipe.temperature)
        scores = [balanced_accuracy(labels[split.validation], shares.argmax(axis=1)) for shares in votes]
        k, validation = ks[int(np.argmax(scores))], max(scores)
    return Neighbours(
        k, validation, vote(unit[split.train], known, unit[split.test], [k], recipe.temperature)[0]
    )


def vote(
    bank: Tensor, known: Tensor, queries: Tensor, ks: Sequence[int], temperature: float
) -> NDArray[np.float64]:
    """(ks, queries, classes): each class's share of exp(cosine / temperature) among the k nearest."""
    parts = []
    for chunk in queries.split(max(1, SIMILARITIES_AT_ONCE // len(bank))):
        cosines, nearest = (chunk @ bank.T).topk(max(ks), dim=1)
        weights = (cosines.double() / temperature).softmax(dim=1)
        totals = (weights[..., None] * known[nearest]).cumsum(dim=1)[:, [k - 1 for k in ks]]
        parts.append(totals / totals.sum(dim=2, keepdim=True))
    return torch.cat(parts).transpose(0, 1).cpu().numpy()
