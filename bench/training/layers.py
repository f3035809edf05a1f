"""Treating a network by its layers: layer decay, drop path, and another way to run some of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

STAGES = ("layer1", "layer2", "layer3", "layer4")
EMBEDDINGS = ("cls_token", "reg_token", "register_tokens", "pos_embed", "position_embeddings")


def depth_below_head(network: nn.Module) -> dict[nn.Parameter, int]:
    """How many layers lie between each parameter and the head, the head's own being the last.

    A layer is a ResNet's stage, or else one of the network's stack of like blocks. All that comes before
    the stack is one more layer, and what follows it, such as a ViT's last norm, counts with the head.
    """
    known: dict[nn.Parameter, int] = {}
    for resnet in _resnets(network):
        known |= _depths(resnet, [getattr(resnet, stage) for stage in STAGES], {})
    return _depths(network, [] if known else [[network], *_stacks(network)][-1], known)


def _depths(
    network: nn.Module, layers: Sequence[nn.Module], known: dict[nn.Parameter, int]
) -> dict[nn.Parameter, int]:
    known = known | {
        p: len(layers) - number for number, layer in enumerate(layers) for p in layer.parameters()
    }
    depths, outside = {}, max(known.values(), default=0) + 1
    for parameter in network.parameters():
        depths[parameter] = known.get(parameter, outside)
        if parameter in known:
            outside = 0
    return depths


def _resnets(network: nn.Module) -> list[nn.Module]:
    """timm's or torchvision's."""
    return [module for module in network.modules() if all(hasattr(module, stage) for stage in STAGES)]


def _stacks(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost sequences of modules that are all of one type and have children."""
    children = list(module.children())
    alike = len({type(child) for child in children}) == 1 and any(True for _ in children[0].children())
    if alike and isinstance(module, nn.Sequential | nn.ModuleList):
        yield children
    else:
        for child in children:
            yield from _stacks(child)


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """The members of its innermost stacks, such as a ResNet's bottlenecks and a ViT's blocks."""
    return [block for stack in _stacks(network) for one in stack for block in blocks_of(one) or [one]]


@contextmanager
def replaced_forward(layers: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """In place of a subclass, since a layer's class may pick its optimiser's group or its folding."""
    changed = [layer for layer in layers if "forward" not in vars(layer)]
    for layer in changed:
        vars(layer)["forward"] = MethodType(forward, layer)
    try:
        yield
    finally:
        for layer in changed:
            vars(layer).pop("forward", None)


def decayed_groups(
    network: nn.Module, head: nn.Module, lr: float, layer_decay: float, weight_decay: float
) -> list[dict[str, Any]]:
    """An optimiser's groups. One-dimensional parameters, class tokens and embeddings get no weight decay."""
    depths = depth_below_head(network)
    groups: dict[tuple[int, bool], dict[str, Any]] = {}
    for name, parameter in (*network.named_parameters(), *head.named_parameters()):
        depth, decays = depths.get(parameter, 0), parameter.ndim > 1 and not name.endswith(EMBEDDINGS)
        group: dict[str, Any] = {
            "lr": lr * layer_decay**depth,
            "weight_decay": weight_decay if decays else 0.0,
        }
        groups.setdefault((depth, decays), group | {"params": []})["params"].append(parameter)
    return list(groups.values())


def set_drop_path(network: nn.Module, rate: float) -> bool:
    """Rising from zero in the first block to `rate` in the last. False if no block has a place for it."""
    from timm.layers import DropPath

    places = ("drop_path", "drop_path1", "drop_path2")
    found = False
    for tower in _resnets(network) or [network]:
        blocks = [block for block in tower.modules() if any(hasattr(block, place) for place in places)]
        for block, probability in zip(blocks, torch.linspace(0, rate, len(blocks)).tolist(), strict=True):
            for place in places:
                if hasattr(block, place):
                    setattr(block, place, DropPath(probability))
                    found = True
    return found
