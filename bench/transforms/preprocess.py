"""From stored tiles to a network's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""Mean and deviation."""
UNCHANGED = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)


def to_float(tiles: Tensor) -> Tensor:
    """uint8 to values from 0 to 1."""
    if tiles.dtype != torch.uint8:
        raise TypeError(f"Tiles must be uint8, not {tiles.dtype}")
    return tiles.float() / 255


class Preprocess(nn.Module):
    """Resizes whole uint8 tiles and standardises each channel.

    Given `resize`, tiles are brought to that side first, and their central `size` pixels are kept.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        *,
        resize: int | None = None,
        mode: str = "bilinear",
    ) -> None:
        super().__init__()
        self.size, self.resize, self.mode = size, max(size, resize or size), mode
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def normalise(self, images: Tensor) -> Tensor:
        """For views, which are already floats of the right size."""
        return (images - self.mean) / self.std

    def forward(self, tiles: Tensor) -> Tensor:
        images = to_float(tiles)
        if images.shape[-2:] != (self.resize, self.resize):
            images = F.interpolate(images, self.resize, mode=self.mode, antialias=True).clamp_(0, 1)
        margin = (self.resize - self.size) // 2
        return self.normalise(images.narrow(2, margin, self.size).narrow(3, margin, self.size))
