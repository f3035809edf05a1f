"""The floor that knows no shapes."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from bench import Encoder, Method, Settings, register
from bench.transforms.normalisation import Normalisation, Normalising


@register("colour-histogram")
class ColourHistogram(Method):
    """A histogram of each RGB channel: what colour alone can do."""

    class Config(Settings):
        bins: Annotated[int, Field(ge=2, le=256)] = 16
        joint_bins: Annotated[int, Field(ge=0, le=16)] = 0
        """Along each side of the RGB cube. It adds their histogram, and takes the root of each fraction."""
        stain: Normalisation | None = None

    config: Config
    stages = ()
    floor = True

    def encoder(self) -> Encoder:
        histogram = Histogram(self.config.bins, self.config.joint_bins)
        if self.config.stain:
            return Encoder(histogram, Normalising(self.config.stain, self.setup.tile_size))
        return Encoder(histogram, preprocess=nn.Identity())


class Histogram(nn.Module):
    def __init__(self, bins: int, joint_bins: int) -> None:
        super().__init__()
        self.bins, self.joint_bins = bins, joint_bins

    def forward(self, tiles: Tensor) -> Tensor:
        """(B, 3·bins + joint_bins³)."""
        pixel_values = tiles.flatten(2).long()  # (B, 3, pixels)
        by_channel = fractions(pixel_values * self.bins // 256, self.bins).flatten(1)
        if not (side := self.joint_bins):
            return by_channel
        red, green, blue = (pixel_values * side // 256).unbind(dim=1)
        return torch.cat([by_channel, fractions((red * side + green) * side + blue, side**3)], dim=1).sqrt()


def fractions(places: Tensor, bins: int) -> Tensor:
    """Of the pixels, along the last dimension, that lie in each bin."""
    counts = places.new_zeros(*places.shape[:-1], bins).scatter_add_(-1, places, torch.ones_like(places))
    return counts / places.shape[-1]
