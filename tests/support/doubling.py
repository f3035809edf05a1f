"""A user's method whose network is not timm's."""

from torch import nn

import bench


class Doubling(nn.Linear):
    def forward(self, tiles):
        return 2 * super().forward(tiles.float().mean(dim=(2, 3)))


@bench.register("mine")
class Mine(bench.Method):
    stages = ()

    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.network = Doubling(3, 3)

    def encoder(self):
        return bench.Encoder(self.network, nn.Identity())
