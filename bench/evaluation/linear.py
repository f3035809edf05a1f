"""The linear probe: fitted on one part, its penalty chosen on a second, scored on a third."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from bench.evaluation.classifier import head_of
from bench.evaluation.logistic import Classifier, fit_path
from bench.evaluation.metrics import balanced_accuracy
from bench.evaluation.recipes import ProbeRecipe
from bench.interfaces.encoder import Encoder
from bench.interfaces.evaluator import Classified, Evaluator, FeatureTask
from bench.registry import register


@register("probe")
class Probe(Evaluator):
    """Logistic regression on standardised, frozen features."""

    Config = ProbeRecipe  # type: ignore[assignment]
    config: ProbeRecipe

    def classify(self, task: FeatureTask) -> Classified:
        """With the C that has the best balanced accuracy on validation; of equals, the smallest."""
        features, split, cs = task.features, task.split, sorted(self.config.cs)
        if not len(split.validation):
            cs = [cs[(len(cs) - 1) // 2]]
        labels = torch.from_numpy(task.labels[split.train]).to(features.device)
        path = list(fit_path(features[split.train], labels, task.classes, cs))
        best, validation = 0, None
        if len(split.validation):
            held_out = features[split.validation]
            predicted = (one.probabilities(held_out).argmax(dim=1).cpu().numpy() for one in path)
            scores = [balanced_accuracy(task.labels[split.validation], one) for one in predicted]
            best, validation = int(np.argmax(scores)), max(scores)
        probabilities = path[best].probabilities(features[split.test])
        return Classified(probabilities, {"c": cs[best]}, validation, weights=vars(path[best]))

    def restore(self, encoder: Encoder, weights: Mapping[str, Tensor]) -> tuple[Encoder, nn.Linear]:
        return encoder, head_of(Classifier(**weights))
