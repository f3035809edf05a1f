"""End-to-end fine-tuning, written as a Method so that the one loop trains, saves and resumes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import AdamW, Optimizer

from bench.errors import Diverged
from bench.evaluation.classifier import StandardisedLinear, TileClassifier, head_of, linear_head
from bench.evaluation.features import NotFinite, extract_features
from bench.evaluation.logistic import Classifier, class_weights, fit_path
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
from bench.transforms.geometry import random_horizontal_flip, random_resized_crop, random_symmetry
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
        if self.config.start == "probe":
            return from_probe(task, self.config)
        tuning = fine_tune(task, self.config)
        return _classified(task, tuning, float(tuning.best_score))

    def starts_from_probe(self) -> bool:
        return self.config.start == "probe"

    def candidates(self, *, untrained: bool) -> Sequence[FineTuneRecipe]:
        """Layer decay may hold an untrained network back, and a floor must be fair."""
        if untrained and self.config.layer_decay < 1:
            return [self.config, self.config.model_copy(update={"layer_decay": 1.0})]
        return [self.config]

    def notes(self, *, untrained: bool) -> Sequence[str]:
        epochs, steps = self.config.epochs, self.config.least_steps
        notes = [f"Fine-tuning has {epochs} epochs to choose from, or more to reach {steps} steps."]
        if self.config.start == "probe":
            notes.append(
                "Fine-tuning starts from the probe, which stands if no epoch beats it on validation."
            )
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
    """`best` is the classifier after the epoch that `judge` scored highest; of equals, the last.

    Given a `head`, it goes on from that, and BatchNorm keeps the statistics that the head was fitted under.
    """

    config: FineTuneRecipe
    best_score: Tensor
    best_epoch: Tensor
    class_weights: Tensor
    colour: Tensor
    """(2, 3, 1, 1): the mean and std of the tiles' pixel values."""

    def __init__(
        self,
        recipe: FineTuneRecipe,
        setup: Setup,
        encoder: Encoder,
        judge: Callable[[TileClassifier], float],
        head: nn.Linear | None = None,
    ) -> None:
        super().__init__(recipe, setup)
        self.keeps_statistics = head is not None
        if head is None:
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
        self.register_buffer("class_weights", torch.ones(setup.classes))
        self.register_buffer("best_epoch", torch.tensor(0))
        self.register_buffer("colour", 255 * torch.tensor([setup.mean, setup.std])[..., None, None])
        self.lr = recipe.learning_rate * setup.batch_size / 256

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if self.keeps_statistics and isinstance(layer, _BatchNorm):
                layer.eval()
        return self

    def views(self, batch: Batch) -> Sequence[Tensor]:
        """uint8, since the encoder does its own preprocessing."""
        crops = random_resized_crop(
            to_float(batch.tiles), self.setup.tile_size, (self.config.smallest_crop, 1)
        )
        flipped = random_symmetry(crops) if self.config.symmetries else random_horizontal_flip(crops)
        pixels, (mean, std) = (255 * flipped).round_(), self.colour
        if self.config.magnitude is not None:
            pixels = rand_augment(pixels, self.config.magnitude, fill=mean)
        return [random_erase(pixels, self.config.erasing, mean, std).round_().clamp_(0, 255).byte()]

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        assert batch.labels is not None
        logits = self.classifier(views[0])
        errors = F.cross_entropy(
            logits, batch.labels, label_smoothing=self.config.label_smoothing, reduction="none"
        )
        return {"labels": (errors * self.class_weights[batch.labels]).mean()}

    def optimiser(self) -> Optimizer:
        network, head = self.classifier.encoder, self.classifier.head
        groups = decayed_groups(network, head, self.lr, self.config.layer_decay, self.config.weight_decay)
        return AdamW(groups, betas=(0.9, 0.999), fused=head.weight.device.type in ("cpu", "cuda"))

    def schedule(self, progress: float) -> float:
        lowest = 0.0
        if self.lr and progress >= self.config.warmup:
            lowest = min(1, self.config.lowest_rate / self.lr)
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


def from_probe(task: EncoderTask, recipe: FineTuneRecipe) -> Classified:
    """LP-FT (Kumar et al., ICLR 2022). Validation chooses the epochs, which then run on all the labels.

    If none beats the probe there, the result is the probe's own.
    """
    assert task.probe and task.features is not None
    split, probe, features, labels = task.split, task.probe, task.features, task.store.manifest.labels
    validation = None
    if len(split.validation):
        # The task's probe has learnt the validation tiles, so this one has not.
        known, classes = torch.from_numpy(labels[split.train]), len(task.store.manifest.classes)
        [start] = fit_path(features[split.train], known, classes, [probe.chosen["c"]])
        predicted = start.probabilities(features[split.validation]).argmax(dim=1).numpy()
        validation = balanced_accuracy(labels[split.validation], predicted)
        checkpoint = task.checkpoint.with_name(f"choosing-{task.checkpoint.name}")
        trial = replace(task, encoder=deepcopy(task.encoder), checkpoint=checkpoint)
        tuning = fine_tune(trial, recipe, StandardisedLinear(start, features[split.train]))
        checkpoint.unlink(missing_ok=True)
        if tuning.best_score <= validation + 1e-6:  # the score is kept in fp32
            weights = TileClassifier(task.encoder, head_of(Classifier(**probe.weights))).state_dict()
            chosen = {"epoch": 0, "layer_decay": recipe.layer_decay}
            return Classified(probe.probabilities, chosen, validation, weights, features[split.test])
        validation = float(tuning.best_score)
        recipe = recipe.model_copy(update={"epochs": int(tuning.best_epoch), "least_steps": 1})
    whole = replace(task, split=replace(split, train=split.labelled, validation=split.validation[:0]))
    head = StandardisedLinear(Classifier(**probe.weights), features[split.labelled])
    tuning = fine_tune(whole, recipe, head)
    return _classified(task, tuning, validation)


def _classified(task: EncoderTask, tuning: FineTuning, validation: float | None) -> Classified:
    features, probabilities = classify(tuning.best, task.store, task.split.test, task.hardware)
    head, notes = tuning.best.head, []
    if isinstance(head, StandardisedLinear):
        head = head.folded()
    if tuning.config.drop_path and not tuning.has_drop_path:
        notes.append(f"{task.method} has no place for drop path and is fine-tuned without it.")
    return Classified(
        probabilities,
        chosen={"epoch": int(tuning.best_epoch), "layer_decay": tuning.config.layer_decay},
        validation=validation if len(task.split.validation) else None,
        weights=TileClassifier(tuning.best.encoder, head).state_dict(),
        features=features,
        notes=tuple(notes),
    )


def fine_tune(task: EncoderTask, recipe: FineTuneRecipe, head: nn.Linear | None = None) -> FineTuning:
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
    tuning = FineTuning(recipe, Setup().model_copy(update=facts), task.encoder, judge, head)
    if recipe.start == "probe":  # it goes on with the probe's objective
        labels = torch.from_numpy(store.manifest.labels[split.train])
        tuning.class_weights.copy_(class_weights(labels, len(store.manifest.classes)))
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
