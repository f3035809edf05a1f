"""LeJEPA: Balestriero and LeCun, arXiv:2511.08544, with its authors' recipe for small runs.

L = (1 - λ)·invariance + λ·SIGReg. There is no teacher, and no gradient is stopped.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from lightly.loss import SIGReg
from lightly.models.modules import LeJEPAProjectionHead
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from bench import Batch, Encoder, Method, Setup, gathering, register
from bench.backbones import output_of, vit
from bench.interfaces.settings import ProperFraction
from bench.training.optim import warmup_cosine
from bench.training.recipe import TwoViewRecipe
from bench.training.sharing import processes
from bench.transforms.preprocess import IMAGENET, Preprocess, to_float

from .byol_parts import distort


@register("lejepa")
class LeJEPA(Method):
    """A ViT gives a tile's views one projection, while the batch's projections are kept Gaussian."""

    class Config(TwoViewRecipe):
        views: Annotated[int, Field(ge=2)] = 4
        sigreg_weight: ProperFraction = 0.02  # λ
        directions: PositiveInt = 256
        projection: PositiveInt = 16
        learning_rate: NonNegativeFloat = 2e-3  # at batch 256; scaled linearly
        warmup: ProperFraction = 0.01
        weight_decay: NonNegativeFloat = 0.05

    config: Config

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.preprocess = Preprocess(setup.tile_size, *IMAGENET)
        self.backbone = vit(setup, learned_positions=True, dynamic_img_size=True, drop_path_rate=0.1)
        self.head = LeJEPAProjectionHead(setup.vit.width, min(2048, 4 * setup.vit.width), config.projection)
        self.sigreg = SIGReg(num_vectors=config.directions, gather_distributed=processes() > 1)

    def views(self, batch: Batch) -> Sequence[Tensor]:
        recipe, patch = self.config, self.setup.vit.patch
        size = patch * max(1, round((recipe.view_size or self.setup.tile_size) / patch))
        crops = recipe.crop(to_float(batch.tiles).repeat(recipe.views, 1, 1, 1), size, smallest=0.08)
        images = recipe.recolour(recipe.flip(crops), lambda images: distort(images, blur=0.5, solarise=0.2))
        return self.preprocess.normalise(images).chunk(recipe.views)

    @gathering
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        features = output_of(self.backbone, torch.cat(list(views)))
        projections = self.head(features).float().unflatten(0, (len(views), -1))
        weight = self.config.sigreg_weight
        with torch.autocast(projections.device.type, enabled=False):
            return {
                "invariance": (1 - weight) * (projections - projections.mean(dim=0)).square().mean(),
                "sigreg": weight * self.sigreg(projections),  # of (views, B, D)
            }

    def optimiser(self) -> Optimizer:
        return self.config.adamw(self, self.setup.batch_size)

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)

    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.preprocess)
