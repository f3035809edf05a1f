"""An encoder with a linear head: what a probe or a fine-tuning leaves to be used."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from bench.evaluation.logistic import Classifier
from bench.interfaces.encoder import Encoder

NEVER = -30_000.0
"""The bias of a class that was not among the labels. It fits in 16 bits, which minus infinity would hide."""


class TileClassifier(nn.Module):
    """Maps uint8 tiles to logits."""

    def __init__(self, encoder: Encoder, head: nn.Linear) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, tiles: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(tiles))
        return logits.float()


class StandardisedLinear(nn.Linear):
    """A linear head that learns on standardised features, since a tiny std would need a huge weight."""

    mean: Tensor
    std: Tensor

    def __init__(self, probe: Classifier, features: Tensor) -> None:
        """It starts with the probe's logits."""
        super().__init__(*probe.weight.shape)
        std, mean = torch.std_mean(features.double(), dim=0, correction=0)
        std = torch.where(std > 1e-6 * mean.abs(), std, 1)  # the probe gives a constant feature no weight
        bias = torch.where(probe.bias.isneginf(), NEVER, probe.bias + mean @ probe.weight)
        self.weight.data, self.bias.data = (probe.weight.T * std).float().contiguous(), bias.float()
        self.register_buffer("mean", mean.float())
        self.register_buffer("std", std.float())

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward((input - self.mean) / self.std)

    def folded(self) -> nn.Linear:
        weight = self.weight.detach().double() / self.std
        return linear_head(weight, self.bias.detach() - weight @ self.mean.double())


def linear_head(weight: Tensor, bias: Tensor) -> nn.Linear:
    """In fp32, from (classes, D) and (classes,)."""
    head = nn.Linear(weight.shape[1], len(bias), device="meta")
    head.load_state_dict({"weight": weight.float().contiguous(), "bias": bias.float()}, assign=True)
    return head


def head_of(probe: Classifier) -> nn.Linear:
    return linear_head(probe.weight.T, torch.where(probe.bias.isneginf(), NEVER, probe.bias))


def stored_as(state: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Copies for safetensors. Counters keep their type."""
    return {
        name: tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        for name, tensor in state.items()
    }


def not_finite(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    counts = {name: int((~tensor.isfinite()).sum()) for name, tensor in tensors.items()}
    return {name: count for name, count in counts.items() if count}
