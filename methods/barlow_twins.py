"""Barlow Twins: Zbontar et al., ICML 2021.

L = Σᵢ (1 - Cᵢᵢ)² + λ·Σᵢ Σⱼ≠ᵢ Cᵢⱼ², where C is the cross-correlation of the two views' projections.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from lightly.loss import BarlowTwinsLoss
from lightly.models.modules import BarlowTwinsProjectionHead
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from bench import Batch, Encoder, Method, Setup, gathering, register
from bench.backbones import resnet
from bench.interfaces.settings import ProperFraction
from bench.training.optim import LARS, scale_rates, warmup_cosine
from bench.training.recipe import TwoViewRecipe
from bench.training.sharing import whole_batch
from bench.transforms.preprocess import IMAGENET, Preprocess, to_float

from .byol_parts import distort

BIAS_FACTOR = 0.0048 / 0.2
"""Of the learning rate, for biases and norms, which LARS does not adapt."""


@register("barlow-twins")
class BarlowTwins(Method):
    """A ResNet's outputs agree between two views of a tile, and each says something that no other does."""

    class Config(TwoViewRecipe):
        redundancy_weight: NonNegativeFloat = 0.005  # λ
        projection: PositiveInt = 8192
        """At most four times the backbone's features."""
        learning_rate: NonNegativeFloat = 0.2  # at batch 256; scaled linearly
        warmup: ProperFraction = 0.01
        weight_decay: NonNegativeFloat = 1.5e-6

    config: Config

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.preprocess = Preprocess(setup.tile_size, *IMAGENET)
        self.backbone = resnet(setup)
        width = min(config.projection, 4 * self.backbone.num_features)
        self.head = BarlowTwinsProjectionHead(self.backbone.num_features, width, width)
        self.head.layers[-1].bias.requires_grad_(False)  # the loss takes the mean off
        self.loss = BarlowTwinsLoss(config.redundancy_weight)

    def views(self, batch: Batch) -> Sequence[Tensor]:
        recipe, images = self.config, to_float(batch.tiles)

        def view(blur: float, solarise: float) -> Tensor:
            crops = recipe.flip(recipe.crop(images, recipe.view_size or self.setup.tile_size, smallest=0.08))
            own = partial(distort, blur=blur, solarise=solarise)
            return self.preprocess.normalise(recipe.recolour(crops, own))

        return view(blur=1.0, solarise=0), view(blur=0.1, solarise=0.2)

    @gathering
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        first, second = (whole_batch(self.head(self.backbone(view)).float()) for view in views)
        with torch.autocast(first.device.type, enabled=False):
            return {"correlation": self.loss(first, second)}

    def optimiser(self) -> Optimizer:
        config, size = self.config, self.setup.batch_size
        if config.optimiser == "adamw":
            return config.adamw(self, size)
        slow = {weight: BIAS_FACTOR for weight in self.parameters() if weight.ndim == 1}
        return scale_rates(LARS(self, config.learning_rate * size / 256, config.weight_decay), slow)

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)

    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.preprocess)
