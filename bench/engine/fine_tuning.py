"""The fine-tuning step. Each repeat is an entry of its own, so a killed run loses none."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from bench.cache import CHECKPOINT, cached, digest
from bench.codehash import code_digest
from bench.engine.data import Target, fingerprint_of
from bench.engine.pretraining import Weights
from bench.engine.scoring import Answers, Evaluation
from bench.evaluation.classifier import TileClassifier
from bench.evaluation.finetune import classify, fine_tune
from bench.evaluation.recipes import FineTuneRecipe
from bench.interfaces.settings import Settings
from bench.storage import buffered
from bench.tiles.splits import Split
from bench.training.checkpoint import load_weights, save_weights
from bench.training.hardware import Hardware
from bench.training.spread import feature_spread

VERSION = 1
"""Of this step. Raise it with any change in this file that can move a score."""
CODE = code_digest(fine_tune)


class Outcome(Settings):
    chosen: dict[str, float]
    validation: float | None
    feature_spread: float
    has_drop_path: bool
    head: tuple[int, int]


def fine_tuned(
    weights: Weights,
    target: Target,
    splits: Sequence[Split],
    recipes: Sequence[FineTuneRecipe],
    batch_size: int,
    hardware: Hardware,
    seed: int,
    title: str,
) -> Evaluation:
    """Validation picks among `recipes`, which differ in layer decay. Only the first repeat keeps weights."""
    first = recipes[0]
    splits = splits[: first.repeats]

    def attempt(number: int, split: Split, recipe: FineTuneRecipe) -> Path:
        own_seed = int(digest([seed, number])[:8], 16)
        heading = f"Fine-tuning {title} ({number + 1} of {len(splits)})"

        def build(folder: Path) -> None:
            tuning = fine_tune(
                weights.encoder(),
                target.store,
                split,
                recipe,
                batch_size,
                hardware,
                own_seed,
                folder / CHECKPOINT,
                heading,
            )
            features, probabilities = classify(tuning.best, target.store, split.test, hardware)
            outcome = Outcome(
                chosen={"epoch": int(tuning.best_epoch), "layer_decay": recipe.layer_decay},
                validation=float(tuning.best_score) if len(split.validation) else None,
                feature_spread=feature_spread(features),
                has_drop_path=tuning.has_drop_path,
                head=(tuning.best.head.out_features, tuning.best.head.in_features),
            )
            with buffered(folder / "probabilities.npy") as file:
                np.save(file, probabilities)
            (folder / "outcome.json").write_text(outcome.model_dump_json())
            if not number:
                save_weights(folder / "weights.safetensors", tuning.best)

        inputs = {
            "version": VERSION,
            "code": CODE,
            "weights": weights.outcome.content,
            "pretraining": weights.key,
            "tiles": target.store.content,
            "data": target.store.manifest.fingerprint,
            "split": fingerprint_of([split]),
            "recipe": recipe.model_dump(exclude={"repeats"}),
            "batch_size": batch_size,
            "seed": own_seed,
            "hardware": hardware.key,
        }
        return cached("fine-tuning", inputs, build, resumes=True, subject=heading)

    entries = [
        max(
            (attempt(number, split, recipe) for recipe in recipes),
            key=lambda entry: _outcome(entry).validation or 0,
        )
        for number, split in enumerate(splits)
    ]
    outcomes = list(map(_outcome, entries))
    answers = [
        Answers(split.test, np.load(entry / "probabilities.npy"), outcome.chosen, outcome.validation)
        for split, entry, outcome in zip(splits, entries, outcomes, strict=True)
    ]
    spread = min(outcome.feature_spread for outcome in outcomes)
    notes = [
        f"Fine-tuning has {first.epochs} epochs to choose from, or more to reach {first.least_steps} steps."
    ]
    if len(set(recipes)) > 1:
        notes.append("An untrained network is fine-tuned with and without layer decay; validation picks one.")
    if first.drop_path and not outcomes[0].has_drop_path:
        notes.append(f"{weights.method.name} has no place for drop path and is fine-tuned without it.")
    evaluation = Evaluation.of("finetune", target.store.manifest, answers, spread)
    return replace(evaluation, folder=entries[0], notes=tuple(notes))


def classifier_of(tuned: Evaluation, weights: Weights) -> TileClassifier:
    """That of the first repeat."""
    assert tuned.folder
    classes, width = _outcome(tuned.folder).head
    classifier = TileClassifier(weights.encoder(), nn.Linear(width, classes))
    load_weights(tuned.folder / "weights.safetensors", classifier)
    return classifier.eval()


def _outcome(entry: Path) -> Outcome:
    return Outcome.model_validate_json((entry / "outcome.json").read_bytes())
