"""SimpleShot, as UNI scores it: the nearest class centre, from a few labelled tiles."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bench.errors import Skipped
from bench.evaluation.recipes import FewShotRecipe
from bench.interfaces.evaluator import Classified, Evaluator, FeatureTask, Variant
from bench.registry import register


@register("few-shot")
class FewShot(Evaluator):
    """The nearest class centre, from 1, 4 or 16 labelled tiles of each class."""

    Config = FewShotRecipe  # type: ignore[assignment]
    config: FewShotRecipe
    few_labels = True

    def variants(self) -> Iterator[Variant]:
        for shots in sorted(set(self.config.shots)):
            yield {"shots": shots}, self.config.model_copy(update={"shots": (shots,)})

    def classify(self, task: FeatureTask) -> Classified:
        """Each test tile is the query of one episode, so the score estimates their mean score.

        The episodes depend on the split alone, and are the same for every method.
        """
        [shots], split = self.config.shots, task.split
        known, labels = split.labelled, task.labels[split.labelled]
        present = np.unique(labels)
        members = [known[labels == label] for label in present]
        if shots > min(map(len, members)):
            raise Skipped(f"A class has too few training tiles for {shots} shots.")
        random = np.random.default_rng([task.seed, shots])
        episodes = min(self.config.episodes, len(split.test))
        distances = task.features.new_full((len(split.test), task.classes), torch.inf, dtype=torch.float64)
        for queries in np.array_split(random.permutation(len(split.test)), episodes):
            support = np.stack([random.choice(rows, shots, replace=False) for rows in members])
            found = centre_distances(task.features[support], task.features[split.test[queries]])
            distances[queries[:, None], present] = found
        return Classified((-distances.square()).softmax(dim=1))


def centre_distances(support: Tensor, queries: Tensor) -> Tensor:
    """(Q, classes), from (classes, shots, D) and (Q, D). Centred on the support, and of unit length."""
    support, queries = support.double(), queries.double()
    mean = support.mean(dim=(0, 1))
    centres = F.normalize(support - mean, dim=2).mean(dim=1)
    return torch.cdist(F.normalize(queries - mean, dim=1), centres)
