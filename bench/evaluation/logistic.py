"""Logistic regression with scikit-learn's objective, solved along a path of penalties on any device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_ITERATIONS = 1000
GRADIENT_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Classifier:
    """Linear in the raw features: the standardisation is folded in."""

    weight: Tensor
    """(D, classes)."""
    bias: Tensor
    """Minus infinity for a class that was not among the labels."""

    def probabilities(self, features: Tensor) -> Tensor:
        return (features.double() @ self.weight + self.bias).softmax(dim=1)


def fit_path(features: Tensor, labels: Tensor, classes: int, cs: Sequence[float]) -> Iterator[Classifier]:
    """For each C, the minimiser of C·Σ cross-entropy + ½‖W‖² on standardised features.

    Each solution starts the next, so give the values in rising order.
    """
    present, targets = labels.unique(return_inverse=True)
    features = features.double()
    std, mean = torch.std_mean(features, dim=0, correction=0)
    # A feature that varies by no more than fp32's rounding is constant: scaling it up would fit noise.
    std = torch.where(std > 1e-6 * mean.abs(), std, torch.inf)
    standard = (features - mean) / std
    # The penalty is the same in any rotated basis. In the principal axes, rescaling each axis by its
    # curvature lets L-BFGS converge in tens of iterations instead of hundreds.
    variances, axes = _principal_axes(standard)
    rotated = standard @ axes
    del standard, features

    weight, bias = rotated.new_zeros(rotated.shape[1], len(present)), rotated.new_zeros(len(present))
    for c in cs:
        # For two classes scikit-learn fits one vector, the difference of our two, at twice their penalty.
        penalty = (2 if len(present) == 2 else 1) / (c * len(rotated))
        weight, bias = _minimise(rotated, targets, variances.clamp(min=0), penalty, weight, bias)
        full_weight = rotated.new_zeros(len(axes), classes)
        full_bias = rotated.new_full((classes,), -torch.inf)
        full_weight[:, present] = axes @ weight / std[:, None]
        full_bias[present] = bias - mean @ full_weight[:, present]
        yield Classifier(full_weight, full_bias)


def _principal_axes(standard: Tensor) -> tuple[Tensor, Tensor]:
    """With fewer tiles than features, only the axes that the tiles span: the optimum lies in those."""
    if len(standard) >= standard.shape[1]:
        variances, axes = torch.linalg.eigh(standard.T @ standard / len(standard))
        return variances, axes
    _, lengths, rows = torch.linalg.svd(standard, full_matrices=False)
    return lengths.square() / len(standard), rows.T


def _minimise(
    inputs: Tensor, targets: Tensor, variances: Tensor, penalty: float, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    guess = (inputs @ weight + bias).softmax(dim=1)
    curvature = (guess * (1 - guess)).mean().clamp(min=1e-4)
    scale = torch.cat([curvature * variances + penalty, curvature[None]]).rsqrt()[:, None]  # (D + 1, 1)
    solution = torch.cat([weight, bias[None]]) / scale
    wanted = F.one_hot(targets, len(bias)).T.contiguous().double()  # (classes, N): softmax is quicker so

    def objective() -> Tensor:
        weight, bias = (solution * scale).tensor_split([len(variances)])
        log_probabilities = torch.addmm(bias.T, weight.T, inputs.T).log_softmax(dim=0)
        error = (log_probabilities.exp() - wanted) / len(inputs)
        solution.grad = torch.cat([(error @ inputs).T + penalty * weight, error.sum(dim=1)[None]]) * scale
        return -(log_probabilities * wanted).sum() / len(inputs) + penalty / 2 * weight.square().sum()

    torch.optim.LBFGS(
        [solution],
        max_iter=MAX_ITERATIONS,
        tolerance_grad=GRADIENT_TOLERANCE,
        tolerance_change=1e-13,
        history_size=10,
        line_search_fn="strong_wolfe",
    ).step(objective)
    solved = solution * scale
    return solved[:-1], solved[-1]
