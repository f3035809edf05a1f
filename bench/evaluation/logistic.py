"""Logistic regression with scikit-learn's objective, solved along a path of penalties on any device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.evaluation.newton import TOLERANCE, SoftmaxRegression, in_fp64
from bench.evaluation.products import linear


@dataclass(frozen=True, eq=False)
class Classifier:
    """Linear in the raw features: the standardisation is folded in."""

    weight: Tensor
    """(D, classes)."""
    bias: Tensor
    """Minus infinity for a class that was not among the labels."""

    def probabilities(self, features: Tensor) -> Tensor:
        return torch.cat([(block @ self.weight + self.bias).softmax(dim=1) for block in in_fp64(features)])


def fit_path(
    features: Tensor, labels: Tensor, classes: int, cs: Sequence[float], *, balanced: bool = True
) -> Iterator[Classifier]:
    """For each C. Each solution starts the next, so give the values in rising order."""
    return map(Logistic(features, labels, classes, balanced=balanced).fit, cs)


class Logistic:
    """Minimises C·Σ cross-entropy + ½‖W‖² on standardised features, of which it keeps one copy in fp32.

    If `balanced`, every class counts alike, as it does in the score. Otherwise, holding out a group would
    make its classes rarer in training, and the classifier would lean against its own test tiles.
    """

    def __init__(self, features: Tensor, labels: Tensor, classes: int, *, balanced: bool = True) -> None:
        self.present, targets = labels.unique(return_inverse=True)
        self.classes, count = classes, len(features)
        self.mean = torch.stack([block.sum(dim=0) for block in in_fp64(features)]).sum(dim=0) / count
        squares = [(block - self.mean).square_().sum(dim=0) for block in in_fp64(features)]
        std = (torch.stack(squares).sum(dim=0) / count).sqrt()
        # A feature that varies by no more than fp32's rounding is constant: scaling it up would fit noise.
        self.std = torch.where(std > 1e-6 * self.mean.abs(), std, torch.inf)
        self.axes = self._principal_axes(features)  # the penalty is the same in any rotated basis
        inputs, done = features.new_ones(count, self.axes.shape[1] + 1, dtype=torch.float32), 0
        rotation = self.axes.T.float()  # it adds about as much rounding as the features have
        for block in self._standardised(features):
            inputs[done : done + len(block), :-1] = linear(block.float(), rotation)
            done += len(block)
        importance = class_weights(targets, len(self.present))[targets] if balanced else std.new_ones(count)
        self.regression = SoftmaxRegression(inputs, targets, len(self.present), importance)

    def fit(self, c: float, near: Sequence[Classifier] = (), tolerance: float = TOLERANCE) -> Classifier:
        """It starts from its last solution or from the mean of those `near`, whichever is better."""
        # For two classes scikit-learn fits one vector, the difference of our two, at twice their penalty.
        penalty = (2 if len(self.present) == 2 else 1) / (c * len(self.regression.inputs))
        known = [self._rotated(one) for one in near if one.bias[self.present].isfinite().all()]
        start = torch.stack(known).mean(dim=0) if known else None
        solved = self.regression.solve(penalty, start, tolerance).T
        weight = solved.new_zeros(len(self.axes), self.classes)
        bias = solved.new_full((self.classes,), -torch.inf)
        weight[:, self.present] = self.axes @ solved[:-1] / self.std[:, None]
        bias[self.present] = solved[-1] - self.mean @ weight[:, self.present]
        return Classifier(weight, bias)

    def _rotated(self, classifier: Classifier) -> Tensor:
        weight = classifier.weight[:, self.present]
        standard = weight * self.std.nan_to_num(posinf=0)[:, None]
        rotated = torch.cat(
            [self.axes.T @ standard, (classifier.bias[self.present] + self.mean @ weight)[None]]
        )
        return rotated.T - rotated.mean(dim=1)  # the optimum's classes sum to zero

    def _standardised(self, features: Tensor) -> Iterator[Tensor]:
        return ((block - self.mean).div_(self.std) for block in in_fp64(features))

    def _principal_axes(self, features: Tensor) -> Tensor:
        """With fewer tiles than features, only the axes that the tiles span: the optimum lies in those."""
        count, width = features.shape
        axes: Tensor
        if count < width:
            axes = torch.linalg.svd(torch.cat([*self._standardised(features)]), full_matrices=False).Vh.T
            return axes
        products = self.mean.new_zeros(width, width)
        for block in self._standardised(features):
            products += linear(block.T.float(), block.T.float())  # any rotation is right, so fp32 will do
        axes = torch.linalg.eigh(products).eigenvectors
        return axes


def class_weights(labels: Tensor, classes: int) -> Tensor:
    """(classes,), in fp64: scikit-learn's "balanced". Their mean over the tiles is 1."""
    counts = labels.bincount(minlength=classes).double()
    return len(labels) / (counts.count_nonzero() * counts.clamp(min=1))
