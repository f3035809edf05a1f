"""SimCLR: Chen et al., ICML 2020."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.optim import Optimizer

from bench import Batch, Encoder, Method, Settings, Setup, register
from bench.backbones import resnet
from bench.interfaces.settings import Share
from bench.training.optim import LARS, warmup_cosine
from bench.transforms.blur import random_blur
from bench.transforms.colour import Jitter, random_grey, random_jitter
from bench.transforms.geometry import random_horizontal_flip, random_resized_crop
from bench.transforms.preprocess import UNCHANGED, Preprocess, to_float


@register("simclr")
class SimCLR(Method):
    """A ResNet tells a tile's other view from all the other views in the batch."""

    class Config(Settings):
        temperature: PositiveFloat = 0.1
        head_layers: Annotated[int, Field(ge=2)] = 3
        learning_rate: PositiveFloat = 0.075  # times the root of the batch size, the rule for small batches
        warmup: Share = 0.1
        weight_decay: NonNegativeFloat = 1e-4

    config: Config
    recent_loss: Tensor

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
        self.nt_xent = NTXentLoss(config.temperature)
        self.chance = 2 * math.log(2 * setup.batch_size - 1)  # the loss when all views look alike
        self.register_buffer("recent_loss", torch.tensor(self.chance))

    def views(self, batch: Batch) -> Sequence[Tensor]:
        size = self.setup.tile_size
        images = random_resized_crop(to_float(batch.tiles).repeat(2, 1, 1, 1), size, area=(0.08, 1))
        images = random_jitter(random_horizontal_flip(images), Jitter(0.8, 0.8, 0.8, 0.2), 0.8)
        return random_blur(random_grey(images, 0.2), 0.5, scale=size / 224).chunk(2)

    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        # One pass, so that BatchNorm's statistics cover both views.
        projections = self.head(self.backbone(torch.cat(list(views)))).float()
        with torch.autocast(projections.device.type, enabled=False):
            loss = 2 * self.nt_xent(*projections.chunk(2))  # the sum of the two views' means
        self.recent_loss.lerp_(loss.detach(), 0.05)
        return {"contrast": loss}

    def optimiser(self) -> Optimizer:
        return LARS(self, self.config.learning_rate * self.setup.batch_size**0.5, self.config.weight_decay)

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)

    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.preprocess)

    def notes(self) -> Sequence[str]:
        """A small network can fail so at a low temperature, while its features still vary."""
        if not self.setup.steps or self.recent_loss < self.chance:
            return []
        return [
            f"its loss ended at {float(self.recent_loss):.1f}, no better than the {self.chance:.1f} of "
            "guessing, so try a higher temperature or a longer run"
        ]
