"""From stored tiles to a network's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""Mean and standard deviation."""
UNCHANGED = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)


def to_float(tiles: Tensor) -> Tensor:
    """uint8 to values from 0 to 1."""
    if tiles.dtype != torch.uint8:
        raise TypeError(f"Tiles must be uint8, not {tiles.dtype}")
    return tiles.float() / 255


def resize(tiles: Tensor, side: int, mode: str = "bilinear") -> Tensor:
    """uint8 to uint8, rounding after each direction as Pillow does: trained networks notice that grain."""
    for shape in ((tiles.shape[-2], side), (side, side)):
        if tiles.shape[-2:] != shape:
            resized = F.interpolate(tiles.float(), shape, mode=mode, antialias=True)
            tiles = resized.add_(0.5).clamp_(0, 255).to(tiles.dtype)
    return tiles


class Preprocess(nn.Module):
    """Resizes whole uint8 tiles to `size` and standardises each channel.

    With `margins`, they are resized to so many pixels more, which are then cut off before and after.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        *,
        margins: tuple[int, int] = (0, 0),
        mode: str = "bilinear",
    ) -> None:
        super().__init__()
        self.size, self.margins, self.mode = size, margins, mode
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    @property
    def resized(self) -> int:
        """The side before the margins are cut off."""
        return self.size + sum(self.margins)

    def normalise(self, images: Tensor) -> Tensor:
        """For views, which are already floats of the right size."""
        return (images - self.mean) / self.std

    def forward(self, tiles: Tensor) -> Tensor:
        kept = slice(self.margins[0], self.margins[0] + self.size)
        return self.normalise(to_float(resize(tiles, self.resized, self.mode)[..., kept, kept]))
