"""What a method hands out once it is trained."""

import torch
from torch import Tensor, nn


class Encoder(nn.Module):
    """Maps uint8 RGB tiles (B, 3, H, W) to features (B, D).

    `preprocess` holds whatever the network needs first (resizing, normalisation, stain separation) and
    always runs in full precision. Evaluations read a ViT, or the suite's ResNet, by the suite's `readout`.
    With `own_output`, they take what the network returns.
    """

    def __init__(self, network: nn.Module, preprocess: nn.Module, *, own_output: bool = False) -> None:
        super().__init__()
        self.network = network
        self.preprocess = preprocess
        self.own_output = own_output

    def forward(self, tiles: Tensor) -> Tensor:
        with torch.autocast(tiles.device.type, enabled=False):
            inputs = self.preprocess(tiles)
        features: Tensor = self.network(inputs)
        return features.float()
