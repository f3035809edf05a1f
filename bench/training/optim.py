"""Optimisers and schedules that several methods share."""

import math

from timm.optim import param_groups_weight_decay
from torch import nn
from torch.optim import AdamW


def adamw(model: nn.Module, rate: float, weight_decay: float, betas: tuple[float, float]) -> AdamW:
    """No decay on biases, other one-dimensional parameters and learned positions."""
    positions = [name for name, _ in model.named_parameters() if name.endswith("pos_embed")]
    groups = param_groups_weight_decay(model, weight_decay, no_weight_decay_list=positions)
    fused = next(model.parameters()).device.type in ("cpu", "cuda")
    return AdamW(groups, lr=rate, betas=betas, fused=fused)


def warmup_cosine(progress: float, warmup: float) -> float:
    """Rises from 0 to 1 over the fraction `warmup` of the run, then falls to 0 along half a cosine."""
    if progress < warmup:
        return progress / warmup
    return (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
