"""The step that shows perturbed test tiles to probes that were fitted on clean ones."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench.cache import cached
from bench.codehash import code_digest
from bench.engine.data import Target
from bench.engine.pretraining import Weights
from bench.engine.probing import classifiers_of
from bench.engine.scoring import Answers, Evaluation
from bench.evaluation.features import extract_features
from bench.tiles.manifest import Rows
from bench.training.hardware import Hardware
from bench.training.loader import to_device
from bench.transforms.normalisation import NORMALISERS
from bench.transforms.perturbation import Chance, Perturbation

VERSION = 1
"""Of this step. Raise it with any change in this file that can move a score."""


def retest(
    probed: Evaluation,
    weights: Weights,
    target: Target,
    perturbation: Perturbation,
    seed: int,
    hardware: Hardware,
    title: str,
    precision: str,
) -> Evaluation:
    """As in a lab, the tiles are perturbed before any stain normalisation."""
    manifest, rows = target.store.manifest, target.tested

    def change(stored: Tensor, taken: Rows) -> Tensor:
        plain = to_device(target.plain.tiles[taken], stored.device) if target.stain else stored
        tiles = perturbation(plain, Chance.of(seed, manifest.pixels[taken].tolist(), stored.device))
        return NORMALISERS[target.stain](tiles).tiles if target.stain else tiles

    def build(folder: Path) -> None:
        with hardware.private_randomness():
            torch.manual_seed(0)
            values = extract_features(
                weights.encoder(), target.store.tiles, hardware.device, title, rows, change, precision
            )
        answers = []
        for split, classifier, repeat in zip(
            target.splits, classifiers_of(probed), probed.scores.repeats, strict=True
        ):
            features = torch.from_numpy(values[np.searchsorted(rows, split.test)])
            answers.append(Answers(split.test, classifier.probabilities(features).numpy(), repeat.chosen))
        Evaluation.of("probe", manifest, answers, probed.scores.feature_spread).save(folder)

    assert probed.folder
    inputs = {
        "version": VERSION,
        "probe": probed.folder.name,
        "code": code_digest(type(perturbation)),
        "perturbation": perturbation,
        "seed": seed,
        "precision": precision,
    }
    return replace(Evaluation.load(cached("retest", inputs, build, subject=title)), folder=None)
