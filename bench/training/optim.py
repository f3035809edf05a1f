"""Optimisers and schedules that several methods share."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer


def adamw(model: nn.Module, lr: float, weight_decay: float, betas: tuple[float, float]) -> AdamW:
    """No decay on biases, other one-dimensional parameters and position embeddings."""
    from timm.optim import param_groups_weight_decay

    embeddings = [name for name, _ in model.named_parameters() if name.endswith("pos_embed")]
    groups = param_groups_weight_decay(model, weight_decay, no_weight_decay_list=embeddings)
    fused = next(model.parameters()).device.type in ("cpu", "cuda")
    return AdamW(groups, lr=lr, betas=betas, fused=fused)


def sgd(model: nn.Module, lr: float, weight_decay: float) -> SGD:
    """With momentum 0.9, and decay on every parameter that trains."""
    training = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return SGD(training, lr=lr, momentum=0.9, weight_decay=weight_decay)


class LARS(Optimizer):
    """v ← 0.9·v + lr·0.001·‖w‖·g/‖g‖ and w ← w - v, where g includes the decay.

    Biases and norms get neither decay nor adaptation. lightly's LARS keeps lr outside v, which
    differs under a schedule, and stops adapting when the decay is zero.
    """

    def __init__(self, model: nn.Module, lr: float, weight_decay: float) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9, "trust": 0.001}
        super().__init__(model.parameters(), defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if (update := weight.grad) is None:
                    continue
                if weight.ndim > 1:
                    update = update.add(weight, alpha=group["weight_decay"])
                    size, length = weight.norm(), update.norm()
                    update *= torch.where((size > 0) & (length > 0), group["trust"] * size / length, 1)
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                weight -= (
                    self.state[weight]["velocity"].mul_(group["momentum"]).add_(update, alpha=group["lr"])
                )
        return loss


def scale_rates(optimiser: Optimizer, factors: Mapping[nn.Parameter, float]) -> Optimizer:
    """Splits its groups, so that each of these parameters learns at that multiple of its rate."""
    groups, optimiser.param_groups = optimiser.param_groups, []
    for group in groups:
        group.pop("param_names", None)
        alike = defaultdict(list)
        for parameter in group["params"]:
            alike[factors.get(parameter)].append(parameter)
        for factor, parameters in alike.items():
            lr = group["lr"] if factor is None else group["lr"] * factor
            optimiser.add_param_group(group | {"params": parameters, "lr": lr})
    return optimiser


def warmup_cosine(progress: float, warmup: float) -> float:
    """Rises from 0 to 1 over the fraction `warmup` of the run, then falls to 0 along half a cosine."""
    if progress < warmup:
        return progress / warmup
    return (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
