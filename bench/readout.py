"""Reading a backbone as the suite says, so that a method and its floor are scored on the same features."""

from typing import Any

import torch
from torch import Tensor, nn

from bench.backbones import backbones_of, is_backbone
from bench.interfaces.encoder import Encoder
from bench.interfaces.settings import Architecture, Readout


class ClassAndMean(nn.Module):
    """A ViT's class token beside the mean of its patch tokens. Registers are no patches."""

    readout = Readout(vit="cls+mean")

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.network.forward_features(images)  # (B, prefix + patches, D)
        return torch.cat([tokens[:, 0], tokens[:, _first_patch(self.network) :].mean(dim=1)], dim=1)


class LastStages(nn.Module):
    """A ResNet's last stages, each pooled, side by side."""

    def __init__(self, network: Any, stages: int) -> None:
        super().__init__()
        self.network, self.readout = network, Readout(resnet_stages=stages)

    def forward(self, images: Tensor) -> Tensor:
        return pooled_stages(self.network, images, self.readout.resnet_stages)


def pooled_stages(resnet: Any, images: Tensor, stages: int) -> Tensor:
    maps = resnet.forward_intermediates(images, indices=stages, intermediates_only=True)
    return torch.cat([stage.mean(dim=(2, 3)) for stage in maps], dim=1)


def joined(network: nn.Module, readout: Readout) -> nn.Module:
    """A ViT or a ResNet under that readout, whatever its own output is. They share their weights."""
    if _is_resnet(network):
        return LastStages(network, readout.resnet_stages) if readout.resnet_stages > 1 else network
    return ClassAndMean(network) if readout.vit == "cls+mean" else network


@torch.no_grad()
def read_out(encoder: Encoder, sizes: Architecture) -> Encoder:
    """What evaluations get of a method's encoder, which must be on the CPU.

    The readout extends the class token of any ViT, and the pooled last stage of the suite's ResNet. One tile
    shows whether that is the encoder's output, so that no head or other pooling is ever dropped.
    """
    encoder.eval()
    if type(encoder).forward is not Encoder.forward or encoder.own_output:
        return encoder
    network, side = encoder.network, sizes.tile_size
    is_vit = hasattr(network, "forward_features") and hasattr(network, "num_prefix_tokens")
    if not (is_vit or is_backbone(network)) or (extended := joined(network, sizes.readout)) is network:
        return encoder
    tile = torch.randint(256, (1, 3, side, side), generator=torch.Generator().manual_seed(0))
    image = encoder.preprocess(tile.byte())
    if gives_class_token(network, image) if is_vit else _gives_last_stage(network, image):
        return Encoder(extended, encoder.preprocess).eval()
    return encoder


def readout_notes(encoder: Encoder, sizes: Architecture) -> list[str]:
    """For an encoder that is built on the suite's backbone and yet gives other features than its floor."""
    if all(joined(backbone, sizes.readout) is backbone for backbone in backbones_of(encoder)):
        return []
    if isinstance(getattr(read_out(encoder.cpu(), sizes).network, "readout", None), Readout):
        return []
    return ["it is scored on its encoder's own output, and its floor on the suite's readout"]


@torch.no_grad()
def gives_class_token(network: Any, images: Tensor) -> bool:
    """Whether the output is the first token as it stands, and patch tokens follow."""
    tokens = network.forward_features(images)
    if not isinstance(tokens, Tensor) or tokens.ndim != 3 or tokens.shape[1] <= _first_patch(network):
        return False
    return _same(network(images), tokens[:, 0])


def _gives_last_stage(resnet: nn.Module, images: Tensor) -> bool:
    return _same(resnet(images), pooled_stages(resnet, images, 1))


def _same(output: object, part: Tensor) -> bool:
    if not isinstance(output, Tensor) or output.shape != part.shape:
        return False
    return bool((output - part).norm() <= 1e-4 * part.norm())


def _first_patch(vit: nn.Module) -> int:
    return getattr(vit, "num_prefix_tokens", 1)


def _is_resnet(network: nn.Module) -> bool:
    return hasattr(network, "layer4")
