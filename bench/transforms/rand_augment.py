"""timm's RandAugment `rand-m9-mstd0.5-inc1` and random erasing, for whole batches on their device.

Images hold pixel values from 0 to 255 as floats. A strength is a magnitude over ten, with the drawn sign.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.transforms.colour import grey
from bench.transforms.geometry import ATTEMPTS

Operation = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of images, their strengths (B, 1, 1, 1) and the colour (3, 1, 1) that fills empty corners."""
LAYERS, PROBABILITY, MAGNITUDE_STD = 2, 0.5, 0.5


def _stretch(images: Tensor) -> Tensor:
    low, high = images.amin(dim=(2, 3), keepdim=True), images.amax(dim=(2, 3), keepdim=True)
    return torch.where(high > low, (images - low) * 255 / (high - low), images).floor()


def _equalise(images: Tensor) -> Tensor:
    values = images.flatten(2).long()
    counts = values.new_zeros(len(values), 3, 256).scatter_add_(2, values, torch.ones_like(values))
    step = (values.shape[2] - counts.gather(2, values.amax(dim=2, keepdim=True))) // 255
    table = (counts.cumsum(dim=2) - counts + step // 2) // step.clamp(min=1)
    return torch.where(step > 0, table.gather(2, values), values).view(images.shape).float()


def _posterise(images: Tensor, strength: Tensor) -> Tensor:
    step = 2 ** (4 + (4 * strength.abs()).floor())
    return (images / step).floor() * step


def _enhance(images: Tensor, neutral: Tensor, strength: Tensor) -> Tensor:
    return (neutral + (1 + 0.9 * strength) * (images - neutral)).floor()


def _smoothed(images: Tensor) -> Tensor:
    smooth = images.clone()
    smooth[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(images, 3, stride=1) + 4 * images[..., 1:-1, 1:-1]) / 13
    return smooth.round()


def _warp(images: Tensor, fill: Tensor, *matrix: Tensor | float) -> Tensor:
    """The six entries take a result's pixel to its source, in coordinates from -1 to 1."""
    zeros = images.new_zeros(len(images), 1, 1, 1)
    theta = torch.cat([zeros + entry for entry in matrix], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    warped = F.grid_sample(images, grid, mode="bicubic", padding_mode="border", align_corners=False)
    return torch.where(grid.abs().amax(dim=3)[:, None] <= 1, warped, fill)


def _rotate(images: Tensor, strength: Tensor, fill: Tensor) -> Tensor:
    angle = strength * math.radians(30)
    return _warp(images, fill, angle.cos(), -angle.sin(), 0, angle.sin(), angle.cos(), 0)


OPERATIONS: dict[str, Operation] = {
    "AutoContrast": lambda x, s, fill: _stretch(x),
    "Equalize": lambda x, s, fill: _equalise(x),
    "Invert": lambda x, s, fill: 255 - x,
    "Rotate": _rotate,
    "PosterizeIncreasing": lambda x, s, fill: _posterise(x, s),
    "SolarizeIncreasing": lambda x, s, fill: torch.where(x < 256 - (256 * s.abs()).floor(), x, 255 - x),
    "SolarizeAdd": lambda x, s, fill: torch.where(x < 128, x + (110 * s.abs()).floor(), x),
    "ColorIncreasing": lambda x, s, fill: _enhance(x, grey(x).round(), s),
    "ContrastIncreasing": lambda x, s, fill: _enhance(x, grey(x).mean(dim=(2, 3), keepdim=True).round(), s),
    "BrightnessIncreasing": lambda x, s, fill: _enhance(x, torch.zeros_like(s), s),
    "SharpnessIncreasing": lambda x, s, fill: _enhance(x, _smoothed(x), s),
    "ShearX": lambda x, s, fill: _warp(x, fill, 1, 0.3 * s, 0.3 * s, 0, 1, 0),
    "ShearY": lambda x, s, fill: _warp(x, fill, 1, 0, 0, 0.3 * s, 1, 0.3 * s),
    "TranslateXRel": lambda x, s, fill: _warp(x, fill, 1, 0, 0.9 * s, 0, 1, 0),
    "TranslateYRel": lambda x, s, fill: _warp(x, fill, 1, 0, 0, 0, 1, 0.9 * s),
}


def rand_augment(images: Tensor, magnitude: float, fill: Tensor) -> Tensor:
    """Each tile draws two operations, and undergoes each with a probability of a half."""
    images, count, device = images.clone(), len(images), images.device
    for _ in range(LAYERS):
        # Drawn on the host, so that sorting the tiles by operation does not wait for the device.
        chosen = torch.randint(len(OPERATIONS), (count,)).masked_fill(torch.rand(count) > PROBABILITY, -1)
        strength = (magnitude + MAGNITUDE_STD * torch.randn(count)).clamp(0, 10) / 10
        strength = (strength * (2 * torch.randint(2, (count,)) - 1)).to(device, non_blocking=True)
        for number, operation in enumerate(OPERATIONS.values()):
            if len(rows := (chosen == number).nonzero()[:, 0].to(device, non_blocking=True)):
                changed = operation(images[rows], strength[rows, None, None, None], fill)
                images[rows] = changed.round().clamp_(0, 255)
    return images


def random_erase(images: Tensor, probability: float, mean: Tensor, std: Tensor) -> Tensor:
    """One box of 2% to a third of the area becomes normal noise: the first of ten draws that fits."""
    count, side, device = len(images), images.shape[-1], images.device
    area = torch.empty(count, ATTEMPTS, device=device).uniform_(0.02, 1 / 3) * side**2
    aspect = torch.empty_like(area).uniform_(math.log(0.3), -math.log(0.3)).exp()
    extents = torch.stack([area * aspect, area / aspect], dim=2).sqrt().round()  # (B, 10, 2)
    first = (extents < side).all(dim=2).int().argmax(dim=1)
    extent = extents[torch.arange(count, device=device), first][..., None]  # (B, 2, 1)
    place = torch.arange(side, device=device) - (torch.rand_like(extent) * (side - extent + 1)).floor()
    down, across = ((place >= 0) & (place < extent)).unbind(dim=1)
    erased = down[:, :, None] & across[:, None] & (torch.rand(count, 1, 1, device=device) < probability)
    return torch.where(erased[:, None], mean + std * torch.randn_like(images), images)
