"""Colour changes of RGB images with values from 0 to 1, as torchvision defines them, and HED jitter."""

from typing import NamedTuple

import torch
from torch import Tensor

from bench.transforms.geometry import sometimes

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
HED = ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78))
"""Ruifrok and Johnston's optical densities of haematoxylin, eosin and DAB, a row for each."""


class Jitter(NamedTuple):
    """Factors are drawn within 1 ± these, and the hue's turn within ± that fraction of the circle."""

    brightness: float
    contrast: float
    saturation: float
    hue: float


def grey(images: Tensor) -> Tensor:
    """(B, 1, H, W)."""
    red, green, blue = images.chunk(3, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def random_grey(images: Tensor, probability: float) -> Tensor:
    return sometimes(probability, grey(images), images)


def random_solarise(images: Tensor, probability: float) -> Tensor:
    return sometimes(probability, torch.minimum(images, 1 - images), images)


def random_hed_jitter(images: Tensor, scale: float, shift: float) -> Tensor:
    """Tellez et al., 2019. Each tile draws each stain's factor within 1 ± `scale`, and its offset."""
    factors, offsets = 2 * torch.rand(2, len(images), 3) - 1
    return hed_jitter(images, 1 + scale * factors, shift * offsets)


def hed_jitter(images: Tensor, factors: Tensor, offsets: Tensor) -> Tensor:
    """The amount c of each stain becomes factor·c + offset, in plain optical density. Both are (B, 3)."""
    stains = torch.tensor(HED).T
    mixing = (stains * factors[:, None] @ stains.inverse()).to(images.device, non_blocking=True)
    added = (stains @ offsets[..., None]).to(images.device, non_blocking=True)
    logarithms = torch.baddbmm(-added, mixing, images.flatten(2).clamp(min=1 / 255).log_())
    return logarithms.exp_().clamp_(max=1).view_as(images)


def random_jitter(images: Tensor, strength: Jitter, probability: float = 1.0) -> Tensor:
    """Each tile has its own four amounts and its own order of the four changes."""
    # Drawn on the host, so that sorting the tiles by change does not wait for the device.
    amounts = torch.tensor([1.0, 1, 1, 0]) + torch.tensor(strength) * (2 * torch.rand(len(images), 4) - 1)
    order = torch.rand(len(images), 4).argsort(dim=1)
    order[torch.rand(len(images)) >= probability] = -1
    return jitter(images, amounts, order)


def jitter(images: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """`amounts` (B, 4) by change; `order` (B, 4) lists each tile's changes in turn, with -1 for none."""
    images, amounts = images.clone(), amounts.to(images.device, non_blocking=True)
    for turn in order.T:
        for change in range(4):
            rows = (turn == change).nonzero()[:, 0].to(images.device, non_blocking=True)
            if len(rows):
                changed = _change(
                    images.index_select(0, rows), change, amounts[rows, change, None, None, None]
                )
                images.index_copy_(0, rows, changed)
    return images


def _change(images: Tensor, change: int, amount: Tensor) -> Tensor:
    if change == HUE:
        return _turn_hue(images, amount)
    if change == BRIGHTNESS:
        return (images * amount).clamp_(0, 1)
    neutral = grey(images) if change == SATURATION else grey(images).mean(dim=(2, 3), keepdim=True)
    return torch.addcmul((1 - amount) * neutral, amount, images).clamp_(0, 1)


def _turn_hue(images: Tensor, turn: Tensor) -> Tensor:
    red, green, blue = images.chunk(3, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    from_green_or_blue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, from_green_or_blue) / chroma.clamp(min=1e-12) + 6 * turn
    # A channel is at its lowest when the hue is a third of the circle or more from its own.
    away = sixths - torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)
    distance = (away - 6 * (away / 6).round_()).abs_()
    return value - chroma * (distance - 1).clamp_(0, 1)
