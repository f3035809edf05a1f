"""The linear probe: its penalty is chosen by inner folds, and it is then fitted on all the labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from bench.evaluation.choosing import choose
from bench.evaluation.classifier import head_of
from bench.evaluation.logistic import Classifier, Logistic
from bench.evaluation.metrics import Labels
from bench.evaluation.recipes import ProbeRecipe
from bench.interfaces.encoder import Encoder
from bench.interfaces.evaluator import Classified, Evaluator, FeatureTask
from bench.registry import register

if TYPE_CHECKING:
    from bench.tiles.manifest import Rows
    from bench.tiles.splits import Split

FOR_CHOOSING = 1e-4
"""The solver's tolerance in the inner folds, of which only the predicted classes count."""


@register("probe")
class Probe(Evaluator):
    """Logistic regression on standardised, frozen features."""

    Config = ProbeRecipe  # type: ignore[assignment]
    config: ProbeRecipe

    def classify(self, task: FeatureTask) -> Classified:
        cs = sorted(self.config.cs)

        solutions: dict[float, list[Classifier]] = {c: [] for c in cs}

        def predictions(inner: Split) -> list[Labels]:
            held_out, regression = task.features[inner.validation], on(inner.train)
            for c, found in solutions.items():
                found.append(regression.fit(c, near=found, tolerance=FOR_CHOOSING))
            return [solutions[c][-1].probabilities(held_out).argmax(dim=1).cpu().numpy() for c in cs]

        def on(rows: Rows) -> Logistic:
            labels = torch.from_numpy(task.labels[rows]).to(task.features.device)
            return Logistic(task.features[rows], labels, task.classes)

        c, validation = choose(cs, task, predictions)
        probe = on(task.split.labelled).fit(c, near=solutions[c])
        return Classified(
            probe.probabilities(task.features[task.split.test]), {"c": c}, validation, vars(probe)
        )

    def restore(self, encoder: Encoder, weights: Mapping[str, Tensor]) -> tuple[Encoder, nn.Linear]:
        return encoder, head_of(Classifier(**weights))
