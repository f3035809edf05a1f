"""End-to-end fine-tuning, written as a Method so that the one loop trains, saves and resumes it."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import AdamW, Optimizer

from bench.errors import Diverged
from bench.evaluation.classifier import TileClassifier
from bench.evaluation.features import NotFinite, extract_features
from bench.evaluation.metrics import balanced_accuracy
from bench.evaluation.recipes import FineTuneRecipe
from bench.interfaces.encoder import Encoder
from bench.interfaces.method import Batch, Method, Setup, per_tile
from bench.tiles.manifest import Rows
from bench.tiles.splits import Split
from bench.tiles.store import TileStore
from bench.training.hardware import Hardware
from bench.training.layers import decayed_groups, set_drop_path
from bench.training.loader import Loader
from bench.training.loop import reseed, train
from bench.training.momentum import frozen_copy
from bench.training.optim import warmup_cosine
from bench.transforms.geometry import random_horizontal_flip, random_resized_crop
from bench.transforms.preprocess import to_float
from bench.transforms.rand_augment import rand_augment, random_erase

HEAD_DEVIATION = 2e-5


class FineTuning(Method):
    """`best` is the classifier after the epoch that `judge` scored highest; of equals, the last."""

    config: FineTuneRecipe
    best_score: Tensor
    best_epoch: Tensor
    colour: Tensor
    """(2, 3, 1, 1): the mean and deviation of the tiles' levels."""

    def __init__(
        self, recipe: FineTuneRecipe, setup: Setup, encoder: Encoder, judge: Callable[[TileClassifier], float]
    ) -> None:
        super().__init__(recipe, setup)
        with torch.no_grad():
            width = encoder.eval()(
                torch.zeros(1, 3, setup.tile_size, setup.tile_size, dtype=torch.uint8)
            ).shape[1]
        head = nn.Linear(width, setup.classes)
        nn.init.trunc_normal_(head.weight, std=HEAD_DEVIATION)
        nn.init.zeros_(head.bias)
        self.has_drop_path = set_drop_path(encoder, recipe.drop_path)
        encoder.requires_grad_(True)  # also fixed positions, and a teacher
        self.classifier, self.judge = TileClassifier(encoder, head), judge
        self.best = frozen_copy(self.classifier)
        self.register_buffer("best_score", torch.tensor(0.0))
        self.register_buffer("best_epoch", torch.tensor(0))
        self.register_buffer("colour", 255 * torch.tensor([setup.mean, setup.std])[..., None, None])
        self.rate = recipe.learning_rate * setup.batch_size / 256

    def views(self, batch: Batch) -> Sequence[Tensor]:
        """uint8, since the encoder does its own preprocessing."""
        crops = random_resized_crop(
            to_float(batch.tiles), self.setup.tile_size, (self.config.smallest_crop, 1)
        )
        levels, (mean, deviation) = (255 * random_horizontal_flip(crops)).round_(), self.colour
        if self.config.magnitude is not None:
            levels = rand_augment(levels, self.config.magnitude, fill=mean)
        return [random_erase(levels, self.config.erasing, mean, deviation).round_().clamp_(0, 255).byte()]

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        assert batch.labels is not None
        logits = self.classifier(views[0])
        return {"labels": F.cross_entropy(logits, batch.labels, label_smoothing=self.config.label_smoothing)}

    def optimiser(self) -> Optimizer:
        network, head = self.classifier.encoder, self.classifier.head
        groups = decayed_groups(network, head, self.rate, self.config.layer_decay, self.config.weight_decay)
        return AdamW(groups, betas=(0.9, 0.999), fused=head.weight.device.type in ("cpu", "cuda"))

    def schedule(self, progress: float) -> float:
        lowest = 0 if progress < self.config.warmup else min(1, self.config.lowest_rate / self.rate)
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


def fine_tune(
    encoder: Encoder,
    store: TileStore,
    split: Split,
    recipe: FineTuneRecipe,
    batch_size: int,
    hardware: Hardware,
    seed: int,
    checkpoint: Path,
    title: str,
) -> FineTuning:
    """Trains `encoder` in place. It reads no test row."""

    def judge(classifier: TileClassifier) -> float:
        if not len(split.validation):
            return 0.0
        _, probabilities = classify(classifier, store, split.validation, hardware)
        return balanced_accuracy(store.manifest.labels[split.validation], probabilities.argmax(axis=1))

    loader = Loader(store, split.train, min(batch_size, len(split.train)), labelled=True)
    epochs = max(recipe.epochs, math.ceil(recipe.least_steps / loader.steps_per_epoch))
    recipe = recipe.model_copy(update={"epochs": epochs})
    mean, std = store.statistics(split.train)
    facts = {
        "tile_size": store.tiles.shape[-1],
        "classes": len(store.manifest.classes),
        "mean": mean,
        "std": std,
    }
    facts |= {"batch_size": loader.batch_size, "steps": recipe.epochs * loader.steps_per_epoch}
    with hardware.private_randomness():
        reseed(seed)
        tuning = FineTuning(recipe, Setup().model_copy(update=facts), encoder, judge)
        try:
            train(tuning, loader, hardware, seed, checkpoint, title)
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
