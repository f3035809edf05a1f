"""Masked autoencoder: He et al., CVPR 2022, with the recipe that the GCMAE paper trains it by."""

from collections.abc import Mapping, Sequence
from math import isqrt
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from bench import Batch, BenchError, Encoder, Method, Reconstruction, Setup, per_tile, register
from bench.backbones import (
    LayerNorm,
    initialise_linear_layers,
    last_outputs,
    sincos_pos_embed,
    transformer_blocks,
    vit,
)
from bench.interfaces.settings import Architecture, ProperFraction, VitSize
from bench.training.optim import warmup_cosine
from bench.training.recipe import Recipe
from bench.transforms.preprocess import IMAGENET, Preprocess, to_float
from bench.weights.checkpoints import load_strictly


@register("mae")
class MAE(Method):
    """Masked autoencoder: rebuilds the hidden patches of a tile from the visible ones."""

    class Config(Recipe):
        mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.5
        standardise_targets: bool = True
        learned_positions: bool = False
        learning_rate: NonNegativeFloat = 1e-3  # at batch 256; scaled linearly
        warmup: ProperFraction = 0.5
        weight_decay: NonNegativeFloat = 0.05
        checkpoint: Path | None = None

    config: Config
    shares_rate_with: ClassVar[str | None] = "mae"
    checkpoint_sizes = (Architecture(), Architecture(vit=VitSize(patch=16, width=1024, depth=24, heads=16)))
    checkpoint_statistics: ClassVar = IMAGENET
    checkpoint_extras: ClassVar[tuple[str, ...]] = ("mask_token", "decoder_", "head.")

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.preprocess = Preprocess(setup.tile_size, setup.mean, setup.std)
        self.vit = vit(setup, learned_positions=config.learned_positions)
        self.decoder = Decoder(setup)
        self.patches = (setup.tile_size // setup.vit.patch) ** 2
        self.visible = int(self.patches * (1 - config.mask_ratio) + 1e-9)  # 100 * (1 - 0.9) is 9.999...
        if not 0 < self.visible < self.patches:
            raise BenchError(
                f"mask_ratio {config.mask_ratio} leaves {self.visible} of {self.patches} patches visible. "
                "Choose a ratio nearer to 0.5."
            )

    def views(self, batch: Batch) -> Sequence[Tensor]:
        """The image, then its mask."""
        crops = self.config.crop(to_float(batch.tiles), self.setup.tile_size, smallest=0.2)
        images = self.config.recolour(self.config.flip(crops))
        return [self.preprocess.normalise(images), *self.draw_mask(images)]

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        _, error = self.autoencode(*views)
        return {"reconstruction": error}

    def autoencode(self, images: Tensor, visible: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's tokens, and the error in rebuilding the hidden patches."""
        patches = patchify(images, self.setup.vit.patch)
        latent = self.encode(patches, visible)
        predictions, targets = self.decoder(latent, visible, hidden), pick(patches, hidden)
        return latent, reconstruction_error(predictions, targets, self.config.standardise_targets)

    def draw_mask(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers of each tile's visible and hidden patches."""
        order = torch.rand(len(images), self.patches, device=images.device).argsort(dim=1)
        return order[:, : self.visible], order[:, self.visible :]

    def encode(self, patches: Tensor, visible: Tensor) -> Tensor:
        """(B, 1 + V, D): the class token, then the visible patches. An outside ViT may add registers."""
        vit: Any = self.vit
        pos_embed = vit.pos_embed.expand(len(patches), -1, -1)
        first_patch = pos_embed.shape[1] - self.patches
        kernel = vit.patch_embed.proj  # as a product, so that hidden patches cost nothing
        embedded = F.linear(pick(patches, visible), kernel.weight.movedim(1, -1).flatten(1), kernel.bias)
        first = vit.cls_token if vit.reg_token is None else torch.cat([vit.cls_token, vit.reg_token], dim=1)
        first = first + pos_embed[:, :first_patch] if first_patch else first.expand(len(patches), -1, -1)
        tokens = torch.cat([first, embedded + pick(pos_embed, visible + first_patch)], dim=1)
        latent: Tensor = vit.fc_norm(vit.norm(vit.blocks(vit.norm_pre(tokens))))
        return latent

    def optimiser(self) -> Optimizer:
        return self.config.adamw(self, self.setup.batch_size, betas=(0.9, 0.95))

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)

    def encoder(self) -> Encoder:
        return Encoder(self.vit, self.preprocess)

    def reconstruct(self, tiles: Tensor) -> Reconstruction:
        """Standardised targets have lost each patch's mean and std, so the true ones are put back."""
        images, patch = self.preprocess(tiles), self.setup.vit.patch
        visible, hidden = self.draw_mask(images)
        patches = patchify(images, patch)
        predictions = self.decoder(self.encode(patches, visible), visible, hidden)
        if self.config.standardise_targets:
            mean, std = patch_statistics(pick(patches, hidden))
            predictions = predictions * std + mean
        places = hidden[..., None].expand_as(predictions)
        mask = unpatchify(torch.zeros_like(patches).scatter(1, places, 1), patch)[:, :1].bool()
        rebuilt = unpatchify(patches.scatter(1, places, predictions), patch)
        return Reconstruction(mask, (rebuilt * self.preprocess.std + self.preprocess.mean).clamp(0, 1))

    def load_checkpoint(self, tensors: Mapping[str, Tensor]) -> None:
        load_strictly(self.vit, tensors, unused=self.checkpoint_extras)
        self.preprocess = Preprocess(self.setup.tile_size, *self.checkpoint_statistics)

    def notes(self) -> Sequence[str]:
        return [f"it runs with {self.setup.vit.heads} attention heads"] if self.config.checkpoint else []


class Decoder(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        size, grid = setup.decoder, setup.tile_size // setup.vit.patch
        self.embed = nn.Linear(setup.vit.width, size.width)
        self.mask_token = nn.Parameter(torch.randn(1, 1, size.width) * 0.02)
        self.pos_embed = nn.Parameter(sincos_pos_embed(size.width, grid), requires_grad=False)
        self.blocks = transformer_blocks(size)
        self.norm = LayerNorm(size.width)
        self.pred = nn.Linear(size.width, 3 * setup.vit.patch**2)
        initialise_linear_layers(self)

    def forward(self, latent: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """(B, H, 3p²): the pixels of the hidden patches.

        Attention is blind to order, so each token gets its position and none is sorted back into place.
        """
        masks = self.mask_token.expand(*hidden.shape, -1)
        first = visible.new_zeros(len(visible), latent.shape[1] - visible.shape[1])
        places = torch.cat([first, visible + 1, hidden + 1], dim=1)
        tokens = torch.cat([self.embed(latent).to(masks.dtype), masks], dim=1) + self.pos_embed[0, places]
        pixels: Tensor = self.pred(self.norm(last_outputs(self.blocks, tokens, slice(latent.shape[1], None))))
        return pixels


def patchify(images: Tensor, patch: int) -> Tensor:
    """(B, C, S, S) to (B, patches, p·p·C): patches row by row, each as (row, column, channel)."""
    grid: Tensor = images.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))  # (B, C, rows, p, columns, p)
    return grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(patches: Tensor, patch: int) -> Tensor:
    grid: Tensor = patches.unflatten(2, (patch, patch, -1)).unflatten(1, (isqrt(patches.shape[1]), -1))
    return grid.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


def patch_statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(patches, dim=-1, keepdim=True)  # the unbiased variance
    return mean, (variance + 1e-6).sqrt()


def pick(tokens: Tensor, indices: Tensor) -> Tensor:
    """(B, N, D) and (B, K) to (B, K, D)."""
    return tokens.gather(1, indices[..., None].expand(-1, -1, tokens.shape[-1]))


def reconstruction_error(predictions: Tensor, targets: Tensor, standardise: bool) -> Tensor:
    """L_MSE, in fp32."""
    if standardise:
        mean, std = patch_statistics(targets)
        targets = (targets - mean) / std
    return (predictions.float() - targets).square().mean()
