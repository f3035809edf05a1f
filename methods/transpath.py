"""TransPath: Wang et al., MICCAI 2021."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from lightly.models.utils import update_momentum
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.optim import Optimizer

from bench import Batch, Encoder, Method, Setup, per_tile, register
from bench.backbones import resnet
from bench.interfaces.settings import ProperFraction
from bench.training.momentum import LONGEST_MEMORY, frozen_copy, momentum_for, momentum_note
from bench.training.optim import sgd, warmup_cosine
from bench.training.recipe import TwoViewRecipe
from bench.transforms.blur import random_blur
from bench.transforms.colour import Jitter, random_grey, random_jitter
from bench.transforms.preprocess import IMAGENET, Preprocess, to_float
from bench.weights.checkpoints import load_strictly

from .byol_parts import crossed_distance, projector_and_predictor
from .transpath_network import Hybrid


@register("transpath")
class TransPath(Method):
    """A CNN-transformer hybrid with token aggregation and excitation, trained by BYOL."""

    class Config(TwoViewRecipe):
        backbone: Literal["hybrid", "resnet"] = "hybrid"
        """The GCMAE paper says that it ran TransPath with ResNet-50; `resnet` takes that at its word."""
        momentum: ProperFraction = 0.99
        longest_memory: PositiveFloat = LONGEST_MEMORY
        learning_rate: NonNegativeFloat = 0.003
        warmup: ProperFraction = 0
        weight_decay: NonNegativeFloat = 1e-4
        checkpoint: Path | None = None

    config: Config
    always_shown = ("backbone",)

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        hybrid = config.backbone == "hybrid"
        self.side = 64 * math.ceil(setup.tile_size / 64) if hybrid else setup.tile_size  # 256 for 224
        self.preprocess = Preprocess(self.side, *IMAGENET)
        backbone = Hybrid(self.side, setup.resnet, setup.vit) if hybrid else resnet(setup)
        projector, self.predictor = projector_and_predictor(backbone.num_features)
        self.online = nn.Sequential(backbone, projector)
        self.target = frozen_copy(self.online)
        self.momentum = momentum_for(config.momentum, setup.steps, config.longest_memory)

    def views(self, batch: Batch) -> Sequence[Tensor]:
        size = self.config.view_size or self.side
        crops = self.config.crop(to_float(batch.tiles).repeat(2, 1, 1, 1), size, smallest=0.2)
        images = self.config.recolour(self.config.flip(crops), self.distort)
        return self.preprocess.normalise(images).chunk(2)

    def distort(self, images: Tensor) -> Tensor:
        images = random_jitter(images, Jitter(0.4, 0.4, 0.4, 0.1), 0.8)
        return random_grey(random_blur(images, 0.5, scale=images.shape[-1] / 256), 0.2)

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        predictions = [self.predictor(self.online(view)) for view in views]
        return {"distance": crossed_distance(predictions, [self.target(view) for view in views])}

    def after_step(self, progress: float) -> None:
        update_momentum(self.online, self.target, self.momentum)

    def optimiser(self) -> Optimizer:
        if self.config.optimiser == "adamw":
            return self.config.adamw(self, self.setup.batch_size)
        return sgd(self, self.config.learning_rate, self.config.weight_decay)

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)

    def encoder(self) -> Encoder:
        return Encoder(self.online[0], self.preprocess)

    def load_checkpoint(self, tensors: Mapping[str, Tensor]) -> None:
        prefix = "online_encoder.net."
        if self.config.backbone == "hybrid":
            prefix += "transformer."
        load_strictly(self.online[0], tensors, prefix=prefix, unused=("head.", "fc."))

    def notes(self) -> Sequence[str]:
        return momentum_note(self.config.momentum, self.momentum) if self.setup.steps else []
