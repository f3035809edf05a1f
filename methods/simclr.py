"""SimCLR: Chen et al., ICML 2020."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from lightly.models.modules import SimCLRProjectionHead
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from bench import Batch, Encoder, Method, Setup, gathering, register
from bench.backbones import resnet
from bench.interfaces.settings import ProperFraction
from bench.training.optim import LARS, warmup_cosine
from bench.training.recipe import TwoViewRecipe
from bench.training.sharing import whole_batch
from bench.transforms.blur import random_blur
from bench.transforms.colour import Jitter, random_grey, random_jitter
from bench.transforms.preprocess import UNCHANGED, Preprocess, to_float


@register("simclr")
class SimCLR(Method):
    """A ResNet tells a tile's other view from all the other views in the batch."""

    class Config(TwoViewRecipe):
        temperature: PositiveFloat = 0.1
        head_layers: Annotated[int, Field(ge=2)] = 3
        learning_rate: NonNegativeFloat = 0.075  # times the root of the batch size, as for small batches
        warmup: ProperFraction = 0.1
        weight_decay: NonNegativeFloat = 1e-4

    config: Config

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.preprocess = Preprocess(setup.tile_size, *UNCHANGED)
        self.backbone = resnet(setup)
        features = self.backbone.num_features
        self.head = SimCLRProjectionHead(features, features, 128, num_layers=config.head_layers)
        for layer in self.head.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.01)
        self.head.layers[-1].bias.requires_grad_(False)  # the last BatchNorm has no shift

    def views(self, batch: Batch) -> Sequence[Tensor]:
        size = self.config.view_size or self.setup.tile_size
        crops = self.config.crop(to_float(batch.tiles).repeat(2, 1, 1, 1), size, smallest=0.08)
        return self.preprocess.normalise(self.config.recolour(self.config.flip(crops), self.distort)).chunk(2)

    def distort(self, images: Tensor) -> Tensor:
        images = random_grey(random_jitter(images, Jitter(0.8, 0.8, 0.8, 0.2), 0.8), 0.2)
        return random_blur(images, 0.5, scale=images.shape[-1] / 224)

    @gathering
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        # One pass, so that BatchNorm's statistics cover both views.
        projections = self.head(self.backbone(torch.cat(list(views)))).float()
        first, second = map(whole_batch, projections.chunk(2))
        with torch.autocast(projections.device.type, enabled=False):
            return {"contrast": nt_xent(first, second, self.config.temperature)}

    def optimiser(self) -> Optimizer:
        if self.config.optimiser == "adamw":
            return self.config.adamw(self, self.setup.batch_size)
        return LARS(self, self.config.learning_rate * self.setup.batch_size**0.5, self.config.weight_decay)

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)

    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.preprocess)

    def chance(self) -> float:
        return 2 * math.log(2 * self.setup.batch_size - 1)


def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """The sum of the two views' mean cross-entropies. lightly's picks by a mask, which waits for the GPU."""
    units = F.normalize(torch.cat([first, second]), dim=1)
    places = torch.arange(len(units), device=units.device)
    logits = (units @ units.T / temperature).masked_fill(places[:, None] == places, -torch.inf)
    return 2 * F.cross_entropy(logits, places.roll(len(first)))
