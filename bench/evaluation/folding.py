"""Folding a ResNet's BatchNorms into its convolutions, which saves a pass over every feature map."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import pairwise
from typing import TypeVar

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench.backbones import channels_last

M = TypeVar("M", bound=nn.Module)


def folded(network: M) -> M:
    """A copy that gives the same outputs in evaluation, or `network` itself if it has nothing to fold."""
    if not any(_pairs(network)):
        return network
    copy = deepcopy(network).eval()
    for parent, convolution, norm in list(_pairs(copy)):
        fused = fuse_conv_bn_eval(getattr(parent, convolution), getattr(parent, norm))
        setattr(parent, convolution, channels_last(fused))
        setattr(parent, norm, nn.Identity())
    return copy


def _pairs(network: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    """Only in the exact classes whose `forward` is known to feed the one straight into the other."""
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    for parent in network.modules():
        if type(parent) in (ResNet, BasicBlock, Bottleneck):
            names = [(f"conv{number}", f"bn{number}") for number in (1, 2, 3)]
        elif type(parent) is nn.Sequential and len(list(parent.children())) == len(parent):
            names = list(pairwise(name for name, _ in parent.named_children()))
        else:
            continue
        for convolution, norm in names:
            first, second = getattr(parent, convolution, None), getattr(parent, norm, None)
            if type(first) is nn.Conv2d and type(second) is nn.BatchNorm2d and second.track_running_stats:
                yield parent, convolution, norm
