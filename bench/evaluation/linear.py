"""The linear probe: its penalty is chosen by inner folds, and it is then fitted on all the labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from bench.evaluation.choosing import choose
from bench.evaluation.classifier import head_of
from bench.evaluation.logistic import Classifier, fit_path
from bench.evaluation.metrics import Labels
from bench.evaluation.recipes import ProbeRecipe
from bench.interfaces.encoder import Encoder
from bench.interfaces.evaluator import Classified, Evaluator, FeatureTask
from bench.registry import register

if TYPE_CHECKING:
    from bench.tiles.manifest import Rows
    from bench.tiles.splits import Split


@register("probe")
class Probe(Evaluator):
    """Logistic regression on standardised, frozen features."""

    Config = ProbeRecipe  # type: ignore[assignment]
    config: ProbeRecipe

    def classify(self, task: FeatureTask) -> Classified:
        cs = sorted(self.config.cs)

        def predictions(inner: Split) -> list[Labels]:
            held_out = task.features[inner.validation]
            return [one.probabilities(held_out).argmax(dim=1).cpu().numpy() for one in path(inner.train, cs)]

        def path(rows: Rows, cs: Sequence[float]) -> list[Classifier]:
            labels = torch.from_numpy(task.labels[rows]).to(task.features.device)
            return list(fit_path(task.features[rows], labels, task.classes, cs))

        c, validation = choose(cs, task, predictions)
        probe = path(task.split.labelled, cs[: cs.index(c) + 1])[-1]
        return Classified(
            probe.probabilities(task.features[task.split.test]), {"c": c}, validation, vars(probe)
        )

    def restore(self, encoder: Encoder, weights: Mapping[str, Tensor]) -> tuple[Encoder, nn.Linear]:
        return encoder, head_of(Classifier(**weights))
