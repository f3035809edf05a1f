"""Gaussian blur."""

import torch
from torch import Tensor

from bench.transforms.geometry import resampled, sometimes


def blur(images: Tensor, radius: int, down: Tensor, across: Tensor) -> Tensor:
    """With each tile's own standard deviations (B,), over 2·radius + 1 pixels, mirrored at the edges."""
    rows, columns = _weights(down, radius, images.shape[-2]), _weights(across, radius, images.shape[-1])
    return resampled(images, rows, columns)


def random_blur(images: Tensor, probability: float, scale: float = 1.0) -> Tensor:
    """SimCLR's: a standard deviation from 0.1 to 2 pixels in a kernel of 23, both times `scale`.

    That is meant for 224 px. On a tile of 64 px it would wipe out the nuclei, so give `scale=64 / 224`.
    """
    std = torch.empty(len(images), device=images.device).uniform_(0.1, 2.0) * scale
    radius = min(max(1, round(11 * scale)), min(images.shape[-2:]) - 1)
    return sometimes(probability, blur(images, radius, std, std), images)


def _weights(std: Tensor, radius: int, side: int) -> Tensor:
    """(B, side, side): how much of each pixel of a line goes into each other."""
    offsets = torch.arange(-radius, radius + 1, device=std.device)
    kernel = (-0.5 * (offsets / std[:, None]) ** 2).softmax(dim=1)
    kernel = kernel * (kernel > 1e-12)  # denormal numbers are slow to multiply
    sources = (torch.arange(side, device=std.device)[:, None] + offsets).abs()
    sources = (side - 1) - (side - 1 - sources).abs()
    shape = len(std), side, len(offsets)
    weights = kernel.new_zeros(len(std), side, side)
    return weights.scatter_add_(2, sources.expand(shape), kernel[:, None].expand(shape))
