"""Noticing an encoder that gives every tile the same features."""

from torch import Tensor
from torch.nn import functional as F

COLLAPSED_BELOW = 0.01


def feature_spread(features: Tensor) -> float:
    """Root-mean-square distance of the unit-length features from their mean: 0 if all alike, at most 1."""
    return F.normalize(features, dim=1).var(dim=0, correction=0).sum().sqrt().item()
