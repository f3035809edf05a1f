"""Newton's method for a penalised softmax regression.

Losses and gradients are fp64, so the optimum is. The directions towards it need not be exact, and are found
in fp32 by conjugate gradients. Arrays have the classes first, where a softmax is quicker.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.evaluation.products import linear

TOLERANCE = 1e-9
"""It stops after a step that promises less than this fraction of the loss."""
MOST_STEPS, MOST_PRODUCTS, MOST_HALVINGS = 200, 200, 30
RESIDUAL = 0.1
"""A direction is good enough when its residual has shrunk to this fraction."""
EXACT_TILES = 4096
VALUES_AT_ONCE, CACHED_VALUES = 2**24, 2**18
"""Of the inputs. A CPU converts only so many to fp64 as stay in its cache."""
BAND = 192
FRESH, RENEWAL = 6, 25
"""About how many products a direction takes with a new preconditioner, and how many making one costs."""


def in_fp64(rows: Tensor) -> Iterator[Tensor]:
    """In blocks, since a whole copy may not fit."""
    return (block.double() for block in rows.split(_rows_at_once(rows)))


def _rows_at_once(rows: Tensor) -> int:
    return max(256, (CACHED_VALUES if rows.is_cpu else VALUES_AT_ONCE) // max(1, rows.shape[1]))


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.T`. The rows sum to zero, so the last needs no product."""
    others = linear(rows[:-1], matrix)
    return torch.cat([others, -others.sum(dim=0, keepdim=True)])


class SoftmaxRegression:
    """Minimises the mean of importance·cross-entropy + ½·penalty·‖W‖², each time from the solution before.

    `inputs` (N, D) are fp32 with uncorrelated columns, of which the last is ones and has no penalty.
    `importance` (N,) has a mean of 1.
    """

    def __init__(self, inputs: Tensor, targets: Tensor, classes: int, importance: Tensor) -> None:
        self.inputs, self.importance = inputs, importance
        self.dtype = torch.float32  # of the directions, unless that proves too coarse
        self.squares = torch.linalg.vector_norm(inputs, dim=0).double().square() / len(inputs)
        self.wanted = F.one_hot(targets, classes).T.contiguous() * importance
        self.weights = importance.new_zeros(classes, inputs.shape[1])
        self.logits = torch.zeros_like(self.wanted)
        self.inverses: Tensor | None = None
        self.wasted = 0

    def solve(self, penalty: float, start: Tensor | None = None, tolerance: float = TOLERANCE) -> Tensor:
        """(classes, D). It goes on from `start` if that is better than the solution before."""
        penalties = self.weights.new_full(self.inputs.shape[1:], penalty)
        penalties[-1] = 0

        def loss(weights: Tensor, logits: Tensor) -> float:
            error = -(logits.log_softmax(dim=0) * self.wanted).sum() / len(self.inputs)
            return float(error + (penalties * weights.square()).sum() / 2)

        value = loss(self.weights, self.logits)
        if start is not None and (lower := loss(start, logits := self._logits(start))) < value:
            self.weights, self.logits, value = start, logits, lower
        for _ in range(MOST_STEPS):
            guess = self.logits.softmax(dim=0)
            errors = (guess * self.importance - self.wanted).split(_rows_at_once(self.inputs), dim=1)
            gradient = penalties * self.weights
            for error, block in zip(errors, in_fp64(self.inputs), strict=True):
                gradient.addmm_(error, block, alpha=1 / len(self.inputs))
            direction = self._direction(guess, gradient.to(self.dtype), penalties.to(self.dtype)).double()
            change, slope = self._logits(direction), float((gradient * direction).sum())
            is_last = abs(slope) <= tolerance * value
            for length in (0.5**halvings for halvings in range(MOST_HALVINGS if slope < 0 else 0)):
                weights, logits = self.weights + length * direction, self.logits + length * change
                if (lower := loss(weights, logits)) < value + 1e-4 * length * slope:
                    self.weights, self.logits, value = weights, logits, lower
                    break
            else:  # no step leads down
                if self.dtype == torch.float32 and not is_last:  # far outliers can make fp32 too coarse
                    self.dtype, self.inverses = torch.float64, None
                elif slope < 0:
                    is_last = True  # what is left is below the rounding of the loss
                elif not is_last:
                    break
            if is_last:
                return self.weights
        raise ArithmeticError("the probe has not converged; lower the largest probe.cs")

    def _logits(self, weights: Tensor) -> Tensor:
        return torch.cat([weights @ block.T for block in in_fp64(self.inputs)], dim=1)

    def _direction(self, guess: Tensor, gradient: Tensor, penalties: Tensor) -> Tensor:
        hessian_weights = guess * (1 - guess) * self.importance
        inputs, importance, totals = self.inputs, self.importance.to(gradient), hessian_weights.sum(dim=0)
        # Tiles that it is sure of add no curvature, and under a weak penalty most are such.
        if (unsure := totals > 1e-4 * totals.mean()).float().mean() < 0.7:
            inputs, guess = inputs.index_select(0, unsure.nonzero()[:, 0]), guess[:, unsure]
            importance = importance[unsure]
        guess = guess.where(guess > 1e-12, 0).to(gradient)  # denormal numbers are slow to multiply
        if (inverses := self.inverses) is None:
            inverses, self.wasted = self._block_inverses(hessian_weights, float(penalties[0])), 0

        def preconditioned(residual: Tensor) -> Tensor:
            solved = (residual[:, None] @ inverses)[:, 0]
            return solved - solved.mean(dim=0)  # adding the same to all classes changes nothing

        direction, residual = torch.zeros_like(gradient), gradient.mean(dim=0) - gradient
        search = preconditioned(residual)
        size = first = float((residual * search).sum())
        rows, products = max(1, VALUES_AT_ONCE // inputs.shape[1]), 0
        blocks = list(zip(inputs.split(rows), guess.split(rows, dim=1), importance.split(rows), strict=True))
        while size > RESIDUAL**2 * abs(first) and products < MOST_PRODUCTS:
            curved = penalties * search
            for block, guessed, counted in blocks:
                block = block.to(self.dtype)
                moved = guessed * _product(search, block).mul_(counted)
                curved.add_(_product(moved - guessed * moved.sum(dim=0), block.T), alpha=1 / len(self.inputs))
            length = size / float((search * curved).sum())
            direction, residual = direction + length * search, residual - length * curved
            solved = preconditioned(residual)
            size, before = float((residual * solved).sum()), size
            search, products = solved + size / before * search, products + 1
        self.wasted += max(0, products - FRESH)
        self.inverses = inverses if self.wasted <= RENEWAL else None
        return direction

    def _block_inverses(self, hessian_weights: Tensor, penalty: float) -> Tensor:
        """(classes, D, D): of the Hessian's block for each class.

        A block is exact for the tiles that the class is least sure of. The rest count as average tiles.
        """
        count, width = self.inputs.shape
        inverses = []
        for of_class in hessian_weights / count:
            largest, rows = of_class.topk(min(count, max(EXACT_TILES, 4 * width)))
            rest = (of_class.sum() - largest.sum()).clamp(min=0)
            roots = largest.clamp(min=1e-20).sqrt().to(self.dtype)
            weighted = (self.inputs.index_select(0, rows) * roots[:, None]).T.contiguous()  # (D, tiles)
            block = self.weights.new_zeros(width, width)
            for start in range(0, width, BAND):  # the lower half, which is all that Cholesky's method reads
                end = start + BAND
                block[start:end, :end] = linear(weighted[start:end], weighted[:end])
            block.diagonal().mul_(1 + 1e-4).add_(rest * self.squares + penalty)  # definite despite fp32
            inverses.append(torch.cholesky_inverse(torch.linalg.cholesky(block)).to(self.dtype))
        return torch.stack(inverses)
