"""Stain normalisation of whole batches: each tile is mapped by its own statistics to one reference."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from bench.transforms.preprocess import resize
from bench.transforms.stain import REFERENCE

# Macenko et al., 2009, with the constants that torchstain uses.
LIGHT = 240
TRANSPARENT_BELOW = 0.15
REFERENCE_AMOUNTS = (1.9705, 1.0308)
"""The 99th percentiles of haematoxylin and eosin."""
LEAST_TISSUE = 0.05
"""A tile with a smaller fraction would have its glass stretched into stain."""

REFERENCE_LAB = (61.97, 23.19, -11.19), (14.47, 8.13, 6.13)
"""Mean and standard deviation of a typical colorectal tile (Shen et al., RandStainNA, MICCAI 2022)."""
XYZ_FROM_RGB = (
    (0.412453, 0.357580, 0.180423),
    (0.212671, 0.715160, 0.072169),
    (0.019334, 0.119193, 0.950227),
)
D65 = (0.95047, 1.0, 1.08883)
LAB_FROM_ROOTS = ((0.0, 116.0, 0.0), (500.0, -500.0, 0.0), (0.0, 200.0, -200.0))
KNEE = 6 / 29


class Normalised(NamedTuple):
    tiles: Tensor
    """uint8, (B, 3, H, W)."""
    fell_back: Tensor
    """(B,): the tile is too empty or too flat to show its stains, and is left as it was."""


def macenko(tiles: Tensor) -> Normalised:
    density = -((tiles.flatten(2).float() + 1) / LIGHT).log()  # (B, 3, P)
    tissue = density.amin(dim=1, keepdim=True) >= TRANSPARENT_BELOW
    count = tissue.sum(dim=2, keepdim=True).clamp(min=1)
    centred = (density - (density * tissue).sum(dim=2, keepdim=True) / count) * tissue
    # A 3 x 3 problem for each tile is quicker on the CPU, and not every GPU has the solver.
    variances, axes = (part.to(density) for part in torch.linalg.eigh((centred @ centred.mT / count).cpu()))
    plane = axes[:, :, [2, 1]]  # the leading axis first
    projected = plane.mT @ density
    side = torch.where((projected[:, :1] * tissue).sum(dim=2, keepdim=True) < 0, -1.0, 1.0)
    plane, projected = plane * side, projected * side  # so that the angles do not wrap around

    angles = torch.atan2(projected[:, 1:], projected[:, :1])
    extremes = torch.cat([_quantile(angles, tissue, fraction) for fraction in (0.01, 0.99)], dim=2)
    vectors = plane @ torch.cat([extremes.cos(), extremes.sin()], dim=1)  # (B, 3, 2)
    vectors = torch.where(vectors[:, :1, :1] > vectors[:, :1, 1:], vectors, vectors.flip(2))  # by their red
    cosine = vectors.prod(dim=2).sum(dim=1)[:, None, None]
    along = vectors.mT @ density
    amounts = (along - cosine * along.flip(1)) / (1 - cosine**2)  # least squares for two unit vectors
    most = _quantile(amounts, torch.ones_like(tissue), 0.99)
    scaled = amounts / most * density.new_tensor(REFERENCE_AMOUNTS)[:, None]
    pixel_values = LIGHT * (-density.new_tensor(REFERENCE) @ scaled).exp()

    sound = (variances[:, 1] > 1e-6) & (cosine.flatten() < 0.9999) & (most.amin(dim=(1, 2)) > 0)
    return _finished(tiles, pixel_values, sound & (count.flatten() >= LEAST_TISSUE * density.shape[2]))


def reinhard(tiles: Tensor) -> Normalised:
    pixels = tiles.flatten(2).float()
    lab = _to_lab(pixels / 255)
    std, mean = torch.std_mean(lab, dim=2, correction=0, keepdim=True)
    wanted_mean, wanted_std = lab.new_tensor(REFERENCE_LAB)[..., None]
    pixel_values = 255 * _from_lab((lab - mean) / std * wanted_std + wanted_mean)
    stained = (pixels.amin(dim=1) + 1) / LIGHT <= math.exp(-TRANSPARENT_BELOW)
    sound = (std.amin(dim=(1, 2)) > 0.1) & (stained.float().mean(dim=1) >= LEAST_TISSUE)
    return _finished(tiles, pixel_values.round(), sound)


NORMALISERS: dict[str, Callable[[Tensor], Normalised]] = {"macenko": macenko, "reinhard": reinhard}
Normalisation = Literal["macenko", "reinhard"]


class Normalising(nn.Module):
    """For an encoder that normalises its own tiles, at `size`, as a run's `stain` does. uint8 to uint8."""

    def __init__(self, stain: Normalisation, size: int) -> None:
        super().__init__()
        self.stain, self.size = stain, size

    def forward(self, tiles: Tensor) -> Tensor:
        return NORMALISERS[self.stain](resize(tiles, self.size)).tiles


def _finished(tiles: Tensor, pixel_values: Tensor, sound: Tensor) -> Normalised:
    fell_back = ~sound | pixel_values.isnan().flatten(1).any(dim=1)
    mapped = pixel_values.nan_to_num().clamp(0, 255).to(torch.uint8).reshape(tiles.shape)
    return Normalised(torch.where(fell_back[:, None, None, None], tiles, mapped), fell_back)


def _quantile(values: Tensor, counted: Tensor, fraction: float) -> Tensor:
    """(B, C, 1): numpy's, over the counted ones of (B, C, P) values."""
    ordered = values.masked_fill(~counted, math.inf).sort(dim=2).values
    place = (fraction * (counted.sum(dim=2, keepdim=True) - 1).clamp(min=0)).expand(-1, values.shape[1], -1)
    return ordered.gather(2, place.floor().long()).lerp(ordered.gather(2, place.ceil().long()), place.frac())


def _matrices(like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From linear RGB to XYZ over white; from its roots to Lab; and Lab's offset."""
    to_xyz = torch.tensor(XYZ_FROM_RGB) / torch.tensor(D65)[:, None]
    return to_xyz, torch.tensor(LAB_FROM_ROOTS), like.new_tensor([[16.0], [0.0], [0.0]])


def _to_lab(rgb: Tensor) -> Tensor:
    to_xyz, to_lab, offset = _matrices(rgb)
    xyz = to_xyz.to(rgb) @ torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    return to_lab.to(rgb) @ torch.where(xyz > KNEE**3, xyz ** (1 / 3), xyz / (3 * KNEE**2) + 4 / 29) - offset


def _from_lab(lab: Tensor) -> Tensor:
    to_xyz, to_lab, offset = _matrices(lab)
    roots = to_lab.inverse().to(lab) @ (lab + offset)
    linear = to_xyz.inverse().to(lab) @ torch.where(roots > KNEE, roots**3, 3 * KNEE**2 * (roots - 4 / 29))
    return torch.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
