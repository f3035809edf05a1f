"""What all encoders that were trained elsewhere have in common."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from bench import Encoder, Method, Settings
from bench.transforms.preprocess import Preprocess


class Frozen(Method):
    """A subclass lists its files in `downloads`, and builds `network` and `preprocess` from them."""

    class Config(Settings):
        folder: Path | None = None
        """A copy of the model's files, to use instead of the hub."""

    config: Config
    stages = ()
    network: nn.Module
    preprocess: Preprocess

    def encoder(self) -> Encoder:
        return Encoder(self.network, self.preprocess)

    def notes(self) -> Sequence[str]:
        stored, size = self.setup.tile_size, self.preprocess.size
        resize = size + sum(self.preprocess.margins)
        resized = [f"the suite's {stored} px tiles are resized to {resize} px"] * (resize != stored)
        return resized + [f"it sees their central {size} px"] * (size != resize)
