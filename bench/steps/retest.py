"""The step that shows perturbed test tiles to probes that were fitted on clean ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bench.codehash import code_digest
from bench.engine.step import Context, Step
from bench.evaluation.features import extract_features
from bench.evaluation.logistic import Classifier
from bench.steps.evaluate import Evaluate, Outputs
from bench.steps.stain import Normalise
from bench.training.loader import to_device
from bench.transforms.normalisation import NORMALISERS
from bench.transforms.perturbation import Chance, Perturbation

if TYPE_CHECKING:
    from bench.tiles.manifest import Rows


@dataclass(frozen=True)
class Retest(Step[Outputs]):
    """It keeps no features, which for 15 perturbations would take 15 times the disk."""

    kind = verb = "retest"

    probe: Evaluate
    perturbation: Perturbation
    seed: int

    def depends_on(self, context: Context) -> Mapping[str, object]:
        return {"perturbation's code": code_digest(type(self.perturbation))}

    def run(self, context: Context, folder: Path) -> None:
        features, probed = self.probe.features, context.get(self.probe)
        store, rows = context.get(features.store), context.get(self.probe.splits).tested

        def change(stored: Tensor, taken: Rows) -> Tensor:
            chance = Chance.of(self.seed, store.manifest.pixels[taken].tolist(), stored.device)
            if not isinstance(features.store, Normalise):
                return self.perturbation(stored, chance)
            # As in a lab, the tiles are perturbed before they are normalised.
            plain = to_device(context.get(features.store.plain).tiles[taken], stored.device)
            return NORMALISERS[features.store.stain](self.perturbation(plain, chance)).tiles

        torch.manual_seed(0)
        values = extract_features(
            context.get(features.model).encoder(),
            store.tiles,
            context.hardware.device,
            context.title(self, "Testing"),
            rows,
            change,
            features.precision(context),
        )
        folds = []
        for number, clean in enumerate(probed.folds):
            tested = torch.from_numpy(values[np.searchsorted(rows, clean.rows)])
            probabilities = Classifier(**probed.weights(number)).probabilities(tested).numpy()
            folds.append(replace(clean, probabilities=probabilities, validation=None))
        replace(probed, folds=folds).save(folder)

    def load(self, context: Context, folder: Path) -> Outputs:
        return Outputs.load(folder)

    def __str__(self) -> str:
        return f"{self.probe} under {self.perturbation}"
