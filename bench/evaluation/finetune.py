"""End-to-end fine-tuning, written as a Method so that the one loop trains, saves and resumes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import AdamW, Optimizer

from bench.errors import Diverged
from bench.evaluation.classifier import TileClassifier, linear_head
from bench.evaluation.features import NotFinite, extract_features
from bench.evaluation.metrics import balanced_accuracy
from bench.evaluation.recipes import FineTuneRecipe
from bench.interfaces.encoder import Encoder
from bench.interfaces.evaluator import Classified, EncoderTask, Evaluator
from bench.interfaces.method import Batch, Method, Setup, per_tile
from bench.registry import register
from bench.training.layers import decayed_groups, set_drop_path
from bench.training.loader import Loader
from bench.training.loop import reseed, train
from bench.training.momentum import frozen_copy
from bench.training.optim import warmup_cosine
from bench.transforms.geometry import random_horizontal_flip, random_resized_crop
from bench.transforms.preprocess import to_float
from bench.transforms.rand_augment import rand_augment, random_erase

if TYPE_CHECKING:
    from bench.tiles.manifest import Rows
    from bench.tiles.store import TileStore
    from bench.training.hardware import Hardware

HEAD_STD = 2e-5


@register("finetune")
class FineTune(Evaluator):
    """Train the whole encoder and a linear head."""

    Config = FineTuneRecipe  # type: ignore[assignment]
    config: FineTuneRecipe
    needs = "encoder"

    def classify(self, task: EncoderTask) -> Classified:
        tuning = fine_tune(task, self.config)
        features, probabilities = classify(tuning.best, task.store, task.split.test, task.hardware)
        notes = []
        if self.config.drop_path and not tuning.has_drop_path:
            notes.append(f"{task.method} has no place for drop path and is fine-tuned without it.")
        return Classified(
            probabilities,
            chosen={"epoch": int(tuning.best_epoch), "layer_decay": self.config.layer_decay},
            validation=float(tuning.best_score) if len(task.split.validation) else None,
            weights=tuning.best.state_dict(),
            features=features,
            notes=tuple(notes),
        )

    def candidates(self, *, untrained: bool) -> Sequence[FineTuneRecipe]:
        """Layer decay may hold an untrained network back, and a floor must be fair."""
        if untrained and self.config.layer_decay < 1:
            return [self.config, self.config.model_copy(update={"layer_decay": 1.0})]
        return [self.config]

    def notes(self, *, untrained: bool) -> Sequence[str]:
        epochs, steps = self.config.epochs, self.config.least_steps
        notes = [f"Fine-tuning has {epochs} epochs to choose from, or more to reach {steps} steps."]
        if len(self.candidates(untrained=untrained)) > 1:
            notes.append(
                "An untrained network is fine-tuned with and without layer decay; validation picks one."
            )
        return notes

    def restore(self, encoder: Encoder, weights: Mapping[str, Tensor]) -> tuple[Encoder, nn.Linear]:
        classifier = TileClassifier(encoder, linear_head(weights["head.weight"], weights["head.bias"]))
        classifier.load_state_dict(weights)
        return classifier.encoder.eval(), classifier.head


class FineTuning(Method):
    """`best` is the classifier after the epoch that `judge` scored highest; of equals, the last."""

    config: FineTuneRecipe
    best_score: Tensor
    best_epoch: Tensor
    colour: Tensor
    """(2, 3, 1, 1): the mean and std of the tiles' pixel values."""

    def __init__(
        self, recipe: FineTuneRecipe, setup: Setup, encoder: Encoder, judge: Callable[[TileClassifier], float]
    ) -> None:
        super().__init__(recipe, setup)
        with torch.no_grad():
            blank = torch.zeros(1, 3, setup.tile_size, setup.tile_size, dtype=torch.uint8)
            width = encoder.eval()(blank).shape[1]
        head = nn.Linear(width, setup.classes)
        nn.init.trunc_normal_(head.weight, std=HEAD_STD)
        nn.init.zeros_(head.bias)
        self.has_drop_path = set_drop_path(encoder, recipe.drop_path)
        encoder.requires_grad_(True)  # also fixed position embeddings, and a teacher
        self.classifier, self.judge = TileClassifier(encoder, head), judge
        self.best = frozen_copy(self.classifier)
        self.register_buffer("best_score", torch.tensor(0.0))
        self.register_buffer("best_epoch", torch.tensor(0))
        self.register_buffer("colour", 255 * torch.tensor([setup.mean, setup.std])[..., None, None])
        self.lr = recipe.learning_rate * setup.batch_size / 256

    def views(self, batch: Batch) -> Sequence[Tensor]:
        """uint8, since the encoder does its own preprocessing."""
        crops = random_resized_crop(
            to_float(batch.tiles), self.setup.tile_size, (self.config.smallest_crop, 1)
        )
        pixels, (mean, std) = (255 * random_horizontal_flip(crops)).round_(), self.colour
        if self.config.magnitude is not None:
            pixels = rand_augment(pixels, self.config.magnitude, fill=mean)
        return [random_erase(pixels, self.config.erasing, mean, std).round_().clamp_(0, 255).byte()]

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        assert batch.labels is not None
        logits = self.classifier(views[0])
        return {"labels": F.cross_entropy(logits, batch.labels, label_smoothing=self.config.label_smoothing)}

    def optimiser(self) -> Optimizer:
        network, head = self.classifier.encoder, self.classifier.head
        groups = decayed_groups(network, head, self.lr, self.config.layer_decay, self.config.weight_decay)
        return AdamW(groups, betas=(0.9, 0.999), fused=head.weight.device.type in ("cpu", "cuda"))

    def schedule(self, progress: float) -> float:
        lowest = 0 if progress < self.config.warmup else min(1, self.config.lowest_rate / self.lr)
        return lowest + (1 - lowest) * warmup_cosine(progress, self.config.warmup)

    def after_step(self, progress: float) -> None:
        done = round(progress * self.setup.steps + 0.5)  # progress is taken in the middle of a step
        epoch, within = divmod(done, self.setup.steps // self.config.epochs)
        if within:
            return
        score = self.best_score.new_tensor(self.judge(self.classifier))
        self.train()
        if score >= self.best_score:
            self.best.load_state_dict(self.classifier.state_dict())
            self.best_score.copy_(score)
            self.best_epoch.fill_(epoch)

    def encoder(self) -> Encoder:
        return self.classifier.encoder


def fine_tune(task: EncoderTask, recipe: FineTuneRecipe) -> FineTuning:
    """Trains the task's encoder in place. It reads no test row."""
    store, split, hardware = task.store, task.split, task.hardware

    def judge(classifier: TileClassifier) -> float:
        if not len(split.validation):
            return 0.0
        _, probabilities = classify(classifier, store, split.validation, hardware)
        return balanced_accuracy(store.manifest.labels[split.validation], probabilities.argmax(axis=1))

    loader = Loader(store, split.train, min(task.batch_size, len(split.train)), labelled=True)
    epochs = max(recipe.epochs, math.ceil(recipe.least_steps / loader.steps_per_epoch))
    mean, std = loader.statistics()
    facts = {
        "tile_size": store.tiles.shape[-1],
        "classes": len(store.manifest.classes),
        "mean": mean,
        "std": std,
    }
    facts |= {"batch_size": loader.batch_size, "steps": epochs * loader.steps_per_epoch}
    reseed(task.seed)
    recipe = recipe.model_copy(update={"epochs": epochs})
    tuning = FineTuning(recipe, Setup().model_copy(update=facts), task.encoder, judge)
    try:
        train(tuning, loader, hardware, task.seed, task.checkpoint, task.title)
    except (Diverged, NotFinite) as error:
        raise Diverged(f"{error}. Lower finetune.learning_rate or use --precision fp32.") from None
    return tuning


@torch.no_grad()
def classify(
    classifier: TileClassifier, store: TileStore, rows: Rows, hardware: Hardware
) -> tuple[Tensor, NDArray[np.float64]]:
    """The features and the probabilities."""
    features = torch.from_numpy(
        extract_features(classifier.encoder, store.tiles, hardware.device, None, rows)
    )
    logits = classifier.head(features.to(classifier.head.weight.device))
    return features, logits.cpu().double().softmax(dim=1).numpy()
