"""Logistic regression with scikit-learn's objective, solved along a path of penalties on any device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.evaluation.newton import SoftmaxRegression


@dataclass(frozen=True, eq=False)
class Classifier:
    """Linear in the raw features: the standardisation is folded in."""

    weight: Tensor
    """(D, classes)."""
    bias: Tensor
    """Minus infinity for a class that was not among the labels."""

    def probabilities(self, features: Tensor) -> Tensor:
        return (features.double() @ self.weight + self.bias).softmax(dim=1)


def fit_path(
    features: Tensor, labels: Tensor, classes: int, cs: Sequence[float], *, balanced: bool = True
) -> Iterator[Classifier]:
    """For each C, the minimiser of C·Σ cross-entropy + ½‖W‖² on standardised features.

    If `balanced`, every class counts alike, as it does in the score. Otherwise, holding out a group would
    make its classes rarer in training, and the classifier would lean against its own test tiles.
    Each solution starts the next, so give the values in rising order.
    """
    present, targets = labels.unique(return_inverse=True)
    features = features.double()
    std, mean = torch.std_mean(features, dim=0, correction=0)
    # A feature that varies by no more than fp32's rounding is constant: scaling it up would fit noise.
    std = torch.where(std > 1e-6 * mean.abs(), std, torch.inf)
    standard = (features - mean).div_(std)
    axes = _principal_axes(standard)  # the penalty is the same in any rotated basis
    inputs = torch.cat([standard @ axes, standard.new_ones(len(standard), 1)], dim=1)
    del standard, features

    importance = class_weights(targets, len(present))[targets] if balanced else inputs.new_ones(len(inputs))
    regression = SoftmaxRegression(inputs, targets, len(present), importance)
    for c in cs:
        # For two classes scikit-learn fits one vector, the difference of our two, at twice their penalty.
        solved = regression.solve(penalty=(2 if len(present) == 2 else 1) / (c * len(inputs))).T
        weight, bias = inputs.new_zeros(len(axes), classes), inputs.new_full((classes,), -torch.inf)
        weight[:, present] = axes @ solved[:-1] / std[:, None]
        bias[present] = solved[-1] - mean @ weight[:, present]
        yield Classifier(weight, bias)


def class_weights(labels: Tensor, classes: int) -> Tensor:
    """(classes,), in fp64: scikit-learn's "balanced". Their mean over the tiles is 1."""
    counts = labels.bincount(minlength=classes).double()
    return len(labels) / (counts.count_nonzero() * counts.clamp(min=1))


def _principal_axes(standard: Tensor) -> Tensor:
    """With fewer tiles than features, only the axes that the tiles span: the optimum lies in those."""
    if len(standard) >= standard.shape[1]:
        axes: Tensor = torch.linalg.eigh(standard.T @ standard).eigenvectors
    else:
        axes = torch.linalg.svd(standard, full_matrices=False).Vh.T
    return axes
