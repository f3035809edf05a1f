"""CS-CO: Yang et al., Medical Image Analysis 81:102539, 2022."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Adam, Optimizer

from bench import Batch, Encoder, Method, Setup, Stage, per_tile, register
from bench.backbones import channels_last, resnet
from bench.interfaces.settings import Architecture, ProperFraction, ResNetSize
from bench.readout import pooled_stages
from bench.training.optim import warmup_cosine
from bench.training.plateau import Plateau
from bench.training.recipe import TwoViewRecipe
from bench.training.sharing import mean_over_processes
from bench.transforms.blur import blur
from bench.transforms.geometry import (
    random_centre_crop,
    random_horizontal_flip,
    random_vertical_flip,
    sometimes,
)
from bench.transforms.preprocess import resize, to_float
from bench.transforms.stain import estimate_stains, stain_images, standardise_brightness
from bench.weights.checkpoints import load_strictly

from .byol_parts import crossed_distance, projector_and_predictor

CROSS_STAIN, CONTRASTIVE = Stage("cross-stain", share=2), Stage("contrastive", share=1)  # 100 and 50 epochs


@register("cs-co")
class CSCO(Method):
    """Two ResNets predict eosin from haematoxylin and back, then learn to ignore shifted stain vectors."""

    class Config(TwoViewRecipe):
        cross_stain_weight: NonNegativeFloat = 10.0
        perturbation: NonNegativeFloat = 0.05
        learning_rate: NonNegativeFloat = 1e-3
        warmup: ProperFraction = 0  # of each stage
        weight_decay: NonNegativeFloat = 1e-6  # in the contrastive stage; the first has none
        checkpoint: Path | None = None

    config: Config
    stages = (CROSS_STAIN, CONTRASTIVE)
    checkpoint_sizes: ClassVar = (
        Architecture(),
        Architecture(resnet=ResNetSize(block="basic", depths=(2, 2, 2, 2), width=64)),
    )
    shifts: Tensor
    fell_back: Tensor

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.encoders = Encoders(setup)
        self.side = config.view_size or setup.tile_size
        self.decoders = nn.ModuleList(Decoder(self.encoders.width, setup, self.side) for _ in range(2))
        self.projector, self.predictor = projector_and_predictor(2 * self.encoders.width)
        # A tile's stain vectors are perturbed once, not once in each epoch.
        self.register_buffer("shifts", torch.randn(setup.tiles, 3, 2) * config.perturbation)
        self.register_buffer("fell_back", torch.zeros(setup.tiles, dtype=torch.bool))
        epoch = max(1, setup.tiles // setup.batch_size)
        self.plateau = Plateau(epoch, patience=max(1, round(0.1 * (2 / 3) * setup.steps / epoch)))
        self.contrastive = False

    def start_stage(self, stage: Stage) -> None:
        self.contrastive = stage == CONTRASTIVE
        self.decoders.requires_grad_(not self.contrastive)
        for head in (self.projector, self.predictor):
            head.requires_grad_(self.contrastive)

    def views(self, batch: Batch) -> Sequence[Tensor]:
        """Each is (B, 2, S, S): haematoxylin, then eosin."""
        tiles = (255 * self.config.recolour(to_float(resize(batch.tiles, self.side)))).round_().byte()
        pixel_values = standardise_brightness(tiles)
        vectors, self.fell_back[batch.indices] = estimate_stains(pixel_values)
        if not self.contrastive:
            return [self.config.flip(stain_images(pixel_values, vectors), own=lambda stains: stains)]
        shifted = vectors + self.shifts[batch.indices]
        return [augment(stain_images(pixel_values, w), self.config) for w in (vectors, shifted)]

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        maps = [self.encoders.maps(view) for view in views]
        eosin, haematoxylin = (decoder(part) for decoder, part in zip(self.decoders, maps[0], strict=True))
        error = cross_stain_error(torch.cat([haematoxylin, eosin], dim=1), views[0])
        if not self.contrastive:
            self.error = error.detach()
            return {"cross-stain": error}
        projections = [self.projector(pooled(pair)) for pair in maps]
        predictions = [self.predictor(projection) for projection in projections]
        return {
            "cross-stain": self.config.cross_stain_weight * error,
            "contrast": crossed_distance(predictions, projections) / 2,
        }

    def after_step(self, progress: float) -> None:
        if not self.contrastive:
            self.plateau.observe(mean_over_processes(self.error))

    def optimiser(self) -> Optimizer:
        if self.config.optimiser == "adamw":
            return self.config.adamw(self, self.setup.batch_size)
        training = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return Adam(
            training, self.config.learning_rate, weight_decay=self.config.weight_decay * self.contrastive
        )

    def schedule(self, progress: float) -> float:
        if self.config.optimiser == "adamw" or progress < self.config.warmup:
            return warmup_cosine(progress, self.config.warmup)
        return 1.0 if self.contrastive else self.plateau.factor

    def encoder(self) -> Encoder:
        return Encoder(self.encoders, Separation(self.setup.tile_size))

    def load_checkpoint(self, tensors: Mapping[str, Tensor]) -> None:
        layout = nn.ModuleDict(
            {
                name: nn.ModuleDict({"backbone": network})
                for name, network in zip(("H2E_encoder", "E2H_encoder"), self.encoders.networks, strict=True)
            }
        )
        load_strictly(layout, tensors, prefix="online_he_encoder.")

    def notes(self) -> Sequence[str]:
        if count := int(self.fell_back.sum()):
            return [f"{count:,} tiles show no two stains and were separated by reference vectors"]
        return []


def augment(stains: Tensor, recipe: TwoViewRecipe) -> Tensor:
    stains = recipe.flip(stains, lambda images: random_horizontal_flip(random_vertical_flip(images)))
    stains = sometimes(0.5, random_centre_crop(stains, sides=(0.7, 0.9)), stains)
    one = stains.new_ones(len(stains))
    return sometimes(0.3, blur(stains, radius=1, down=2 * one, across=one), stains)


def cross_stain_error(predicted: Tensor, stains: Tensor) -> Tensor:
    """L_cs: the sum of the two stains' mean squared errors."""
    return 2 * F.mse_loss(predicted.float(), stains)


def pooled(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.mean(dim=(2, 3)) for part in maps], dim=1)


class Separation(nn.Module):
    """uint8 RGB tiles to (B, 2, size, size)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, tiles: Tensor) -> Tensor:
        pixel_values = standardise_brightness(tiles)
        stains = stain_images(pixel_values, estimate_stains(pixel_values).vectors)
        if stains.shape[-2:] == (self.size, self.size):
            return stains
        return F.interpolate(stains, self.size, mode="bilinear", antialias=True)


class Encoders(nn.Module):
    """One ResNet reads haematoxylin and one eosin. The feature joins the suite's readout of both."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        networks = [resnet(setup, in_chans=1, global_pool="") for _ in range(2)]
        self.networks, self.width = nn.ModuleList(networks), networks[0].num_features
        self.readout = setup.readout

    def maps(self, stains: Tensor) -> list[Tensor]:
        return [network(stain) for network, stain in zip(self.networks, stains.split(1, dim=1), strict=True)]

    def forward(self, stains: Tensor) -> Tensor:
        towers, stages = zip(self.networks, stains.split(1, dim=1), strict=True), self.readout.resnet_stages
        return torch.cat([pooled_stages(network, stain, stages) for network, stain in towers], dim=1)


class Decoder(nn.Module):
    """Five doublings without skip connections, through the encoder's widths down to one channel."""

    def __init__(self, features: int, setup: Setup, side: int) -> None:
        super().__init__()
        widths = [features, features // 2, features // 4, features // 8, setup.resnet.width, 1]
        sides = [-(-side // 2**halvings) for halvings in reversed(range(5))]
        self.stages = nn.Sequential(*map(Doubling, widths, widths[1:], sides))
        channels_last(self)

    def forward(self, maps: Tensor) -> Tensor:
        stain: Tensor = self.stages(maps)
        return stain


class Doubling(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__(*_convolution(inputs, inputs // 2), *_convolution(inputs // 2, outputs))
        self.side = side

    def forward(self, input: Tensor) -> Tensor:
        maps = F.interpolate(input, self.side, mode="bilinear", align_corners=True)
        for layer in self:
            maps = layer(maps)
        return maps


def _convolution(inputs: int, outputs: int) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
