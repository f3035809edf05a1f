"""Separating haematoxylin from eosin in each tile, by sparse non-negative factorisation (Vahadane et al.)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

REFERENCE = ((0.5626, 0.2159), (0.7201, 0.8012), (0.4062, 0.5581))
"""(3, 2): Macenko's optical densities of haematoxylin and eosin. The start, and the fallback."""
SPARSITY = 0.01
ITERATIONS = 50
SAMPLED_SIDE = 32
FEWEST_TISSUE_PIXELS = 16
TISSUE_BELOW = ((90 + 16) / 116) ** 3  # the luminance at a Lab lightness of 90


class Stains(NamedTuple):
    vectors: Tensor
    """(B, 3, 2), of unit length: haematoxylin, then eosin."""
    fell_back: Tensor
    """(B,): the tile is too empty or too flat to show two stains, and has the reference."""


def standardise_brightness(tiles: Tensor) -> Tensor:
    """Floats from 1 to 255, scaled so that the 90th percentile of each uint8 tile is white."""
    white = percentile(tiles.flatten(1), 0.9).clamp(min=1)
    return (tiles.float() * 255 / white[:, None, None, None]).floor_().clamp_(1, 255)


def percentile(pixel_values: Tensor, fraction: float) -> Tensor:
    """numpy's, for each row of uint8 values. Counting is far quicker than sorting."""
    pixel_values = pixel_values.long()
    ones = pixel_values.new_ones(1).expand_as(pixel_values)
    counts = pixel_values.new_zeros(len(pixel_values), 256).scatter_add_(1, pixel_values, ones)
    place, up_to = fraction * (pixel_values.shape[1] - 1), counts.cumsum(dim=1)
    below, above = ((up_to <= rank).sum(dim=1).float() for rank in (math.floor(place), math.ceil(place)))
    return below.lerp(above, place % 1)


def optical_density(pixel_values: Tensor) -> Tensor:
    return (255 / pixel_values).log()


def estimate_stains(pixel_values: Tensor) -> Stains:
    """W ≥ 0 with C ≥ 0 that minimise ½‖V - WC‖² + 0.01·‖C‖₁, on a grid of each tile's tissue pixels."""
    stride = max(1, pixel_values.shape[-1] // SAMPLED_SIDE)
    pixels = pixel_values[:, :, ::stride, ::stride].flatten(2)  # (B, 3, P)
    tissue = _luminance(pixels) < TISSUE_BELOW
    density = optical_density(pixels) * tissue  # a pixel of zeros has no say
    reference = F.normalize(torch.tensor(REFERENCE), dim=0).to(pixel_values.device, non_blocking=True)
    vectors = reference.expand(len(pixel_values), -1, -1)
    for _ in range(ITERATIONS):
        vectors = _best_vectors(density, sparse_amounts(density, vectors), vectors)

    count = tissue.sum(dim=2)
    mean = density.sum(dim=2) / count.clamp(min=1)
    flat = ((density - mean[..., None]) * tissue).abs().amax(dim=(1, 2)) < 1e-3
    fell_back = (count[:, 0] < FEWEST_TISSUE_PIXELS) | flat | (vectors.prod(dim=2).sum(dim=1) > 0.999)
    vectors = torch.where(vectors[:, :1, :1] >= vectors[:, :1, 1:], vectors, vectors.flip(2))  # by their red
    return Stains(torch.where(fell_back[:, None, None], reference, vectors), fell_back)


def sparse_amounts(density: Tensor, vectors: Tensor) -> Tensor:
    """(B, 2, P): the best C for given unit vectors. With two stains, the lasso has this closed form."""
    first, second = (vectors.mT @ density - SPARSITY).unbind(dim=1)
    overlap = vectors.prod(dim=2).sum(dim=1, keepdim=True)
    free = (first - overlap * second) / (1 - overlap**2).clamp(min=1e-6)
    second = (second - overlap * free.relu_()).relu_()
    return torch.stack([(first - overlap * second).relu_(), second], dim=1)


def _best_vectors(density: Tensor, amounts: Tensor, vectors: Tensor) -> Tensor:
    """One vector after the other. A stain that no pixel uses stays as it is."""
    shared, pull = (amounts[:, 0] * amounts[:, 1]).sum(dim=1, keepdim=True), density @ amounts.mT
    columns = list(vectors.unbind(dim=2))
    for stain in range(2):
        best = (pull[..., stain] - shared * columns[1 - stain]).relu_()
        length = best.norm(dim=1, keepdim=True)
        columns[stain] = torch.where(length > 1e-6, best / length, columns[stain])
    return torch.stack(columns, dim=2)


def _luminance(pixel_values: Tensor) -> Tensor:
    encoded = pixel_values / 255
    linear = torch.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)
    red, green, blue = linear.chunk(3, dim=1)
    return 0.212671 * red + 0.71516 * green + 0.072169 * blue


def concentrations(pixel_values: Tensor, vectors: Tensor) -> Tensor:
    """(B, 2, H, W): C = max(pinv(W)·V, 0)."""
    inverse = torch.linalg.solve_ex(vectors.mT @ vectors, vectors.mT).result
    amounts: Tensor = (inverse @ optical_density(pixel_values).flatten(2)).nan_to_num_().relu_()
    return amounts.view(len(pixel_values), 2, *pixel_values.shape[2:])


def stain_images(pixel_values: Tensor, vectors: Tensor) -> Tensor:
    """(B, 2, H, W): the light that each stain alone lets through, in 256 steps from 0 to 1."""
    return (255 * (-concentrations(pixel_values, vectors)).exp()).floor_() / 255
