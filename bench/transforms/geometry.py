"""Crops and flips."""

import math

import torch
from torch import Tensor

ASPECT = 4 / 3
ATTEMPTS = 10


def random_resized_crop(images: Tensor, size: int, area: tuple[float, float]) -> Tensor:
    """torchvision's bicubic RandomResizedCrop, for square images with values from 0 to 1."""
    return resized_crop(images, random_boxes(len(images), images.shape[-1], area, images.device), size)


def random_boxes(count: int, side: int, area: tuple[float, float], device: torch.device) -> Tensor:
    """(count, 4): top, left, height, width. The first of ten draws that fits, else the whole image."""
    pixels = torch.empty(count, ATTEMPTS, device=device).uniform_(*area) * side**2
    aspect = torch.empty(count, ATTEMPTS, device=device).uniform_(-math.log(ASPECT), math.log(ASPECT)).exp()
    extents = torch.stack([pixels / aspect, pixels * aspect], dim=-1).sqrt().round()  # (count, 10, 2)
    fits = ((extents >= 1) & (extents <= side)).all(dim=-1)
    first = fits.int().argmax(dim=1)
    extent = torch.where(
        fits.any(dim=1, keepdim=True), extents[torch.arange(count, device=device), first], side
    )
    corner = (torch.rand(count, 2, device=device) * (side - extent + 1)).floor().minimum(side - extent)
    return torch.cat([corner, extent], dim=1)


def resized_crop(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Resampling is separable, so each tile's own crop is two small matrix products."""
    top, left, height, width = boxes.unbind(dim=1)
    down = _bicubic_weights(top, height, images.shape[-2], size)  # (B, size, H)
    across = _bicubic_weights(left, width, images.shape[-1], size)  # (B, size, W)
    return resampled(images, down, across).clamp_(0, 1)


def resampled(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """With each tile's weights: `down` (B, H', H) for its rows and `across` (B, W', W) for its columns."""
    narrowed = images.flatten(1, 2) @ across.mT  # all channels in one product
    return down[:, None] @ narrowed.view(*images.shape[:3], -1)


def _bicubic_weights(start: Tensor, length: Tensor, side: int, size: int) -> Tensor:
    start, length = start[:, None, None], length[:, None, None]
    centres = start + (torch.arange(size, device=start.device)[:, None] + 0.5) * length / size
    reach = math.ceil(2 * max(1, side / size))  # of the widest kernel; pixels beyond it have no weight
    sources = centres.round() + torch.arange(-reach, reach, device=start.device)
    stretch = (length / size).clamp(min=1)  # a wider kernel when shrinking: antialiasing
    x = (sources + 0.5 - centres).abs() / stretch
    # Keys' cubic with a = -0.5, as in Pillow.
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    weights = weights * ((x < 2) & (sources >= start) & (sources < start + length))
    weights = weights / weights.sum(dim=-1, keepdim=True)
    return weights.new_zeros(len(start), size, side).scatter_add_(
        2, sources.long().clamp_(0, side - 1), weights
    )


def sometimes(probability: float, changed: Tensor, images: Tensor) -> Tensor:
    """Each tile from `changed` with that probability, else from `images`."""
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < probability, changed, images)


def random_horizontal_flip(images: Tensor) -> Tensor:
    return sometimes(0.5, images.flip(-1), images)


def random_vertical_flip(images: Tensor) -> Tensor:
    return sometimes(0.5, images.flip(-2), images)


def random_symmetry(images: Tensor) -> Tensor:
    """One of the square's eight, each as likely: tissue has no up or left."""
    return random_horizontal_flip(random_vertical_flip(sometimes(0.5, images.mT, images))).contiguous()


def random_centre_crop(images: Tensor, sides: tuple[float, float]) -> Tensor:
    """A centred square, its side a fraction within `sides` of the image's, resized back."""
    side = images.shape[-1]
    extent = (torch.empty(len(images), 1, device=images.device).uniform_(*sides) * side).round()
    corner = ((side - extent) / 2).floor()
    return resized_crop(images, torch.cat([corner, corner, extent, extent], dim=1), side)
