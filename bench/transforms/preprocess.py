"""From stored tiles to a network's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def to_float(tiles: Tensor) -> Tensor:
    """uint8 to values from 0 to 1."""
    if tiles.dtype != torch.uint8:
        raise TypeError(f"Tiles must be uint8, not {tiles.dtype}")
    return tiles.float() / 255


class Preprocess(nn.Module):
    """Resizes whole uint8 tiles and standardises each channel."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def normalise(self, images: Tensor) -> Tensor:
        """For views, which are already floats of the right size."""
        return (images - self.mean) / self.std

    def forward(self, tiles: Tensor) -> Tensor:
        images = to_float(tiles)
        if images.shape[-2:] != (self.size, self.size):
            images = F.interpolate(images, (self.size, self.size), mode="bilinear", antialias=True)
        return self.normalise(images)
