"""The floor that knows no shapes."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from bench import Encoder, Method, Settings, register


@register("colour-histogram")
class ColourHistogram(Method):
    """A histogram of each RGB channel: what colour alone can do."""

    class Config(Settings):
        bins: Annotated[int, Field(ge=2, le=256)] = 16

    config: Config
    stages = ()
    floor = True

    def encoder(self) -> Encoder:
        return Encoder(Histogram(self.config.bins), preprocess=nn.Identity())


class Histogram(nn.Module):
    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, tiles: Tensor) -> Tensor:
        """(B, 3·bins): the fraction of each channel's pixels in each bin."""
        places = tiles.flatten(2).long() * self.bins // 256  # (B, 3, pixels)
        counts = places.new_zeros(len(tiles), 3, self.bins).scatter_add_(2, places, torch.ones_like(places))
        return counts.flatten(1) / places.shape[2]
